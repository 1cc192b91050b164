import numpy as np
import pytest
from scipy.special import expit

import jaxgd


@pytest.mark.usefixtures("interpreted")
def test_steps_and_history_follow_the_hand_derived_rule():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(133, 5)), rng.integers(2, size=133)
    start = jaxgd.Linear.zeros(5, intercept=True)
    fit = jaxgd.minimize(jaxgd.costs.logistic, start, X, y, learning_rate=0.5, steps=4)

    H, w, history = np.c_[X, np.ones(133)], np.zeros(6), []
    for _ in range(4):
        history.append(np.mean(np.logaddexp(0, H @ w) - y * (H @ w)))
        w = w - 0.5 * (expit(H @ w) - y) @ H / 133
    assert fit.path == "whole_loop"
    np.testing.assert_allclose(np.r_[fit.params.coef, fit.params.intercept], w, atol=1e-6)
    np.testing.assert_allclose(fit.history.cost[:4], history, rtol=1e-6)
