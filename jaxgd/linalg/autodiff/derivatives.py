"""Ridge once more, in a form that JAX can differentiate.

The derivatives of eigenvectors are infinite where eigenvalues repeat. These are instead those of
the normal equations, written in a fixed basis: the one that makes them diagonal at this point.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import Array
from jaxgd.core.precision import lenient
from jaxgd.linalg.backend import divide
from jaxgd.linalg.data.placement import resharded
from jaxgd.linalg.data.rows import Rows, dispatched
from jaxgd.linalg.roots import weighted


class Factors(NamedTuple):
    """What derivatives need of an SVD."""

    basis: Array
    values: Array
    mean: Array


def differentiable(rows: Rows, lam: Array, factors: Factors, is_path: bool) -> tuple[Array, ...]:
    """The solver's outputs again: to fewer digits, but as plain JAX in the user's precision."""
    with jax.default_matmul_precision("highest"), lenient():
        X, x_shift = _near_zero(rows.X, factors.mean[: rows.d], rows.intercept)
        y, y_shift = _near_zero(rows.y, factors.mean[rows.d :], rows.intercept)
        weights = None if rows.weights is None else jnp.asarray(rows.weights, float)
        rows = replace(rows, X=X, y=y, weights=weights)
        lam = jnp.asarray(lam, float).reshape((-1, 1, 1) if is_path else (1, 1, -1))
        coef, level, freedom = _placed_equations(rows, factors, lam)
        level = level + y_shift - x_shift @ coef
    return (coef, level, freedom) if is_path else (coef[0], level[0])


def _near_zero(array: Array, mean: Array, intercept: bool) -> tuple[Array, Array]:
    """`array` as JAX floats, less a constant that comes off before any digits are lost."""
    if isinstance(array, np.ndarray):
        mean = array.mean(0, np.float64) * intercept
    elif array.dtype.kind == "i":
        mean = mean.astype(array.dtype)
    return jnp.asarray(array - mean, float), jnp.asarray(mean, float)


@jax.jit
def _placed_equations(rows: Rows, factors: Factors, lam: Array) -> tuple[Array, Array, Array]:
    return _normal_equations(resharded(rows), factors, lam)


@dispatched
def _normal_equations(rows: Rows, factors: Factors, lam: Array) -> tuple[Array, Array, Array]:
    d, basis, values = rows.d, factors.basis, factors.values
    data = jnp.concatenate([rows.X, rows.y], axis=1)
    weights = jnp.ones((rows.n, 1)) if rows.weights is None else rows.weights[:, None]
    sums, total = jax.lax.psum(((weights * data).sum(0), weights.sum()), rows.axes)
    mean = sums / total * rows.intercept

    def without_noise(Z: Array) -> Array:
        """A null direction's column is rounding, which a small λ would magnify."""
        return Z - jax.lax.stop_gradient(Z) * (values.T == 0)

    if rows.wide:
        X, y = jnp.split(weighted(data, weights, rows.intercept)[0], [d], axis=1)
        left = jnp.linalg.qr(jax.lax.stop_gradient(X) @ basis * (values.T > 0))[0]
        basis = without_noise(X.T @ left)
        gram, right = basis.T @ basis, left.T @ y
    else:
        X, y = jnp.split(data - mean, [d], axis=1)
        Z = without_noise(X @ basis)
        gram, right = jax.lax.psum(((weights * Z).T @ Z, (weights * Z).T @ y), rows.axes)
    diagonal = jax.lax.stop_gradient(values**2 + lam)
    # At λ = 0 the solution avoids the null space, which turns as X moves. `turn` has value zero.
    turn = divide(gram, values.T**2) * (values == 0)
    solution = jax.lax.custom_linear_solve(
        lambda u: gram @ u + lam * u,
        right + (lam == 0) * (turn.T @ right),
        lambda _, r: divide(r, diagonal),
        symmetric=True,
    )
    coef = basis @ (solution + (lam == 0) * (turn @ solution))
    return coef, mean[d:] - mean[:d] @ coef, _degrees_of_freedom(gram, lam[:, :, 0])


def _degrees_of_freedom(gram: Array, lams: Array) -> Array:
    """The trace of `G (G + λI)⁻¹`, to second order in the entries off G's diagonal."""
    powers = gram.diagonal()
    inverse = divide(1, powers + lams)
    coupling = (gram - jnp.diag(powers)) ** 2
    return (powers * inverse - lams * inverse**2 * (inverse @ coupling)).sum(1)
