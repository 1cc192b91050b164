"""`CONVERGED` means that every parameter is right, whatever its origin and its units."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression

import jaxgd
from benchmarks import curve_fits, nist_nonlinear
from benchmarks.datasets import standardise
from jaxgd import Linear, Status
from jaxgd.costs import least_squares, logistic
from tests.examples import regression

LBFGS = optax.lbfgs()


def assert_coefficients(fit, peer):
    """Each to 0.5%."""
    assert fit.status is Status.CONVERGED
    assert_allclose(fit.params.coef, peer.coef_, rtol=5e-3, atol=1e-7 * abs(peer.coef_).max())


def test_a_large_intercept_does_not_excuse_the_slope(run, fast):
    x = np.linspace(0, 1, 101)[:, None]
    y = 10_000 + 2 * x[:, 0] + 0.1 * np.cos(40 * x[:, 0])
    fit = run(least_squares, Linear.zeros(1, intercept=True), x, y, fast=fast)
    assert_coefficients(fit, LinearRegression().fit(x, y))


@pytest.mark.parametrize(
    "options", [{}, {"optimizer": LBFGS}, {"l1": 0.2}], ids=["gd", "lbfgs", "l1"]
)
def test_air_pressure(run, fast, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    y = 101_325 + X @ [5, -2, 0] + rng.normal(size=500)
    peer = (Lasso(0.2, tol=1e-12) if "l1" in options else LinearRegression()).fit(X, y)
    for intercept in (0.0, y.mean()):
        fit = run(least_squares, Linear(np.zeros(3), intercept), X, y, fast=fast, **options)
        assert fit.status is Status.CONVERGED
        # Float32 rounds a prediction to 0.008, which blurs the coefficient that is only noise.
        assert_allclose(fit.params.coef, peer.coef_, rtol=5e-3, atol=5e-4)


def test_the_density_of_wine(data, fast):
    table = pd.read_csv(data / "real/winequality-red.csv", sep=";")
    X, y = standardise(table.drop(columns="density").to_numpy()), table["density"].to_numpy()
    fit = jaxgd.minimize(least_squares, Linear.zeros(11, intercept=True), X, y, fast=fast)
    assert_coefficients(fit, LinearRegression().fit(X, y))


def test_a_peak_at_a_julian_date(float64):
    t, truth = 2_459_000.5 + np.linspace(-3, 3, 200), (2, 2_459_000.5, 0.5)
    cost, y = curve_fits.COSTS[curve_fits.peak], curve_fits.peak(truth, t, np)
    fit = jaxgd.minimize(cost, np.array([1.5, 2_459_000.7, 0.7]), t, y, optimizer=LBFGS)
    assert_allclose(fit.params, truth, rtol=0, atol=1e-5)


def test_a_decay_converges_only_at_its_minimum(float64):
    x = np.linspace(0, 500, 40)
    y = 550 * np.exp(-x / 80) + 100 + 30 * np.random.default_rng(0).normal(size=40)
    far, near = (
        curve_fits.Problem(curve_fits.decay, np.array([height, 80.0, 100]), x, y).fit()
        for height in (2000, 600)
    )
    assert near.status is Status.CONVERGED
    for fit in (far, near):
        right = np.allclose([fit.params[1], fit.cost], [74.66, 21_391], rtol=1e-4)
        assert (fit.status is Status.CONVERGED) == right


# The examples end on a spike through one point, on a straight line and on a constant.
@given(st.integers(0, 10**6))
@settings(max_examples=2 * settings().max_examples)
@example(3)
@example(323)
@example(1141)
@example(222)
@example(1706)
@example(395)
@example(1119)
@example(20369)
def test_a_curve_fit_that_converges_is_at_scipys_minimum(dtype, seed):
    problem = curve_fits.draw(seed, dtype)
    fit = problem.fit()
    assert fit.status is not Status.CONVERGED or problem.is_minimum(fit.params)


def test_a_spike_is_refused_in_a_lane_and_under_a_transformation():
    spike, good = (curve_fits.draw(seed, np.float32) for seed in (3, 1))
    cost, options = curve_fits.COSTS[curve_fits.peak], {"optimizer": LBFGS, "max_steps": 64}
    lane = jaxgd.sweep(cost, *spike[1:], over={"seed": [0, 1]}, **options)[0]
    assert lane.status is not Status.CONVERGED or spike.is_minimum(lane.params)
    both = map(np.stack, zip(spike[1:], good[1:], strict=True))
    fits = jax.vmap(lambda *problem: jaxgd.minimize(cost, *problem, **options))(*both)
    assert fits.status[0] != Status.CONVERGED or spike.is_minimum(fits.params[0])
    assert fits.status[1] == Status.CONVERGED


def test_most_curve_fits_converge(dtype):
    fits = [curve_fits.draw(seed, dtype).fit() for seed in range(40)]
    assert sum(fit.status is Status.CONVERGED for fit in fits) >= 30


def test_a_parameter_that_has_run_off_to_1e68_is_not_converged(data, float64):
    problem = nist_nonlinear.load("MGH10")
    params, converged = nist_nonlinear.SOLVERS["jaxgd, L-BFGS"](problem, problem.starts[0])
    assert not converged or problem.digits(params) > 4


def relu_network(p, X, y):
    return jnp.mean((jax.nn.relu(X @ p["W"]) @ p["v"] + p["c"] - y) ** 2)


def test_a_network_of_zeros_is_on_a_saddle(run):
    X, _ = regression()
    start = {"W": np.zeros((3, 4)), "v": np.zeros(4), "c": 0.0}
    assert run(relu_network, start, X, X @ [1, 2, 3] + 1).status is Status.STALLED


@pytest.mark.parametrize("count", [3, 70])
def test_a_saddle_that_needs_several_parameters_to_move_is_not_a_minimum(count):
    def cost(w):
        return (jnp.prod(w[:4]) - 1) ** 2 + (w[0] - w[1]) ** 2 + jnp.sum(w[4:] ** 2)

    assert jaxgd.minimize(cost, np.zeros(count), check=False).status is Status.STALLED


def test_a_saddle_on_a_sphere_is_not_a_minimum(run):
    def on_sphere(start):
        options = {"project": lambda w: w / jnp.linalg.norm(w), "learning_rate": 0.1}
        return run(lambda w: w @ (jnp.array([3.0, 2, 1]) * w), np.array(start), **options)

    assert on_sphere([1.0, 1, 0]).status is Status.STALLED
    fit = on_sphere([1.0, 1, 0.1])
    assert fit.status is Status.CONVERGED
    assert_allclose(fit.params, [0, 0, 1], atol=1e-4)


def test_an_automatic_rate_comes_back_from_a_leap(dtype):
    options = {"learning_rate": "auto", "project": lambda x: jnp.maximum(x, 1e-12)}
    assert jaxgd.minimize(lambda x: x + 1 / x, 1500, **options).params == pytest.approx(1, 1e-3)


@pytest.mark.parametrize("classes", [False, True], ids=["least squares", "logistic"])
def test_a_column_of_zeros_converges(run, fast, classes):
    X, y = regression(100, 6)
    X[:, 2], y = 0, (y > 1) * 1.0 if classes else y
    peer = LogisticRegression(C=np.inf, tol=1e-10) if classes else LinearRegression()
    cost, start = logistic if classes else least_squares, Linear.zeros(6, intercept=True)
    fit = run(cost, start, X, y, learning_rate=0.5, fast=fast)
    assert_coefficients(fit, type("Peer", (), {"coef_": peer.fit(X, y).coef_.ravel()}))


def softmax_regression(W, X, y):
    return optax.softmax_cross_entropy_with_integer_labels(X @ W, (y > 1) + (y > 2) * 1).mean()


def collinear(w, X, y):
    return jnp.mean(jnp.logaddexp(r := jnp.c_[X, X[:, 0] - X[:, 1]] @ w - y, -r))


def product(w, X, y):
    return jnp.mean((w[0] * (X @ w[1:]) - y) ** 2)


def normalised(w, X, y):
    return jnp.mean((X @ w / jnp.linalg.norm(w) - y) ** 2)


def amplitude_twice(w, X, y):
    return jnp.mean((w[0] * jnp.exp(w[1] + w[2] * X[:, 0]) - y) ** 2)


def factorisation(w, X, y, decay):
    U, V = w[:8], w[8:]
    return jnp.sum((U @ V.T - X[:16].reshape(8, 6)) ** 2) + decay * jnp.sum(w**2)


def centred(w, X, y):
    """The bias has no effect, but for rounding error."""
    hidden = X @ w[1:] + w[0]
    return jnp.mean(jnp.logaddexp(r := hidden - hidden.mean() - y, -r))


def subspace(W, X, y):
    return jnp.sum((W.T @ W - jnp.eye(2)) ** 2) - jnp.sum((X @ W) ** 2) / 100


def ring(w, X, y):
    return (w @ w - 1) ** 2 + 1


SYMMETRIC = {
    "softmax": (softmax_regression, (3, 3)),
    "collinear": (collinear, (4,)),
    "centred": (centred, (4,)),
    "product": (product, (4,)),
    "normalised": (normalised, (3,)),
    "amplitude twice": (amplitude_twice, (3,)),
    "factorisation": (functools.partial(factorisation, decay=0.0), (14, 2)),
    "factorisation with decay": (functools.partial(factorisation, decay=0.01), (14, 2)),
    "subspace": (subspace, (3, 2)),
    "ring": (ring, (3,)),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, np.float32) for name in SYMMETRIC), ("softmax", np.float64)],
    indirect=["dtype"],
)
def test_a_symmetry_does_not_block_the_verdict(dtype, name):
    (cost, shape), (X, y) = SYMMETRIC[name], regression()
    starts = np.random.default_rng(1).uniform(0.1, 1, (4, *shape))
    fits = [jaxgd.minimize(cost, start, X, y, optimizer=LBFGS) for start in starts]
    assert_allclose([fit.cost for fit in fits], fits[0].cost, rtol=1e-5)
    assert np.ptp([fit.params for fit in fits], axis=0).max() > 0.01


def test_a_dead_unit_does_not_block_the_verdict():
    X, y = regression()
    X = abs(X)
    start = {"W": np.array([[1.0, -1]] * 3), "v": np.ones(2), "c": 0.0}
    y = X @ [1, 2, 3] + 0.1 * y
    fit = jaxgd.minimize(relu_network, start, X, y, optimizer=LBFGS)
    assert_allclose(fit.params["W"][:, 1], -1)
    line = LinearRegression().fit(X, y)
    assert fit.cost == pytest.approx(np.mean((line.predict(X) - y) ** 2), rel=1e-3)


def disguised(w, shift, scale, alive, X, y):
    """A robust regression, in parameters that are moved, rescaled or ignored."""
    r = X @ (alive * (w - shift) * scale) - y
    return jnp.mean(jnp.logaddexp(r, -r))


def four(elements):
    return st.lists(elements, min_size=4, max_size=4).map(np.array)


@given(st.integers(0, 2**16), four(st.floats(-1, 4)), four(st.floats(-2, 2)), four(st.booleans()))
@settings(max_examples=2 * settings().max_examples)
def test_no_origin_or_unit_makes_a_wrong_point_converged(dtype, seed, shifts, scales, dead):
    X, y = regression(40, 4, seed)
    alive, scale = 1.0 * (~dead | (np.arange(4) == 0)), (10**scales).astype(dtype)
    shift = (10**shifts / scale).astype(dtype).astype(float)
    best = np.zeros(4)
    for _ in range(300):  # iteratively reweighted least squares
        r = X * alive @ best - y
        root = np.sqrt(np.tanh(r) / r)
        best = np.linalg.lstsq(X * alive * root[:, None], y * root)[0]
    options = {"optimizer": LBFGS, "max_steps": 3000, "check": False}
    fit = jaxgd.minimize(disguised, shift, shift, scale, alive, X, y, **options)
    error = abs(alive * (fit.params - shift) * scale - best)
    rounding = 8 * np.finfo(dtype).eps * (10**shifts * alive).max()
    if fit.status is Status.CONVERGED:
        assert np.all(error <= 5e-3 * abs(best) + rounding + 1e-5)
    else:
        assert dtype is np.float32 or error.max() > 1e-7
        assert np.ptp(scales) > 1 or shifts.max() > 2
