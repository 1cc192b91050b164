"""Primitives that are written in those which the compiler has."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.core.tuning import tuning

_MOST_SWEEPS = 30


def stand_in(name: str, operand: Any, **params: Any) -> Any:
    """The primitive's jaxpr. `eigh` and `svd` are as jaxgd itself uses them, on small matrices."""
    if name != "erf_inv":
        plain = not params["subset_by_index"] and not params.get("compute_uv")
        if not plain or operand.shape[-1] > tuning().simd_matrix_size:
            raise UnsupportedError("the eigenvalues of a large matrix")
    return jax.make_jaxpr(COMPOSITES[name])(jax.ShapeDtypeStruct(operand.shape, operand.dtype))


def _erf_inv(x: jax.Array) -> jax.Array:
    """Halley's method, from Winitzki's approximation. Normal random numbers come from this."""
    size = abs(x)
    log = lax.log((1 - size) * (1 + size))
    middle, spread = 2 / (np.pi * 0.147) + log / 2, log / -0.147
    y = lax.sqrt(spread / (lax.sqrt(middle * middle + spread) + middle))
    for _ in range(2 if x.dtype == np.float32 else 3):
        excess = jnp.where(size < 0.5, lax.erf(y) - size, (1 - size) - lax.erfc(y))
        step = excess * lax.exp(y * y) * (np.pi**0.5 / 2)
        y -= step / (1 + y * step)
    return jnp.copysign(jnp.where(size == 1, np.inf, y), x)


def _singular_values(tall: jax.Array) -> jax.Array:
    """Falling. Lengths along the singular vectors keep digits that the Gram matrix has lost."""
    if tall.ndim > 2:
        return lax.map(_singular_values, tall)
    unit = jnp.where(tall.any(), abs(tall).max(), 1)
    along = (tall := tall / unit) @ _jacobi(tall.T @ tall)[0]
    return unit * jnp.sqrt((along * along).sum(0))[::-1]


def _jacobi(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cyclic Jacobi method. The eigenvectors are columns, by rising eigenvalue."""
    size, eps = len(matrix), np.finfo(matrix.dtype).eps
    identity, place = jnp.eye(size, dtype=matrix.dtype), lax.iota(np.int32, size)
    unit = jnp.where(matrix.any(), abs(matrix).max(), 1)

    def rotate(_: Any, state: Any) -> Any:
        p, q, a, vectors = state
        first, second = _line(a, p, 0), _line(a, q, 0)
        off, gap = 2 * _line(first, q, 1), _line(second, q, 1) - _line(first, p, 1)
        tangent = jnp.where(gap < 0, -off, off) / (abs(gap) + jnp.sqrt(gap * gap + off * off))
        tangent = jnp.where(abs(off) > eps * eps, tangent, 0)
        cosine = lax.rsqrt(1 + tangent * tangent)

        def turned(x: jax.Array, axis: int) -> jax.Array:
            one, other, step = _line(x, p, axis), _line(x, q, axis), 1 - 2 * axis
            lines = cosine * (one - tangent * other), cosine * (other + tangent * one)
            one, other = lax.optimization_barrier(lines)  # so that x is updated in place
            return _put(_put(x, one, *(p, 0)[::step]), other, *(q, 0)[::step])

        a, zero = turned(turned(a, 0), 1), jnp.zeros_like(off)

        wraps = q == size - 1
        following = jnp.where(wraps, p + 1, p), jnp.where(wraps, p + 2, q + 1)
        return *following, _put(_put(a, zero, p, q), zero, q, p), turned(vectors, 1)

    def sweep(state: Any) -> Any:
        first = np.int32(0), np.int32(1), *state[1:]
        return state[0] + 1, *lax.fori_loop(0, size * (size - 1) // 2, rotate, first)[2:]

    def is_full(state: Any) -> jax.Array:
        return (state[0] < _MOST_SWEEPS) & (abs(state[1] * (1 - identity)).max() > eps / 2)

    a, vectors = matrix / unit, identity
    if size > 1:
        _, a, vectors = lax.while_loop(is_full, sweep, (0, a, vectors))
    values = (a * identity).sum(1) * unit
    row, column = values[None], values[:, None]
    before = (row < column) | ((row == column) & (place[None] < place[:, None]))
    order = (before.sum(1, np.int32)[:, None] == place[None]).astype(matrix.dtype)
    return vectors @ order, values @ order


def _line(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, axis, allow_negative_indices=False)


def _put(x: jax.Array, block: jax.Array, *corner: Any) -> jax.Array:
    corner = tuple(jnp.int32(index) for index in corner)
    return lax.dynamic_update_slice(x, block, corner, allow_negative_indices=False)


COMPOSITES = {"erf_inv": _erf_inv, "eigh": _jacobi, "svd": _singular_values}
