"""Bounds, projections and the lasso, with every kind of solver."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares, lsq_linear
from sklearn.linear_model import Lasso

import jaxgd
from benchmarks.curve_fits import COSTS, decay
from benchmarks.problems import CURVES
from jaxgd import Linear, Status, costs
from tests.examples import assert_close, regression


def squares(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def raw_table(seed, rows=30, columns=6):
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-2, 3, columns)
    X = (rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1)) + 2) * units
    return X, X @ (rng.normal(size=columns) / units) + rng.normal(size=rows), units


@pytest.mark.parametrize("optimizer", ["auto", "newton_cg"])
@given(seed=st.integers(0, 10**6))
def test_bounded_least_squares_matches_scipy(float64, optimizer, seed):
    X, y, units = raw_table(seed)
    low, high = -0.3 / units, np.where(np.arange(6) % 2, np.inf, 0.5 / units)
    fit = jaxgd.minimize(squares, np.zeros(6), X, y, bounds=(low, high), optimizer=optimizer)
    peer = lsq_linear(X / units, y, (low * units, high * units), method="bvls", tol=1e-14)
    assert_close(fit.params * units, peer.x, 1e-6)
    assert_array_equal((fit.params == low) | (fit.params == high), peer.active_mask != 0)


@pytest.mark.parametrize("positive", [False, True])
@given(seed=st.integers(0, 10**6), l1=st.floats(0.01, 10))
def test_a_wide_lasso_matches_scikit_learn(float64, positive, seed, l1):
    (X, y, units), bounds = raw_table(seed, 12, 20), (0, None) if positive else None
    fit = jaxgd.minimize(costs.least_squares, Linear.zeros(20), X, y, l1=l1, bounds=bounds)
    peer = Lasso(l1, fit_intercept=False, positive=positive, tol=1e-14, max_iter=10**7).fit(X, y)
    assert_array_equal(fit.params.coef == 0, peer.coef_ == 0)
    assert_close(fit.params.coef * units, peer.coef_ * units, 1e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adagrad", "lbfgs", "newton"])
def test_every_solver_keeps_to_bounds(optimizer):
    (X, y), rate = regression(), {"adagrad": 0.5}.get(optimizer)
    bounds = [-0.2, 0.1, -np.inf], [0.2, 0.1, 0.3]
    fit = jaxgd.minimize(
        squares, np.full(3, 0.1), X, y, bounds=bounds, optimizer=optimizer, learning_rate=rate
    )
    peer = lsq_linear(X[:, ::2], y - 0.1 * X[:, 1], ([-0.2, -np.inf], [0.2, 0.3]))
    assert (fit.solver, fit.params[1]) == (optimizer, np.float32(0.1))
    assert_close(fit.params[::2], peer.x, 2e-4)


@pytest.mark.parametrize("optimizer", ["auto", "lbfgs", "adam"])
def test_a_curved_constraint_gives_the_lowest_eigenvector(dtype, optimizer):
    A = np.array([[4.0, 1, 0], [1, 30, 2], [0, 2, 9]])
    rate = optax.exponential_decay(0.05, 100, 0.7) if optimizer == "adam" else None
    options = {"project": lambda w: w / jnp.linalg.norm(w), "learning_rate": rate}
    fit = jaxgd.minimize(lambda w, A: w @ A @ w, np.ones(3), A, optimizer=optimizer, **options)
    assert_close(abs(fit.params), abs(np.linalg.eigh(A)[1][:, 0]), 2e-4)


def test_the_default_solver_leaves_a_saddle_on_the_sphere(dtype):
    def cost(w):
        return w @ (jnp.array([3.0, 2, 1]) * w)

    fit = jaxgd.minimize(cost, np.array([1.0, 1, 0]), project=lambda w: w / jnp.linalg.norm(w))
    assert_allclose(abs(fit.params), [0, 0, 1], atol=1e-5)


@pytest.mark.parametrize("as_projection", [False, True])
def test_a_bounded_curve_in_mixed_units_matches_scipy(dtype, as_projection):
    curve, units = CURVES["lifetime"], np.array([1, 1e-9, 1])
    bounds = np.array([0, 1e-9, 25]), np.array([np.inf, np.inf, np.inf])
    limit = {"project": lambda p: jnp.clip(p, *bounds)} if as_projection else {"bounds": bounds}
    fit = jaxgd.minimize(COSTS[decay], np.array([500, 1e-8, 30]), curve.x, curve.y(), **limit)
    peer = least_squares(
        lambda p: decay(p * units, curve.x, np) - curve.y(),
        [500, 10, 30],
        bounds=np.array(bounds) / units,
        xtol=1e-14,
        ftol=1e-14,
    )
    assert fit.params[2] == 25
    assert_allclose(fit.params / units, peer.x, 1e-4)


def test_a_minimum_just_on_its_bound_converges(dtype):
    fit = jaxgd.minimize(lambda w: jnp.sum((w - 1) ** 2), np.array([3.0, 4]), bounds=(1, None))
    assert_array_equal(fit.params, 1)


def test_bounds_follow_the_start_as_a_pytree():
    def cost(p):
        return (p["a"] - 5) ** 2 + jnp.sum((p["b"][0] + 5) ** 2) + (p["b"][1] - 5) ** 2

    start, high = {"a": 0, "b": (np.zeros(2), 0)}, {"a": 1, "b": [None, 2]}
    fit = jaxgd.minimize(cost, start, bounds=({"a": 0, "b": ([-1, -9], 0)}, high))
    assert_allclose(np.hstack(jax.tree.leaves(fit.params)), [1, -1, -5, 2])


def test_a_minimum_has_a_derivative_in_its_bound():
    def solved(low):
        def cost(w):
            return (w[0] + 1) ** 2 + (w[0] + w[1] - 1) ** 2

        return jaxgd.minimize(cost, np.array([1.0, 3]), bounds=(low, None)).params

    assert_allclose(jax.jacrev(solved)(0.25), [1, -1], 1e-5)


def test_a_random_start_is_moved_inside():
    def start(key):
        return 9 * jax.random.normal(key, (2,))

    runs = jaxgd.sweep(lambda w: w @ w, start, over={"seed": range(3)}, bounds=(1, 2))
    assert (runs.status == Status.CONVERGED).all()
    assert_array_equal(runs.params, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bounds": ([0, 3], 2)}, r"bounds of start\[1\] are 3.0 and 2.0, which cross"),
        ({"bounds": (np.nan, 2)}, "which cross"),
        ({"bounds": (0, [2, 0.5])}, r"start\[1\] is 1.0, which is outside its upper bound of 0.5"),
        ({"bounds": ([0, 0, 0], 2)}, r"shaped like the start, \(2,\)"),
        ({"bounds": 0}, r"a pair \(low, high\)"),
        ({"bounds": (0, 2), "project": jnp.abs}, "make project keep to them"),
    ],
)
def test_bad_bounds_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxgd.minimize(lambda w: w @ w, np.ones(2), **options)
