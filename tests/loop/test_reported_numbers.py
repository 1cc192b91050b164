"""Every reported number is true of the reported parameters, on every path."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Linear
from jaxgd.costs import least_squares
from tests.examples import regression


def both_paths(X, y, rates, **options):
    start = Linear.zeros(X.shape[1])
    return (
        jaxgd.sweep(least_squares, start, X, y, learning_rate=rates, fast=fast, **options)
        for fast in (True, False)
    )


def true_costs(runs, X, y):
    return np.mean((runs.params.coef.astype(float) @ X.T - y) ** 2, axis=1) / 2


@pytest.fixture(autouse=True)
def _always_reduce(tune):
    tune(reduction_operations=-np.inf)


def test_a_polynomial_fit_ranks_its_lanes_by_their_true_costs(dtype, optimised):
    x = np.linspace(0, 1, 2000)
    X, y = np.vander(x, 9), np.sin(20 * x)
    fast, plain = both_paths(X, y, np.geomspace(1e-3, 0.5, 16), steps=1000)
    assert fast.best.settings["learning_rate"] == pytest.approx(0.5)
    assert fast.best.cost == pytest.approx(0.2329, abs=1e-4)
    assert_allclose(fast.cost, true_costs(fast, X, y), rtol=1e-4)
    assert_allclose(fast.history.cost, plain.history.cost, rtol=1e-4)
    assert_array_equal(fast.status, plain.status)


@given(st.integers(0, 2**16), st.floats(-5, 0), st.floats(-3, 3), st.floats(-4, 0), st.floats(0, 2))
def test_both_paths_report_the_same_on_any_ill_conditioned_quadratic(
    dtype, seed, gap, size, noise, offset
):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(50, 1)) + 10**gap * rng.normal(size=(50, 4)) + 10**offset - 1
    y = 10**size * (X @ rng.normal(size=4) + 10**noise * rng.normal(size=50))
    X, y = (a.astype(dtype).astype(float) for a in (X, y))
    limit = 2 * 50 / np.linalg.norm(X, 2) ** 2
    fast, plain = both_paths(X, y, limit * np.array([0.003, 0.1, 0.9, 1.1]), steps=200)
    assert list(fast.healthy) == list(plain.healthy) == [True, True, True, False]
    # Each residual is rounded like its target, and a mean square twice as finely as its root.
    blur = 30 * np.finfo(dtype).eps * np.sqrt(np.mean(y**2))
    for runs in (fast, plain):
        assert np.nanmin(runs.history.cost) >= 0
        assert_allclose(runs.cost[:3] ** 0.5, true_costs(runs, X, y)[:3] ** 0.5, 1e-4, blur)
    assert_allclose(fast.history.cost[:3] ** 0.5, plain.history.cost[:3] ** 0.5, 1e-3, 10 * blur)


def test_one_lucky_batch_does_not_reach_a_target():
    X, y = regression(400)
    options = {"batch_size": 2, "steps": 1000, "learning_rate": 0.01}
    fit = jaxgd.minimize(
        least_squares, Linear.zeros(3, intercept=True), X, 3 * X[:, 0] + y, **options
    )
    assert fit.history.cost.min() < 0.1 < 0.45 < fit.cost < 0.6
    assert fit.history.steps_to(0.1, "cost") == np.inf
    # On average the excess over the minimum falls by 0.99² in each step.
    first = np.mean((3 * X[:, 0] + y) ** 2) / 2
    expected = np.log((first - 0.5) / 0.5) / 0.02
    assert fit.history.steps_to(1.0, "cost") == pytest.approx(expected, rel=0.4)
