"""The cost around one point, on flattened parameters, as the constraints leave it.

This is all of the certificate that depends on the user's function.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.core.backend import Array, Operator, compiled, operator, while_loop
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.vectors import coarsest_eps, flatten, map_rows, norm, random_like, unflatten
from jaxgd.linalg.operators import curvature
from jaxgd.linalg.operators.hessians import hessian_operator
from jaxgd.problem.constraints import lagrangian
from jaxgd.problem.objective import BoundCost

_MOST_HALVINGS = 40


class Landscape(NamedTuple):
    cost: BoundCost
    params: Any
    gradient: Array  # of the smooth part, there
    rate: Array  # of the proximal step that shows which constraints are active
    stiffness: Array  # the curvature to give each parameter, if a constraint holds it in place

    @compiled
    def value(self, v: Array) -> Array:
        return self.cost.value(unflatten(self._feasible(v), self.params)).astype(v.dtype)

    @compiled
    def evaluate(self, v: Array, weight: Array) -> tuple[Array, Array]:
        """The cost and the projected gradient at the nearest feasible point.

        `weight` changes nothing but the gradient's rounding errors.
        """
        v = self._feasible(v)
        smooth, pull_back = jax.vjp(lambda v: self.cost.smooth(unflatten(v, self.params))[0], v)
        value = smooth + self.cost.penalty(unflatten(v, self.params))
        weight = weight.astype(smooth.dtype)
        gradient = pull_back(weight)[0] / weight.astype(v.dtype)
        return value.astype(v.dtype), self.cost.projected(v, gradient, self.params, self.rate)[0]

    @compiled
    def evaluate_each(self, points: Array, weights: Array) -> tuple[Array, Array]:
        return lax.map(lambda pair: self.evaluate(*pair), (points, weights))

    @compiled
    def row_gradients(self, v: Array) -> Array:
        """Random sums of the rows' gradients, a few more than there are parameters."""
        weighted: Any = self.cost.weighted(self.params)
        (cost, like), v = weighted, self._feasible(v)

        def gradient(weights: Array) -> Array:
            return jax.grad(lambda v: cost(weights, unflatten(v, self.params)))(v)

        def combine(i: Array) -> Array:
            signs = (
                random_like(jnp.zeros(like.size, v.dtype), i).reshape(like.shape).astype(like.dtype)
            )
            # Weights of one could leave a function of the sum at its own minimum, with no slope.
            return jax.jvp(gradient, (1 + signs / 4,), (signs,))[1]

        return lax.map(combine, jnp.arange(v.size + 8))

    def projected_gradient(self) -> Array:
        return _projected_gradient(self) if self.cost.constrained else self.gradient

    def free(self) -> Operator:
        """Keeps the directions in which the point is free to move."""
        return operator(_free, self) if self.cost.constrained else lambda v: v

    def at_short_rate(self, w: Array) -> "Landscape":
        """With a rate whose step is short beside the radius of any curved constraint."""
        if not self.cost.project or self.cost.is_separable(self.params):
            return self

        def free(rate: Array) -> Array:
            return self._replace(rate=rate).free()(random_like(w, 0))

        def too_long(state: Any) -> Array:
            count, _, full, half = state
            return (count < _MOST_HALVINGS) & ~(norm(full - half) <= 0.02 * norm(half))

        def halve(state: Any) -> Any:
            count, rate, _, half = state
            return count + 1, rate / 2, half, free(rate / 4)

        first = 0, self.rate, free(self.rate), free(self.rate / 2)
        return self._replace(rate=while_loop(too_long, halve, first)[1])

    def curvature(self, w: Array) -> curvature.Model:
        coarsest = coarsest_eps((self.params, self.cost.function.result[0]))
        return curvature.model(operator(_hessian, self), w, self.cost.eps(self.params), coarsest)

    def _feasible(self, v: Array) -> Array:
        """The nearest point that the constraints and the parameters' dtypes allow."""
        return self.cost.flat_prox(self.params, 0.0, v)

    def projected(self) -> tuple[Array, Operator]:
        return self.cost.projected(flatten(self.params), self.gradient, self.params, self.rate)


_projected_gradient = compiled(lambda land: land.projected()[0])


def _free(land: Landscape) -> Operator:
    return land.projected()[1]


def _hessian(land: Landscape) -> Operator:
    """The Lagrangian's, in the free directions. The others get a curvature that stands in."""
    cost, rate = land.cost, land.rate
    times = hessian_operator(lambda w: cost.gradient(w, land.params), flatten(land.params))
    if cost.constrained:
        free = _free(land)
        across = jnp.where(free(random_like(land.gradient, 0)) == 0, land.stiffness, 1 / rate)
        times = lagrangian(times, free, rate, lambda v: across * v)
    values = effort(cost.function.program).values
    return lambda v: times(v) if v.ndim == 1 else map_rows(times, v, values)
