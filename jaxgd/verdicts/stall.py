"""Follows runs that should converge: says when one has stalled, and when to try a certificate.

Every array may have a leading lane axis.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.core.backend import Array, xp
from jaxgd.core.vectors import norm


def radius(w: Array, origin: Array, tol: Any) -> Array:
    """The most that can count as near. For a minimum at zero, the start gives the scale."""
    return tol * xp.maximum(norm(w), tol * norm(origin))


def probe_rate(curvature: Array) -> Array:
    """A learning rate at which to try the constraints."""
    return 1 / xp.where(curvature > 0, curvature, 1)


class Monitor(NamedTuple):
    origin: Array  # the start, flattened: of the first run, if this continues one
    excursion: Array  # the furthest that each parameter was seen from there
    began: Array  # the step at which this run began
    w: Array  # the parameters at the last check
    gradient: Array  # and the gradient there
    curvature: Array  # the most that was seen between two checks
    slope: Array  # the norm of the projected gradient
    least_slope: Array
    least_cost: Array
    improved: Array  # the last step that lowered either
    tried: Array  # the step of the last certificate
    retry_below: Array  # the slope at which the next could pass
    distance: Array  # that certificate's estimate, in units of the tolerance

    @classmethod
    def first(cls, origin: Array, step: Array, w: Array, gradient: Array) -> "Monitor":
        zero = xp.zeros_like(w[..., 0])
        so_far, inf = (origin.astype(w.dtype), xp.zeros_like(w), step), zero + np.inf
        return cls(*so_far, w, gradient, zero, inf, inf, inf, step, step, inf, inf)

    def curvature_with(self, w: Array, gradient: Array) -> Array:
        secant = norm(gradient - self.gradient) / norm(w - self.w)
        return xp.maximum(self.curvature, xp.where(xp.isfinite(secant), secant, 0))

    def after(self, w: Array, gradient: Array, slope: Array, cost: Array, step: Any) -> "Monitor":
        cost = cost.astype(slope.dtype)
        better = (slope < self.least_slope) | (cost < self.least_cost)
        return self._replace(
            w=w,
            excursion=xp.maximum(self.excursion, abs(w - self.origin)),
            gradient=gradient,
            curvature=self.curvature_with(w, gradient),
            slope=slope,
            least_slope=xp.minimum(self.least_slope, slope),
            least_cost=xp.minimum(self.least_cost, cost),
            improved=xp.where(better, step, self.improved),
        )

    def stalled(self, step: Array, fewest: Any) -> Array:
        return step - self.improved >= xp.maximum(fewest, (step - self.began) // 2)

    def unstable(self, cost: Array, first: Array) -> Array:
        """The cost and the slope are both growing, or one leap has passed the `first` cost."""
        growing = (cost > self.least_cost) & (self.slope > 2 * self.least_slope)
        return growing | (cost - first > 1e-3 * abs(first))

    def may_have_converged(self, tol: Any) -> Array:
        """No minimum is nearer than slope / curvature, so until that is small none is sought."""
        return self.slope <= self.curvature * radius(self.w, self.origin, tol)

    def is_worth_a_certificate(self, step: Array) -> Array:
        overdue = step - self.began >= 2 * (self.tried - self.began)
        return (self.slope < self.retry_below) | overdue

    def after_certificate(self, step: Array, distance: Array) -> "Monitor":
        """The distance falls with the slope, which says when to try again."""
        fall = xp.where(distance > 1, xp.clip(1.2 / distance, 0.01, 1), 0.5)
        # The rounding error of one large parameter can hide the progress of the others.
        nearer = (distance < 0.9 * self.distance) & (self.distance < np.inf) & (distance > 1)
        return self._replace(
            tried=step,
            retry_below=self.slope * fall,
            distance=distance,
            improved=xp.where(nearer, step, self.improved),
        )
