"""The few operations that NumPy and JAX spell differently.

Everything else in this package is written once, against `xp`. NumPy runs it for data in host
memory, with nothing to compile. JAX runs it on accelerators, on shards and under transformations.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxgd.core.backend import Array, namespace

EPS = float(np.finfo(np.float64).eps)


def divide(a: Array, b: Array) -> Array:
    """a / b, and zero where b is zero."""
    return a / (b + (b == 0)) * (b != 0)


def argmax(vector: Array) -> Array:
    if not isinstance(vector, jax.Array):
        return vector.argmax()
    # JAX's own is traced again when it compiles, by which time the float64 scope has been left.
    return jnp.where(vector == vector.max(), jnp.arange(len(vector)), len(vector) - 1).min()


def squares(matrix: Array) -> Array:
    """The sum of squares of each column."""
    return namespace(matrix).einsum("ij,ij->j", matrix, matrix)


def stop_unless_finite(array: Array) -> None:
    """Spares bad data the careful methods. Under a transformation the answer turns NaN instead."""
    if not isinstance(array, Tracer) and not np.isfinite(np.asarray(array)).all():
        raise FloatingPointError


def otherwise[T](attempt: tuple[T, Array], fallback: Callable[[], T]) -> T:
    """The attempt's value if it says that it is good. Only if not does the fallback run."""
    value, good = attempt
    if isinstance(good, Tracer):
        return jax.lax.cond(_in_every_lane(good), lambda: value, fallback)
    return value if good else fallback()


@jax.custom_batching.custom_vmap
def _in_every_lane(good: Array) -> Array:
    """One verdict for a whole `vmap`, which would otherwise always run both sides of a `cond`."""
    return good


_in_every_lane.def_vmap(lambda size, batched, good: (_in_every_lane(good.all()), False))


def cholesky(matrix: Array) -> Array:
    """The lower factor, or NaN if there is none."""
    try:
        if isinstance(matrix, jax.Array):
            return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        return np.linalg.cholesky(matrix.T)  # the same matrix, in LAPACK's own order
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def solve_upper(upper: Array, right: Array) -> Array:
    """Back substitution."""
    if isinstance(upper, jax.Array):
        return jax.lax.linalg.triangular_solve(upper, right, left_side=True, lower=False)
    # SciPy has this, but takes 0.2 s to import, and its threads then compete with NumPy's.
    if len(upper) <= 48:
        return np.linalg.solve(upper, right)
    half = len(upper) // 2
    tail = solve_upper(upper[half:, half:], right[half:])
    head = solve_upper(upper[:half, :half], right[:half] - upper[:half, half:] @ tail)
    return np.concatenate([head, tail])


def solve_lower(lower: Array, right: Array) -> Array:
    """Forward substitution."""
    if isinstance(lower, jax.Array):
        return jax.lax.linalg.triangular_solve(lower, right, left_side=True, lower=True)
    if len(lower) <= 48:
        return solve_upper(lower[::-1, ::-1], right[::-1])[::-1]
    half = len(lower) // 2
    head = solve_lower(lower[:half, :half], right[:half])
    tail = solve_lower(lower[half:, half:], right[half:] - lower[half:, :half] @ head)
    return np.concatenate([head, tail])


def pivoted_qr(matrix: Array) -> tuple[Array, Array, Array]:
    """Q, R and an order, with `matrix[:, order] = Q @ R` and a falling diagonal in R."""
    if isinstance(matrix, jax.Array):
        from jax.scipy.linalg import qr
    else:
        from scipy.linalg import qr
    factors: Any = qr(matrix, mode="economic", pivoting=True)
    return factors


def graded_svd(triangle: Array) -> tuple[Array, Array, Array]:
    """The SVD of a pivoted triangle, with even its smallest singular values to many digits.

    The QR iteration gives that. Divide and conquer is faster, but loses the very small ones.
    """
    if isinstance(triangle, jax.Array):
        factors: Any = jax.lax.linalg.svd(triangle, algorithm=jax.lax.linalg.SvdAlgorithm.QR)
        return factors
    from scipy.linalg import svd

    sizes = abs(triangle.diagonal())
    steep = np.any((sizes > 0) & (sizes < 1e-7 * sizes[0]))
    factors = svd(triangle, lapack_driver="gesvd" if steep else "gesdd")
    return factors
