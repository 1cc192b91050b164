"""Holds autodiff to the rules that one derives by hand, written here in NumPy.

The line is h(x) = θ0 + θ1 x, and its cost on m points is J = 1/(2m) Σ (h(x) - y)².
"""

import functools

import numpy as np
import pytest

import jaxgd
from jaxgd import Linear, Status
from tests.examples import X, Y, assert_close, line, regression, rounding, tolerance


def cost(theta, x, y):
    return np.sum((theta[0] + theta[1] * x - y) ** 2) / (2 * len(x))


def partials(theta, x, y):
    """∂J/∂θ0 = 1/m Σ (h(x) - y), and ∂J/∂θ1 = 1/m Σ (h(x) - y) x."""
    error = theta[0] + theta[1] * x - y
    return np.array([error.sum(), (error * x).sum()]) / len(x)


def trajectory(rate, steps):
    """Both derivatives are taken before either parameter moves."""
    thetas = [np.zeros(2)]
    for _ in range(steps):
        thetas.append(thetas[-1] - rate * partials(thetas[-1], X, Y))
    return np.array(thetas)


def ridge_gradient(w, H, y, lam):
    return -2 * H.T @ (y - H @ w) + 2 * lam * np.eye(len(w)) @ w


@pytest.fixture
def descend(fast, dtype):
    def run(cost, start, *data, **options):
        fit = jaxgd.minimize(cost, start, *data, optimizer="sgd", fast=fast, **options)
        assert fit.path.startswith("quadratic") == fast
        return fit

    return run


@pytest.mark.parametrize("rows", [slice(None), slice(1, 3)], ids=["data set", "subset"])
def test_both_partial_derivatives(descend, dtype, rows):
    theta = np.array([0.3, -1.2])
    moved = descend(line, tuple(theta), X[rows], Y[rows], learning_rate=0.25, steps=1).params
    assert_close(4 * (theta - np.array(moved)), partials(theta, X[rows], Y[rows]), rounding(dtype))


def test_parameters_move_together(descend, dtype):
    theta = np.zeros(2)
    for i in range(2):
        theta[i] -= 0.1 * partials(theta, X, Y)[i]
    assert theta[1] == pytest.approx(1 / 3)  # what one after the other would give

    fit = descend(line, (0, 0), X, Y, learning_rate=0.1, steps=1)
    assert_close(fit.params, (1 / 6, 11 / 30), rounding(dtype))


def test_a_whole_trajectory_at_the_default_rate(descend, dtype):
    thetas = trajectory(0.01, 700)
    fit = descend(line, (0, 0), X, Y, steps=700)
    assert_close(fit.params, thetas[-1], rounding(dtype))
    assert list(fit.history.step[:513]) == list(range(513))
    expected = [cost(thetas[step], X, Y) for step in fit.history.step]
    np.testing.assert_allclose(fit.history.cost, expected, rtol=rounding(dtype))


def test_a_small_rate_is_slow(descend, dtype):
    slow, quick = (descend(line, (0, 0), X, Y, learning_rate=rate) for rate in (0.003, 0.3))
    assert slow.steps > 50 * quick.steps
    assert_close(trajectory(0.003, slow.steps)[-1], (2 / 3, 1 / 2), tolerance(dtype))


def test_a_large_rate_diverges(descend, dtype):
    fit = descend(line, (0, 0), X, Y, learning_rate=0.4, steps=30, check=False)
    assert fit.status is Status.DIVERGED
    assert_close(fit.params, trajectory(0.4, 30)[-1], rounding(dtype))
    assert (np.diff(fit.history.cost) > 0).all()


def test_steps_shrink_although_the_rate_is_fixed(descend):
    thetas = [descend(line, (0, 0), X, Y, learning_rate=0.1, steps=n).params for n in range(12)]
    lengths = np.linalg.norm(np.diff(np.array(thetas), axis=0), axis=1)
    assert (np.diff(lengths) < 0).all()
    by_hand = np.linalg.norm(np.diff(trajectory(0.1, 11), axis=0), axis=1)
    np.testing.assert_allclose(lengths, by_hand, rtol=1e-3)


def test_the_ridge_gradient(descend, dtype):
    (H, y), w = regression(), np.array([0.5, -1.0, 2.0])
    penalised = functools.partial(jaxgd.costs.least_squares, lam=7.0)
    moved = descend(penalised, Linear(w), H, y, learning_rate=1.0, steps=1).params.coef
    # The cost is (RSS + λ‖w‖²) / 2m, so its gradient is the textbook one over 2m.
    assert_close((w - moved) * 2 * len(y), ridge_gradient(w, H, y, 7.0), rounding(dtype))


def test_the_ridge_gradient_is_zero_at_the_closed_form():
    H, y = regression()
    w = jaxgd.linalg.ridge(H, y, 7.0).coef
    np.testing.assert_allclose(ridge_gradient(w, H, y, 7.0), 0, atol=1e-12)
    np.testing.assert_allclose(w, np.linalg.inv(H.T @ H + 7.0 * np.eye(3)) @ H.T @ y)


def test_descent_lands_on_ridge(descend, dtype):
    H, y = regression()
    penalised = functools.partial(jaxgd.costs.least_squares, lam=7.0)
    fit = descend(penalised, Linear.zeros(3, intercept=True), H, y)
    assert_close(fit.params, jaxgd.linalg.ridge(H, y, 7.0, intercept=True), tolerance(dtype))
