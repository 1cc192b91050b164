"""The trust-region subproblem: the `s` of length at most `radius` with the least `gᵀs + sᵀHs / 2`.

H need not be positive definite. The units should give it a diagonal of about one.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgd.core.backend import Array, Operator, across_slots, or_zero
from jaxgd.core.vectors import norm, ratio
from jaxgd.linalg.operators.hessians import is_repeatable

_BLURRED = 1000  # an eigenvalue of under so many rounding units of the largest has few digits
_MOST_SHIFTS, _MOST_PRODUCTS, _FORCING = 30, 250, 0.01


def exact_step(
    matrix: Array, times: Operator, slope: Array, radius: Array, noise: Array, eps: float
) -> Array:
    """By Moré and Sorensen's method, in the eigenvectors of H.

    `times` multiplies rows by H more accurately than `matrix` does, and `noise` is the rounding
    error of the slope.
    """
    values, vectors = jnp.linalg.eigh(or_zero(matrix))
    top, along = abs(values).max(), slope @ vectors
    values, is_real = _refined(values, vectors, times, eps)
    # A direction with neither curvature nor slope, beyond rounding error, is left alone.
    along = jnp.where(is_real | (abs(along) > noise + 10 * eps * norm(slope)), along, 0)
    values = jnp.where(is_real, values, 10 * eps * top)
    lowest = jnp.minimum(values.min(), 0)
    raised = values - lowest

    def too_long(state: Any) -> Array:
        return (state[0] < _MOST_SHIFTS) & (norm(state[2]) > 1.01 * radius)

    def shorten(state: Any) -> Any:
        """Newton's method on `1 / ‖s‖`, which converges from below."""
        count, shift, step = state
        length = norm(step)
        shift += (length / radius - 1) / ratio((step / length) ** 2, raised + shift).sum()
        return count + 1, shift, ratio(-along, raised + shift)

    shift = jnp.maximum(abs(along) / radius - raised, 0).max()
    step = lax.while_loop(too_long, shorten, (0, shift, ratio(-along, raised + shift)))[2]
    # The hard case: at a saddle, the slope has no part along the direction that falls.
    spare = radius * jnp.sqrt(jnp.maximum(1 - (norm(step) / radius) ** 2, 0))
    falls = (jnp.arange(len(values)) == values.argmin()) & (lowest < -(eps**0.5) * top)
    return vectors @ (step + jnp.where(falls & (spare > radius / 2), jnp.copysign(spare, step), 0))


def _refined(values: Array, vectors: Array, times: Operator, eps: float) -> tuple[Array, Array]:
    """The eigenvalues, and a mask of those that are not rounding error."""
    top = abs(values).max()
    is_sharp = abs(values) > _BLURRED * eps * top

    def quotients(factor: Array) -> Array:
        return (times(factor * vectors.T) * vectors.T).sum(1) / factor

    def measured() -> tuple[Array, Array]:
        first, second = lax.map(quotients, jnp.array([1, 0.7], values.dtype))
        repeats = is_repeatable(first, second, top, eps)
        return jnp.where(is_sharp, values, first), is_sharp | repeats

    return lax.cond(across_slots(~is_sharp.all()), measured, lambda: (values, is_sharp))


def truncated_step(times: Operator, slope: Array, radius: Array) -> Array:
    """By Steihaug's conjugate gradients, which stop at the boundary."""
    unit = jnp.where(slope.any(), norm(slope), 1)
    reach = radius / unit

    def unfinished(state: Any) -> Array:
        count, _, rest, _, inside = state
        return inside & (count < _MOST_PRODUCTS) & (rest @ rest > _FORCING**2)

    def extend(state: Any) -> Any:
        count, step, rest, direction, _ = state
        pushed = times(direction)
        length = (rest @ rest) / (direction @ pushed)
        size, share = norm(direction), step / reach
        ahead = share @ direction / size
        most = (jnp.sqrt(ahead**2 + jnp.maximum(1 - share @ share, 0)) - ahead) * reach / size
        inside = (length > 0) & (length < most)
        left = rest - length * pushed
        turned = left + (left @ left) / (rest @ rest) * direction
        return count + 1, step + jnp.where(inside, length, most) * direction, left, turned, inside

    first = 0, jnp.zeros_like(slope), -slope / unit, -slope / unit, True
    return lax.while_loop(unfinished, extend, first)[1] * unit
