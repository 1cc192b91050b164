"""minimize under jit, vmap and grad, against closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import Linear, Status, costs
from tests.examples import MINIMUM, X, Y, assert_close, line, regression

H, y = regression()


def test_under_jit_and_vmap_the_status_tells():
    def run(rate):
        return jaxgd.minimize(line, (0, 0), X, Y, learning_rate=rate)

    fits = jax.jit(jax.vmap(run))(jnp.array([0.1, 0.5]))
    assert list(fits.status) == [Status.CONVERGED, Status.DIVERGED]
    assert_close([leaf[0] for leaf in fits.params], MINIMUM, 1.1e-4)
    assert fits.steps[0] == run(0.1).steps


def test_under_jit_with_no_traced_argument():
    fit = jax.jit(lambda: jaxgd.minimize(line, (0, 0), X, Y, learning_rate=0.1, steps=1))()
    assert_close(fit.params, (1 / 6, 11 / 30), 1e-6)
    assert list(fit.history.step) == [0, 1]


def test_derivatives_through_the_steps(float64):
    def end(start, rate, curvature):
        fit = jaxgd.minimize(lambda w: curvature * w**2 / 2, start, learning_rate=rate, steps=50)
        return fit.params

    # w = start (1 - rate curvature)⁵⁰
    shrink = 1 - 0.01 * 3
    expected = shrink**50, -2 * 50 * 3 * shrink**49, -2 * 50 * 0.01 * shrink**49
    assert_close(jax.grad(end, (0, 1, 2))(2.0, 0.01, 3.0), expected, 1e-12)


def test_derivatives_through_minibatches_and_momentum(float64):
    @jax.jit
    def final_cost(rate):
        optimizer = optax.sgd(rate, momentum=0.5)
        start = Linear.zeros(3)
        return jaxgd.minimize(
            costs.least_squares, start, H, y, optimizer=optimizer, batch_size=8, steps=150
        ).cost

    expected = float(final_cost(0.01 + 1e-7) - final_cost(0.01 - 1e-7)) / 2e-7
    assert jax.grad(final_cost)(0.01) == pytest.approx(expected, rel=1e-5)


def test_memory_grows_far_more_slowly_than_the_steps():
    def memory(steps):
        def end(rate):
            return jaxgd.minimize(
                lambda w: jnp.sum(jnp.cosh(w)), jnp.ones(1000), learning_rate=rate, steps=steps
            ).cost

        return jax.jit(jax.grad(end)).lower(0.01).compile().memory_analysis().temp_size_in_bytes

    every_step = 40_000 * 1000 * 4
    assert memory(40_000) < every_step / 30


@pytest.mark.parametrize("dense_up_to", [512, 0], ids=["dense", "matrix-free"])
def test_the_implicit_derivative_of_the_minimum(float64, tune, dense_up_to):
    tune(dense_derivative_parameters=dense_up_to)

    def coef(lam, y, max_steps=None):
        cost = functools.partial(costs.least_squares, lam=lam)
        return jaxgd.minimize(cost, Linear.zeros(3), H, y, max_steps=max_steps).params.coef

    inverse = np.linalg.inv(H.T @ H + 2 * np.eye(3))
    by_lam, by_y = jax.jacrev(coef, (0, 1))(2.0, y)
    assert_close(by_lam, -inverse @ inverse @ H.T @ y, 1e-5)
    assert_close(by_y, inverse @ H.T, 1e-8)
    assert np.isnan(jax.jacfwd(coef)(2.0, y, 0)).all()


def test_the_implicit_derivative_of_the_lasso(float64):
    def coef(l1):
        return jaxgd.minimize(lambda w, x: jnp.sum((w - x) ** 2) / 2, np.zeros(3), X, l1=l1).params

    # Soft thresholding: w = max(x - l1, 0).
    np.testing.assert_allclose(jax.jacfwd(coef)(1.5), [0, -1, -1], atol=1e-9)
