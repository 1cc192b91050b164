"""A sum of squares is recognised however it is spelled, and its residuals give `2 JᵀWJ`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd.analytic.squares import is_sum_of_squares, squares, without_roots
from jaxgd.core.checks.inputs import stage_plain_cost

T, P = np.linspace(0, 2, 7, dtype="f"), np.float32([1.5, -0.7])
W = np.diag(1 + T) + np.float32(0.1)
J = np.exp(P[1] * T)[:, None] * np.c_[np.ones(7), P[0] * T]
ONE, WEIGHTS, MASK = np.eye(7), np.diag(1 + T), np.diag(T > 0.5)
SPELLINGS = {
    "power": (lambda r: jnp.sum(r**2), ONE),
    "float power": (lambda r: jnp.mean(r**2.0), ONE / 7),
    "square": (lambda r: jnp.square(r).sum() / 2 + 5, ONE / 2),
    "product": (lambda r: (r * r).sum(), ONE),
    "dot": (lambda r: r @ r, ONE),
    "vdot": (lambda r: jnp.vdot(r, r), ONE),
    "einsum": (lambda r: jnp.einsum("i,i,i->", r, 1 + T, r), WEIGHTS),
    "norm": (lambda r: jnp.linalg.norm(r) ** 2, ONE),
    "scaled norm": (lambda r: (jnp.linalg.norm(r) / 2) ** 2, ONE / 4),
    "abs": (lambda r: jnp.sum(jnp.abs(r) ** 2), ONE),
    "complex": (lambda r: jnp.sum(jnp.abs(r * (1 + 1j) + 2j) ** 2), 2 * ONE),
    "optax": (lambda r: optax.l2_loss(r).mean(), ONE / 14),
    "weights": (lambda r: jnp.sum((1 + T) * r**2), WEIGHTS),
    "weights first": (lambda r: jnp.sum((1 + T) * r * r), WEIGHTS),
    "sigma": (lambda r: jnp.sum((r / (1 + T)) ** 2), np.diag((1 + T) ** -2)),
    "average": (lambda r: jnp.average(r**2, weights=1 + T), WEIGHTS / 14),
    "matrix": (lambda r: r @ W @ r, W),
    "whitened": (lambda r: jnp.sum((W @ r) ** 2), W @ W),
    "trace": (lambda r: jnp.trace(r[:, None].T @ r[:, None]), ONE),
    "mask": (lambda r: jnp.where(T > 0.5, r**2, 0).sum(), MASK),
    "variance": (jnp.var, (ONE - 1 / 7) / 7),
    "python sum": (lambda r: sum(r[i] ** 2 for i in range(7)), ONE),
}


def residuals(p):
    return p[0] * jnp.exp(p[1] * T) - T


def staged(cost):
    return without_roots(stage_plain_cost(cost, P, ()))


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_gauss_newton_matrix(name):
    outer, weights = SPELLINGS[name]
    cost = staged(lambda p: outer(residuals(p)) + 3 * p @ p)
    times = squares(cost, P, ()).gauss_newton(P)
    expected = 2 * J.T @ weights @ J + 6 * np.eye(2)
    assert_allclose([times(v) for v in np.eye(2, dtype="f")], expected, rtol=2e-5)


@pytest.mark.parametrize(
    "outer",
    [
        jnp.sum,
        jnp.linalg.norm,
        lambda r: jnp.sum(r**2) + r[0],
        lambda r: 1 - jnp.sum(r**2),
        lambda r: jnp.sum(r**2) - r[0] ** 2,
        lambda r: r[1:] @ r[:-1],
        lambda r: jnp.sum(r**2) / (1 + r[0] ** 2),
        lambda r: jnp.log(r @ r),
        lambda r: optax.huber_loss(r).sum(),
    ],
)
def test_other_costs_are_not_sums_of_squares(outer):
    assert not is_sum_of_squares(staged(lambda p: outer(residuals(p))), P)


def test_a_squared_norm_is_smooth_at_zero(dtype):
    norm = jnp.linalg.norm
    fit = jaxgd.minimize(lambda w: norm(w - 1) ** 2 + 3 * norm(w) ** 2, np.zeros(2))
    assert_allclose(fit.params, 0.25, 1e-6)
    assert jaxgd.minimize(lambda z: abs(z - (1 + 2j)) ** 2, 0j).params == 1 + 2j
