"""The cost around one point, on flattened parameters, as the constraints leave it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.analytic.curvature import Operator, hessian_operator
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.vectors import coarsest_eps, flatten, norm, random_like, unflatten
from jaxgd.descent.stepping.problem import Problem, Settings
from jaxgd.descent.verdicts import newton

_MOST_HALVINGS = 40


def probe_rate(curvature: jax.Array) -> jax.Array:
    """A learning rate at which to try the constraints."""
    return 1 / jnp.where(curvature > 0, curvature, 1)


class Landscape(NamedTuple):
    problem: Problem
    like: Any  # the parameters, for their shapes
    settings: Settings
    rate: jax.Array  # of the proximal step that shows which constraints hold

    def allowed(self, v: jax.Array) -> jax.Array:
        """The nearest point that the constraints and the parameters' dtypes allow."""
        return flatten(self.problem.prox(unflatten(v, self.like), self.settings, 0.0))

    def value(self, v: jax.Array) -> jax.Array:
        params = unflatten(self.allowed(v), self.like)
        return self.problem.value(params, self.settings).astype(v.dtype)

    def gradient(self, v: jax.Array) -> jax.Array:
        return self.problem.gradient(v, self.like, self.settings)

    def value_and_gradient(self, v: jax.Array, weight: Any) -> tuple[jax.Array, jax.Array]:
        """The gradient is the smooth part's. `weight` changes nothing but its rounding errors."""
        smooth, pull_back = jax.vjp(
            lambda v: self.problem.smooth(unflatten(v, self.like), self.settings)[0], v
        )
        value = smooth + self.problem.penalty(unflatten(v, self.like), self.settings)
        weight = weight.astype(smooth.dtype)
        return value.astype(v.dtype), pull_back(weight)[0] / weight.astype(v.dtype)

    def look(self, v: jax.Array, weight: Any) -> tuple[jax.Array, jax.Array]:
        """The cost at the nearest allowed point, and the gradient as the constraints leave it."""
        v = self.allowed(v)
        value, gradient = self.value_and_gradient(v, weight)
        return value, self.pull(v, gradient)[0]

    def pull(self, v: jax.Array, gradient: jax.Array) -> tuple[jax.Array, Operator]:
        return self.problem.pull(v, gradient, self.like, self.settings, self.rate)

    def at_short_rate(self, w: jax.Array, gradient: jax.Array) -> "Landscape":
        """With a rate whose step is short beside the radius of any curved constraint."""
        if self.problem.project is None:
            return self

        def free(rate: jax.Array) -> jax.Array:
            return self._replace(rate=rate).pull(w, gradient)[1](random_like(w, 0))

        def too_long(state: Any) -> jax.Array:
            count, _, full, half = state
            return (count < _MOST_HALVINGS) & ~(norm(full - half) <= 0.02 * norm(half))

        def halve(state: Any) -> Any:
            count, rate, _, half = state
            return count + 1, rate / 2, half, free(rate / 4)

        first = 0, self.rate, free(self.rate), free(self.rate / 2)
        return self._replace(rate=lax.while_loop(too_long, halve, first)[1])

    def curvature(self, w: jax.Array, free: Operator) -> newton.Model:
        cost, eps = self.problem.cost, self.problem.eps(self.like)
        coarsest, values = coarsest_eps((self.like, cost.result[0])), effort(cost.program).values
        return newton.model(self._hessian(w, free), w, eps, coarsest, values)

    def _hessian(self, w: jax.Array, free: Operator) -> Operator:
        """The Lagrangian's, in the free directions. The others get the curvature `1 / rate`.

        `free` is the Jacobian P of the proximal step. Along a constraint of curvature S it is
        `(1 + rate S)⁻¹`, so `P (1 - P) / rate` is `P S P`. Across the constraint it is zero.
        """
        hessian = hessian_operator(self.gradient, w)
        if not self.problem.constrained:
            return hessian

        def constrained(v: jax.Array) -> jax.Array:
            held = v - free(v)
            across = lax.fori_loop(0, 3, lambda _, u: u - free(u), held)
            return free(hessian(v - held) + held / self.rate) + across / self.rate

        return constrained
