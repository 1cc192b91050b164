"""Minibatch theory against enumeration, certified figures and simulation."""

import functools
import itertools
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import expm

import jaxgd
from benchmarks.datasets import housing, standardise
from jaxgd.analytic import quadratic

x, y, START = np.array([1.0, 2, 3]), np.array([1.0, 2, 2]), np.zeros(2)
LS = jaxgd.costs.least_squares


def line(theta, x, y):
    return jnp.mean((theta[0] + theta[1] * x - y) ** 2) / 2


def test_the_line(dtype):
    exact, close = quadratic(line, START, x, y), functools.partial(assert_allclose, rtol=2e-6)
    costs = exact.expected_cost(START, learning_rate=0.1, batch_size=[1, 2], steps=[1, 3, 10**15])
    floors = [0.0397555675, 0.0332869001]
    close(costs, np.c_[[89 / 200, 1043 / 2700], [0.0755103025, 0.0592850585], floors])
    close(exact.noise_floor(learning_rate=0.1, batch_size=[1, 2]), floors)
    close(exact.stability_limit(batch_size=[1, 2]), [0.2593737, 0.3029202])
    assert exact.noise_floor(learning_rate=0.26, batch_size=1) == np.inf
    assert exact.expected_cost(START, learning_rate=0.26, batch_size=1, steps=10**9) == np.inf


def test_the_limits_of_the_housing_table(data):
    X, price = housing()
    exact = quadratic(LS, jaxgd.Linear.zeros(8, intercept=True), standardise(X), price)
    limits = [*exact.stability_limit(batch_size=[1, 8, 32, 256]), exact.stability_limit()]
    assert_allclose(limits, [0.01472, 0.10082, 0.26202, 0.46160, 0.51186], atol=6e-6)


def enumerated(X, y, lam, start, rate, size, momentum, nesterov, steps):
    """The mean cost after each step, over every sequence of batches."""
    (n, d), costs = X.shape, []
    w, velocity = start[None], np.zeros((1, d))
    batches = np.array([*itertools.product(range(n), repeat=size)])
    for _ in range(steps + 1):
        residuals = w @ X.T - y
        costs.append(np.mean((residuals**2).mean(1) / 2 + lam * (w**2).sum(1) / (2 * n)))
        gradient = (residuals[:, :, None] * X)[:, batches].mean(2) + lam / n * w[:, None]
        velocity = momentum * velocity[:, None] + gradient
        step = gradient + momentum * velocity if nesterov else velocity
        w, velocity = (w[:, None] - rate * step).reshape(-1, d), velocity.reshape(-1, d)
    return costs


@given(
    st.integers(0, 10**6), st.sampled_from([1, 2]), st.sampled_from([0, 0.3, 0.9]), st.booleans(),
    st.sampled_from([0, 2.0]), st.sampled_from([2, 4]), st.floats(0.05, 1.5),
)  # fmt: skip
@pytest.mark.usefixtures("float64")
def test_the_theory_equals_enumeration(seed, size, momentum, nesterov, lam, d, share):
    rng = np.random.default_rng(seed)  # with 4 columns and no penalty, the Hessian is singular
    X, y = rng.normal(3, size=(3, d)) * 10 ** rng.uniform(-1, 2, d), rng.normal(50, size=3)
    start = jaxgd.Linear(rng.normal(size=d))
    exact = quadratic(functools.partial(LS, lam=lam), start, X, y)
    own = {"batch_size": size, "momentum": momentum, "nesterov": nesterov}
    rate = share * exact.stability_limit(**own)
    ours = exact.expected_cost(start, learning_rate=rate, steps=range(4), **own)
    assert_allclose(ours, enumerated(X, y, lam, start.coef, rate, *own.values(), 3), rtol=1e-7)


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.8, False), (0.8, True)])
def test_the_limit_and_the_floor_are_those_of_the_expected_cost(momentum, nesterov, float64):
    rng = np.random.default_rng(0)
    X, start = rng.standard_t(5, size=(60, 15)), jaxgd.Linear.zeros(15)
    exact = quadratic(LS, start, X, rng.normal(size=60))
    own = {"batch_size": 3, "momentum": momentum, "nesterov": nesterov}
    rates = exact.stability_limit(**own) * np.array([0.5, 0.9999, 1.0001])
    late = exact.expected_cost(start, learning_rate=rates, steps=10**9, **own)
    assert np.isfinite(late).tolist() == [True, True, False]
    assert_allclose(exact.noise_floor(learning_rate=rates, **own), late, rtol=1e-6)


