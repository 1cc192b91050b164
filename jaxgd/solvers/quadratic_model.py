"""A cost's quadratic model at one point, and its minimum within a trust region and constraints."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.core.backend import Array, Operator
from jaxgd.core.vectors import map_rows, norm
from jaxgd.linalg.operators.trust_region import exact_step, truncated_step
from jaxgd.problem.constraints import lagrangian, nudged
from jaxgd.problem.objective import BoundCost

_MOST_FACES = 10


class QuadraticModel(NamedTuple):
    """Of the cost's smooth part, on flattened parameters."""

    w: Array
    gradient: Array
    hessian: Operator
    matrix: Any  # of `hessian`, or None if it is matrix-free
    size: Array  # of the cost
    length: Array  # of `w`, in units of the curvature there
    scale: Array  # the trust region is a ball in `scale * w`
    eps: float
    values: int  # that one product keeps in memory

    def fall(self, step: Array) -> Array:
        return -step @ (self.gradient + self.hessian(step) / 2)

    def rounding(self, eps: float) -> Array:
        """A bound on the cost's error, if that is a sum of squares or better."""
        cancelled = self.length * (jnp.sqrt(self.size) + eps * self.length)
        return 8 * eps * (self.size + cancelled + abs(self.gradient) @ abs(self.w))

    def minimum(self, cost: BoundCost, like: Any, radius: Array) -> Array:
        """With constraints, a feasible point near it.

        The step is then found on the active face and projected, and found again on the smaller
        face for as long as the projection cuts it short.
        """
        w, gradient, scale = self.w, self.gradient, self.scale
        if not cost.constrained:
            return w + self._step(gradient, radius)
        if cost.is_separable(like):
            (project, penalty), first, rate = cost.orthant(w, gradient, like), w, 1.0
        else:  # a proximal gradient step finds the face
            rate, penalty = 1 / scale.max() ** 2, None

            reached = cost.flat_prox(like, rate, w - rate * gradient)
            rate *= jnp.minimum(1, radius / norm(scale * (reached - w)) / 2)
            project, first = partial(cost.flat_prox, like, rate), nudged(w, -rate * gradient)

        def on_face(state: Any) -> Any:
            count, v, _ = state
            point, free = jax.linearize(project, v)

            def across(u: Array) -> Array:
                return scale**2 * u - free(scale**2 * u)

            pull = cost.penalty_gradient(point, like) if penalty is None else penalty
            slope = free(gradient + self.hessian(point - w) + pull)
            move = self._step(slope, radius, lambda times: lagrangian(times, free, rate, across))
            cut = abs(project(v + move) - point - free(move)) - 4 * self.eps * (abs(v) + abs(move))
            return count + 1, v + move, norm(scale * cut.clip(0)) > 1e-3 * norm(scale * move)

        def is_cut(state: Any) -> Array:
            return (state[0] < _MOST_FACES) & state[2]

        return project(lax.while_loop(is_cut, on_face, (0, first, True))[1])

    def _step(
        self, slope: Array, radius: Array, restrict: Callable[[Operator], Operator] | None = None
    ) -> Array:
        """`restrict` turns a product with the Hessian into that on a face."""
        scale, hessian = self.scale, self.hessian if restrict is None else restrict(self.hessian)

        def times(v: Array) -> Array:
            return hessian(v / scale) / scale

        if (matrix := self.matrix) is None:
            return truncated_step(times, slope / scale, radius) / scale
        if restrict is not None:
            identity = jnp.eye(len(slope), dtype=slope.dtype)
            matrix = jax.vmap(restrict(lambda v: v @ self.matrix))(identity)
        noise = 10 * self.eps * (jnp.sqrt(self.size) + self.length) * self.matrix.any()
        problem = matrix / scale / scale[:, None], lambda rows: map_rows(times, rows, self.values)
        return exact_step(*problem, slope / scale, radius, noise, self.eps) / scale
