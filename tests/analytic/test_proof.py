"""Every common spelling of least squares is proven quadratic, and no other cost is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jaxgd.analytic import quadratic
from jaxgd.analytic.quadratics import refusal
from jaxgd.core.checks.inputs import stage_cost

x, y = np.array([1, 2, 3], "f"), np.array([1, 2, 2], "f")
X = np.stack([x**0, x], 1)


def by_scan(w):
    def add(total, row):
        return total + (row[0] @ w - row[1]) ** 2, None

    return lax.scan(add, 0.0, (X, y))[0]


def by_loop(w):
    rows, targets = jnp.asarray(X), jnp.asarray(y)
    return lax.fori_loop(0, 3, lambda i, total: total + (rows[i] @ w - targets[i]) ** 2, 0.0)


OF_RESIDUALS = {
    "power": lambda r: jnp.sum(r**2),
    "float power": lambda r: jnp.sum(r**2.0),
    "jnp.power": lambda r: jnp.power(r, 2).sum(),
    "square": lambda r: 3 * jnp.mean(jnp.square(r)),
    "product": lambda r: (r * r).sum(),
    "matmul": lambda r: r.T @ r,
    "vdot": lambda r: jnp.vdot(r, r),
    "einsum": lambda r: jnp.einsum("i,i", r, r),
    "trace": lambda r: jnp.trace(jnp.outer(r, r)),
    "norm": lambda r: jnp.linalg.norm(r) ** 2,
    "vector_norm": lambda r: jnp.linalg.vector_norm(r) ** 2,
    "Frobenius": lambda r: jnp.linalg.norm(r[:, None], "fro") ** 2,
    "abs": lambda r: jnp.sum(jnp.abs(r) ** 2),
    "variance": lambda r: 3 * (jnp.var(r) + jnp.mean(r) ** 2),
    "average": lambda r: 3 * jnp.average(r**2, weights=jnp.ones(3)),
    "mask": lambda r: jnp.where(y > 0, r**2, 0).sum(),
    "segments": lambda r: jax.ops.segment_sum(r**2, jnp.array([0, 1, 0]), 2).sum(),
    "python sum": lambda r: sum(entry**2 for entry in r),
    "optax": lambda r: 2 * optax.l2_loss(r).sum(),
    "tree norm": lambda r: optax.tree.norm({"r": r}, squared=True),
    "checkpoint": jax.checkpoint(lambda r: r @ r),
    "whitened": lambda r: jnp.sum(jax.scipy.linalg.solve_triangular(jnp.eye(3), r) ** 2),
    "generalised": lambda r: r @ jnp.linalg.solve(jnp.eye(3), r),
    "Parseval": lambda r: jnp.sum(jnp.abs(jnp.fft.fft(r)) ** 2) / 3,
    "cond": lambda r: lax.cond(jnp.sum(y) > 0, lambda: r @ r, lambda: r.sum()),
}
SPELLINGS = {name: lambda w, f=f: f(X @ w - y) for name, f in OF_RESIDUALS.items()} | {
    "expanded": lambda w: w @ (X.T @ X) @ w - 2 * y @ X @ w + y @ y,
    "vmap": lambda w: jax.vmap(lambda row, target: (row @ w - target) ** 2)(X, y).sum(),
    "lax.map": lambda w: lax.map(lambda row: (row[0] @ w - row[1]) ** 2, (X, y)).sum(),
    "polyval": lambda w: jnp.sum((jnp.polyval(w[::-1], x) - y) ** 2),
    "convolve": lambda w: jnp.sum((jnp.convolve(x, w[1:], "valid") + w[0] - y) ** 2),
    "scan": by_scan,
    "fori_loop": by_loop,
}


@jax.custom_jvp
def clipped(w):
    return w


clipped.defjvp(lambda primals, tangents: (primals[0], 0.5 * tangents[0]))

OTHERS = {
    "integer_pow, of degree 4": lambda w: jnp.sum(w**4),
    "mul, of degree 3": lambda w: w @ w * w[0],
    "dot_general, of degree 4": lambda w: (w * w) @ (w * w),
    "integer_pow": lambda w: jnp.sum((w + 1) ** -2),
    "pow": lambda w: jnp.sum(w**2.5),
    "abs": lambda w: jnp.abs(w).sum(),
    "sqrt": lambda w: jnp.linalg.norm(w),
    "sqrt.": lambda w: jnp.sqrt(w[0] * w[1]) ** 2,
    "exp": lambda w: jnp.exp(w).sum(),
    "tanh": lambda w: jnp.sum((jnp.tanh(X @ w) - y) ** 2),
    "div": lambda w: w @ w / w[0],
    "max": lambda w: jnp.sum(jnp.maximum(w, 0) ** 2),
    "gt": lambda w: jnp.where(w > 0, w**2, 0).sum(),
    "gt.": lambda w: lax.cond(w[0] > 0, lambda: w @ w, lambda: w.sum()),
    "reduce_max": lambda w: jnp.max(w**2),
    "reduce_prod": lambda w: jnp.prod(w) ** 2,
    "stop_gradient": lambda w: w @ lax.stop_gradient(w),
    "custom_jvp_call": lambda w: jnp.sum(clipped(w) ** 2),
    "convert_element_type": lambda w: jnp.sum(w.astype(jnp.bfloat16).astype("f") ** 2),
    "triangular_solve": lambda w: jax.scipy.linalg.solve_triangular(jnp.diag(w), y[:2]).sum(),
    "stop_gradient.": lambda w: jnp.linalg.solve(jnp.diag(w), y[:2]).sum(),
    "mul, of degree 3.": lambda w: lax.fori_loop(0, 3, lambda _, p: p * w[0], 1.0),
    "mul, of degree 4": lambda w: (lambda pair: pair[0] * pair[0])(
        lax.fori_loop(0, 3, lambda _, c: (c[1], c[2], w @ w), (1.0, 1.0, 1.0))
    ),
    "while": lambda w: lax.while_loop(lambda v: v @ v < 9, lambda v: 2 * v + 1, w).sum(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_of_least_squares_is_proven(name):
    w = np.zeros(2, "f")
    assert refusal(stage_cost(lambda w: (SPELLINGS[name](w), {}), w), w) is None


@pytest.mark.parametrize("name", ["norm", "scan", "generalised", "Parseval"])
def test_a_proven_spelling_gives_the_line(name):
    exact = quadratic(SPELLINGS[name], np.zeros(2))
    np.testing.assert_allclose(exact.minimizer, [2 / 3, 1 / 2], rtol=1e-5)
    assert exact.minimum == pytest.approx(1 / 6, rel=1e-5)


@pytest.mark.parametrize("operation", OTHERS)
def test_another_cost_is_refused_with_its_operation(operation):
    with pytest.raises(ValueError, match=f"not proven quadratic.* uses {operation}"):
        quadratic(OTHERS[operation], np.ones(2))