def test_runs_on_raw_columns_average_to_the_expected_cost():
    rng = np.random.default_rng(1)
    X = rng.normal([300, 0, -5], [20, 0.01, 3], size=(500, 3))
    y, start = X @ [2, 100, 1] + rng.normal(size=500), jaxgd.Linear.zeros(3, intercept=True)
    exact, own = quadratic(LS, start, X, y), {"batch_size": 4, "steps": 40}
    rate = exact.stability_limit(0.9, batch_size=4) / 20
    options = {"optimizer": "momentum", "replace": True, "over": {"seed": range(2000)}}
    runs = jaxgd.sweep(LS, start, X, y, learning_rate=rate, **own, **options)
    expected = exact.expected_cost(start, learning_rate=rate, momentum=0.9, **own)
    assert abs(runs.cost.mean() - expected) < 4 * runs.cost.std() / 2000**0.5


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda w, x, y: 3 * line(w, x, y) * len(x), "not the mean of theirs"),
        (lambda w, x, y: line(w, x, y) + w @ w / len(x), "by `n_rows`"),
        (lambda w, x, y: jnp.mean(w[0] + w[1] * x - y) ** 2 + w @ w, "not a plain sum"),
        (lambda w, x, y: jnp.average((w[0] + w[1] * x - y) ** 2, weights=x), "not a plain sum"),
        (lambda w, x, y: line(w, x - x.mean(), y), "not a plain sum"),
        (lambda w, x, y: line(w, x * jnp.arange(len(x)), y), "not a plain sum"),
        (lambda w, x, y: line(w, jnp.cumsum(x), y), "each row alone"),
    ],
)
def test_a_cost_that_is_no_mean_of_rows_is_refused(cost, message):
    with pytest.raises(ValueError, match=message):
        quadratic(cost, START, x, y).stability_limit(batch_size=1)


def test_the_spelling_does_not_matter():
    def by_norm(w, x, y):
        return jnp.linalg.norm(w[0] + w[1] * x - y) ** 2 / (2 * len(y))

    exact = quadratic(by_norm, START, x, y)
    assert exact.stability_limit(batch_size=1) == pytest.approx(0.2593737, 1e-5)
    assert pickle.loads(pickle.dumps(exact)).stability_limit(batch_size=2) == pytest.approx(0.30292)


def test_too_many_parameters_are_refused():
    def limited(d, **own):
        exact = quadratic(LS, jaxgd.Linear.zeros(d), np.eye(d), np.ones(d))
        return exact.expected_cost(exact.start, batch_size=1, steps=1, **own)

    with pytest.raises(ValueError, match="limited to 64 parameters"):
        limited(65)
    with pytest.raises(ValueError, match="limited to 32 parameters"):
        limited(33, momentum=0.9)


@pytest.mark.parametrize("replace", [True, False])
def test_a_message_gives_the_limit_for_the_batch_size(replace):
    with pytest.raises(jaxgd.ConvergenceError) as caught:
        jaxgd.minimize(
            line, START, x, y, learning_rate=0.9, steps=99, batch_size=1, replace=replace
        )
    assert ("limit of 0.25937 for batches of 1" in str(caught.value)) == replace


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.7, False), (0.7, True)])
def test_descent_follows_a_schedule(momentum, nesterov):
    schedule, own = optax.warmup_cosine_decay_schedule(0, 0.2, 10, 60), (momentum, nesterov)
    options = {"record": {"w": lambda w: w}, "optimizer": optax.sgd(schedule, *own), "steps": 60}
    fit, steps = jaxgd.minimize(line, START, x, y, **options), [[60, 0], [7, 7]]
    path = quadratic(line, START, x, y).descent(
        START, learning_rate=schedule, steps=steps, momentum=[momentum], nesterov=nesterov
    )
    assert_allclose(path[0], fit.history["w"][np.array(steps)], atol=1e-5)


def test_gradient_flow_is_a_matrix_exponential():
    hessian, end = np.array([[1, 2], [2, 14 / 3]]), np.array([2 / 3, 1 / 2])
    path = quadratic(line, START, x, y).flow(START, time=[0, 3, np.inf])
    assert_allclose(path, [START, end - expm(-3 * hessian) @ end, end], atol=1e-5)
