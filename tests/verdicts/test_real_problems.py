"""Ordinary work ends well, at any size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

import jaxgd
from benchmarks import nist_nonlinear
from benchmarks.datasets import breast_cancer, housing, standardise
from jaxgd import Linear, Status
from tests.examples import assert_close, network_cost, network_start, regression


def rosenbrock(w):
    return (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2


@pytest.mark.parametrize("optimizer", [optax.adam, optax.lbfgs])
def test_ridge_logistic_matches_scikit_learn(data, optimizer):
    X, y = breast_cancer()
    X, cost = standardise(X), functools.partial(jaxgd.costs.logistic, lam=1.0)
    fit = jaxgd.minimize(cost, Linear.zeros(30, intercept=True), X, y, optimizer=optimizer)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert_close(fit.params, (peer.coef_, peer.intercept_), 1.2e-4)


def test_housing_converges_at_the_default_rate_in_float32(data):
    X, y = housing()
    X = standardise(X)
    zeros = Linear.zeros(8, intercept=True)
    fit = jaxgd.minimize(jaxgd.costs.least_squares, zeros, X, y, optimizer="sgd")
    assert_close(fit.params, jaxgd.linalg.ridge(X, y, 0, intercept=True), 1.1e-4)


@pytest.mark.parametrize("start", [(-1.2, 1.0), (0.0, 0.0)])
@pytest.mark.parametrize("options", [{"learning_rate": "auto"}, {"optimizer": optax.lbfgs()}])
def test_rosenbrock(start, options):
    assert_close(jaxgd.minimize(rosenbrock, start, **options).params, (1, 1), 1.2e-4)


@pytest.mark.parametrize("width", [10, 64], ids=["dense", "matrix-free"])
def test_an_interpolating_network_converges(dtype, width):
    start = functools.partial(network_start, width=width)
    for seed in range(3):
        fit = jaxgd.minimize(network_cost, start, *regression(10), optimizer=optax.adam, seed=seed)
        assert fit.cost < 1e-7


def bowl(w, curvature):
    return jnp.sum(curvature * (jnp.logaddexp(w - 1, 1 - w) - np.log(2)))


def test_a_million_parameters_get_a_verdict():
    curvature = np.linspace(0.5, 1, 10**6)
    fit = jaxgd.minimize(bowl, np.zeros(10**6), curvature, learning_rate=1.3)
    assert_close(fit.params, np.ones(10**6), 1.1e-4)


@pytest.mark.parametrize("last", [1e-4, 1e-12, -0.5], ids=["slow", "badly scaled", "saddle"])
def test_one_bad_direction_among_many_is_found(last):
    curvature, start = np.r_[np.linspace(0.5, 1, 199), last], np.r_[np.zeros(199), last < 0]
    fit = jaxgd.minimize(bowl, start, curvature, learning_rate=1, max_steps=500, check=False)
    assert fit.status is Status.MAX_STEPS


def test_a_cost_with_no_second_derivative_gets_an_honest_verdict():
    def on_host(function, w):
        return jax.pure_callback(function, jax.ShapeDtypeStruct(w.shape, w.dtype), w)

    @jax.custom_vjp
    def cosh(w):
        return on_host(np.cosh, w)

    cosh.defvjp(lambda w: (cosh(w), w), lambda w, push: (push * on_host(np.sinh, w),))

    def cost(w, weights):
        return weights @ cosh(w - 1)

    fit = jaxgd.minimize(cost, np.zeros(2), [1, 0.5], learning_rate=0.5)
    assert_close(fit.params, (1, 1), 1.1e-4)
    slow = jaxgd.minimize(
        cost, np.zeros(2), [1, 1e-6], learning_rate=0.5, max_steps=99, check=False
    )
    assert slow.status is Status.MAX_STEPS


def test_an_inflection_and_a_kink_are_not_minima():
    def cost(w, cubic, kink):
        return cubic * (w - 1) ** 3 + kink * abs(w - 1)

    assert (
        jaxgd.minimize(cost, 1.00001, 1.0, 0.0, max_steps=99, check=False).status > Status.COMPLETED
    )
    assert jaxgd.minimize(cost, 0.123, 0.0, 1.0, check=False).status is Status.STALLED


@pytest.mark.parametrize("name", ["Bennett5", "Rat43"])
def test_nist_success_means_certified_digits(data, float64, name):
    problem = nist_nonlinear.load(name)
    results = [nist_nonlinear.SOLVERS["jaxgd, L-BFGS"](problem, start) for start in problem.starts]
    assert results[1][1]
    for params, success in results:
        assert success == (problem.digits(params) >= 4)


def test_bfloat16_and_mixed_trees_keep_their_dtypes():
    def cost(w):
        return sum(jnp.sum((leaf.astype("f") - 3) ** 2) for leaf in w.values())

    start = {"low": jnp.ones(2, jnp.bfloat16), "half": jnp.ones(2, jnp.float16), "full": np.ones(2)}
    for length in ({}, {"steps": 300}):
        fit = jaxgd.minimize(cost, start, optimizer=optax.sgd(0.1, momentum=0.5), **length)
        dtypes = {name: leaf.dtype for name, leaf in fit.params.items()}
        assert dtypes == {"low": jnp.bfloat16, "half": jnp.float16, "full": jnp.float32}
        assert_close(jax.tree.map(lambda leaf: leaf.astype("f"), fit.params), np.full(6, 3), 0.02)
