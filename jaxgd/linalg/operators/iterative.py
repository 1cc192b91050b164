"""Solves and eigenvalues that need no matrix in memory."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import Array, Operator, fori_loop, while_loop, xp
from jaxgd.core.vectors import norm, random_like

_MOST_ITERATIONS, _HOPELESS_AFTER = 500, 20


def conjugate_gradients(
    operator: Operator, shift: Any, b: Array, enough: Any, longest: Any
) -> tuple[Array, Array, Array]:
    """Solves `(operator + shift) x = b`. Says too if it finished, and met only positive curvature.

    Its iterates only grow, so it can give up on one that is past `longest`.
    """
    unit = xp.where(b.any(), norm(b), 1)

    def unfinished(state: Any) -> Array:
        count, x, rest, _, upward = state
        hopeless = (count >= _HOPELESS_AFTER) & (norm(x) * unit > longest)
        return (count < _MOST_ITERATIONS) & (norm(rest) * unit > enough) & upward & ~hopeless

    def extend(state: Any) -> Any:
        count, x, rest, direction, _ = state
        pushed = operator(direction) + shift * direction
        length = (rest @ rest) / (direction @ pushed)
        left = rest - length * pushed
        turned = left + (left @ left) / (rest @ rest) * direction
        return count + 1, x + abs(length) * direction, left, turned, length > 0

    first = np.int32(0), xp.zeros_like(b), b / unit, b / unit, np.True_
    count, x, _, _, upward = while_loop(unfinished, extend, first)
    return x * unit, count < _MOST_ITERATIONS, upward


def solve(symmetric: bool, operator: Operator, b: Array) -> Array:
    """To nearly every digit, or NaN if the iteration does not get there."""
    from jax.scipy.sparse.linalg import bicgstab, cg

    eps = float(jnp.finfo(b.dtype).eps)
    x, _ = (cg if symmetric else bicgstab)(operator, b, tol=eps**0.75, maxiter=10_000)
    return jnp.where(norm(operator(x) - b) <= 10 * eps**0.5 * norm(b), x, jnp.nan)


def equilibrate(operator: Operator, like: Array, rounds: Any = 6, first: Any = 1) -> Any:
    """Scales that give its rows about unit length, and a mask of the empty rows.

    Each round improves on the scales before it, from the `first`.
    """
    probes = 3

    def rescale(i: Any, state: Any) -> Any:
        def add(j: Any, total: Array) -> Array:
            v = random_like(like, 3 + i * probes + j)
            return total + abs(operator(v / scale) / scale) / probes

        scale, empty = state
        rows = fori_loop(probes, add, xp.zeros_like(like))
        return xp.where(rows > 0, scale * xp.sqrt(rows), scale), empty & (rows == 0)

    return fori_loop(rounds, rescale, (first * xp.ones_like(like), xp.ones_like(like, bool)))


def largest_eigenvalue(operator: Operator, like: Array, iterations: int = 6) -> Array:
    """Its size, roughly, by the power method."""

    def step(_: Any, v: Array) -> Array:
        return operator(v / xp.where(v.any(), norm(v), 1))

    return norm(fori_loop(iterations, step, random_like(like, 2)))
