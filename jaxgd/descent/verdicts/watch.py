"""Watches a run that should converge: says when it has stalled, and when to try a certificate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.core.vectors import flatten, norm
from jaxgd.descent.stepping.problem import Problem, Settings
from jaxgd.descent.verdicts.landscape import probe_rate

_PATIENCE = 1000


def radius(w: jax.Array, origin: jax.Array, tol: Any) -> jax.Array:
    """The most that can count as near. For a minimum at zero, the start gives the scale."""
    return tol * jnp.maximum(norm(w), tol * norm(origin))


class Watch(NamedTuple):
    origin: jax.Array  # the start, flattened: of the first run, if this continues one
    excursion: jax.Array  # the furthest that each parameter was seen from there
    began: jax.Array  # the step at which this run began
    w: jax.Array  # the parameters at the last check
    gradient: jax.Array  # and the gradient there
    curvature: jax.Array  # the most that was seen between two checks
    slope: jax.Array  # the size of the gradient, as the constraints leave it
    least_slope: jax.Array
    least_cost: jax.Array
    improved: jax.Array  # the last step that lowered either
    tried: jax.Array  # the step of the last certificate
    retry_below: jax.Array  # the slope at which the next could pass
    distance: jax.Array  # that certificate's estimate, in units of the tolerance

    @classmethod
    def first(
        cls, problem: Problem, params: Any, settings: Settings, step: Any, origin: Any
    ) -> "Watch":
        # A point beside the start gives a curvature, so a start at the minimum is seen at once.
        w = flatten(params)
        beside, inf = w * 1.01, jnp.full((), jnp.inf, w.dtype)
        gradient, zero = problem.gradient(beside, params, settings), jnp.zeros_like(inf)
        so_far = w if origin is None else origin.astype(w.dtype), jnp.zeros_like(w), step
        return cls(*so_far, beside, gradient, zero, inf, inf, inf, step, step, inf, inf)

    def after(
        self, problem: Problem, params: Any, settings: Settings, cost: Any, gradient: Any, step: Any
    ) -> "Watch":
        w, gradient, cost = flatten(params), flatten(gradient), cost.astype(self.slope.dtype)
        secant = norm(gradient - self.gradient) / norm(w - self.w)
        curvature = jnp.maximum(self.curvature, jnp.where(jnp.isfinite(secant), secant, 0))
        slope = norm(problem.pull(w, gradient, params, settings, probe_rate(curvature))[0])
        better = (slope < self.least_slope) | (cost < self.least_cost)
        return self._replace(
            w=w,
            excursion=jnp.maximum(self.excursion, abs(w - self.origin)),
            gradient=gradient,
            curvature=curvature,
            slope=slope,
            least_slope=jnp.minimum(self.least_slope, slope),
            least_cost=jnp.minimum(self.least_cost, cost),
            improved=jnp.where(better, step, self.improved),
        )

    def stalled(self, step: jax.Array) -> jax.Array:
        return step - self.improved >= jnp.maximum(_PATIENCE, (step - self.began) // 2)

    def unstable(self, cost: jax.Array, first: jax.Array) -> jax.Array:
        """The cost and the slope are both growing, or one leap has passed the `first` cost."""
        growing = (cost > self.least_cost) & (self.slope > 2 * self.least_slope)
        return growing | (cost - first > 1e-3 * abs(first))

    def hopeful(self, step: jax.Array, tol: Any) -> jax.Array:
        """No minimum is nearer than slope / curvature, so until that is small none is sought."""
        possible = self.slope <= self.curvature * radius(self.w, self.origin, tol)
        overdue = step - self.began >= 2 * (self.tried - self.began)
        return possible & ((self.slope < self.retry_below) | overdue)

    def refused(self, step: jax.Array, distance: jax.Array) -> "Watch":
        """The distance falls with the slope, which says when to try again."""
        fall = jnp.where(distance > 1, jnp.clip(1.2 / distance, 0.01, 1), 0.5)
        # The rounding error of one large parameter can hide the progress of the others.
        nearer = (distance < 0.9 * self.distance) & (self.distance < jnp.inf) & (distance > 1)
        return self._replace(
            tried=step,
            retry_below=self.slope * fall,
            distance=distance,
            improved=jnp.where(nearer, step, self.improved),
        )
