"""Estimates the way to the nearest minimum from the curvature: dense if small, else matrix-free.

Both models scale the Hessian to rows of unit size, so that no choice of units hides a direction.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.analytic.curvature import Operator, extreme_eigenvalues
from jaxgd.core.vectors import map_rows, norm

DENSE_UP_TO = 64
_FLAT = 10  # curvature under this many rounding units of the largest is none
_MOST_ITERATIONS, _HOPELESS_AFTER = 500, 20


class Dense(NamedTuple):
    scale: jax.Array
    values: jax.Array
    vectors: jax.Array
    eps: float

    @property
    def top(self) -> jax.Array:
        return self.values[-1]

    def solve(self, slope: Any, noise: Any, reach: Any, thorough: Any) -> tuple[Any, Any]:
        """The Newton step for a scaled gradient, and whether flat ground slopes beyond `noise`."""
        cut = _FLAT * self.eps * self.top
        along, flat = slope @ self.vectors, abs(self.values) <= cut
        real = ~flat | (abs(along) > noise)
        step = jnp.where(real, along / jnp.maximum(abs(self.values), cut), 0)
        return self.vectors @ step, jnp.any(flat & real)

    def flat_part(self, v: jax.Array) -> jax.Array:
        flat = abs(self.values) <= _FLAT * self.eps * self.top
        return self.vectors @ jnp.where(flat, v @ self.vectors, 0)

    def curves_up(self, tol: Any, wanted: Any) -> jax.Array:
        return (self.top > 0) & (self.values[0] >= -jnp.maximum(tol, _FLAT * self.eps) * self.top)


class Krylov(NamedTuple):
    scale: jax.Array
    operator: Operator
    eps: float

    @property
    def top(self) -> float:
        return 1.0  # a lower bound, after the scaling

    def solve(self, slope: Any, noise: Any, reach: Any, thorough: Any) -> tuple[Any, Any]:
        """Conjugate gradients. Its steps only grow, so it can give up on one beyond `reach`."""
        cut, size = _FLAT * self.eps, norm(slope)
        unit = jnp.where(size > 0, size, 1)
        # What is left can hide no step beyond reach, or it is rounding.
        enough = jnp.maximum(cut * reach, jnp.minimum(noise, size / 100)) / unit

        def unfinished(state: Any) -> jax.Array:
            count, step, rest, _ = state
            hopeless = (count >= _HOPELESS_AFTER) & (norm(step) * unit > reach) & ~thorough
            return (count < _MOST_ITERATIONS) & (norm(rest) > enough) & ~hopeless

        def extend(state: Any) -> Any:
            count, step, rest, direction = state
            pushed = self.operator(direction) + cut * direction
            length = (rest @ rest) / (direction @ pushed)
            # Past downward curvature the method means nothing; `curves_up` judges that.
            left = jnp.where(length > 0, rest - length * pushed, 0)
            turned = left + (left @ left) / (rest @ rest) * direction
            return count + 1, step + abs(length) * direction, left, turned

        first = 0, jnp.zeros_like(slope), slope / unit, slope / unit
        count, step, *_ = lax.while_loop(unfinished, extend, first)
        margin = jnp.where(count < _MOST_ITERATIONS, 1, 10)  # for a step that was still growing
        return step * unit * margin, size > noise

    def flat_part(self, v: jax.Array) -> jax.Array:
        return jnp.where(self.scale <= _least(v), v, 0)

    def curves_up(self, tol: Any, wanted: Any) -> jax.Array:
        def look() -> jax.Array:
            low, high = extreme_eigenvalues(self.operator, self.scale)
            return (high > 0) & (low >= -jnp.maximum(tol, 10 * _FLAT * self.eps) * high)

        return lax.cond(wanted, look, lambda: jnp.bool_(False))


def model(hessian: Operator, w: jax.Array, eps: float, values_each: int) -> Dense | Krylov:
    """The curvature at `w`. `values_each` is the memory that one Hessian-vector product takes."""
    if w.size > DENSE_UP_TO:
        scale = _equilibrate(hessian, w)
        return Krylov(scale, lambda v: hessian(v / scale) / scale, eps)
    matrix = map_rows(hessian, jnp.eye(w.size, dtype=w.dtype), values_each)
    scale = jnp.maximum(jnp.sqrt(abs(jnp.diag(matrix))), _least(w))
    scaled = matrix / scale / scale[:, None]
    values, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(scaled).all(), scaled, 0))
    return Dense(scale, values, vectors, eps)


def _equilibrate(hessian: Operator, w: jax.Array, rounds: int = 5, probes: int = 3) -> jax.Array:
    """Scales that give the Hessian rows of about unit length, found from random products."""

    def rescale(scale: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        def add(total: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
            signs = jax.random.rademacher(key, w.shape, w.dtype)
            return total + abs(hessian(signs / scale) / scale) / probes, None

        rows, _ = lax.scan(add, jnp.zeros_like(w), jax.random.split(key, probes))
        # Signs can cancel by chance, so a row that is empty now keeps the scale that it had.
        return jnp.where(rows > 0, scale * jnp.sqrt(rows), scale), None

    scale, _ = lax.scan(rescale, jnp.ones_like(w), jax.random.split(jax.random.key(0), rounds))
    untouched = (scale == 1) & (hessian(jnp.linspace(1, 2, w.size, dtype=w.dtype)) == 0)
    return jnp.where(untouched, _least(w), scale)


def _least(like: jax.Array) -> float:
    """The scale of a parameter with no curvature: so small that any slope there counts."""
    return float(jnp.finfo(like.dtype).tiny) ** 0.5
