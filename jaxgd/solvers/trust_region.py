"""One trust-region step, for Newton's method and for Gauss-Newton, dense or matrix-free."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.analytic.squares import Squares, squares
from jaxgd.core.backend import Array, Operator, across_slots, select
from jaxgd.core.precision import lenient
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.vectors import coarsest_eps, flatten, map_rows, norm, ratio, unflatten
from jaxgd.linalg.operators.hessians import hessian_operator
from jaxgd.linalg.operators.iterative import equilibrate
from jaxgd.problem.objective import BoundCost, Settings
from jaxgd.solvers.base import Progress, Solver, Update
from jaxgd.solvers.quadratic_model import QuadraticModel

_MEMORY = 0.8  # the share of a parameter's scale that outlasts a Newton step
_SLIGHT = 1e-3  # a fall in cost, as a share of it


class Region(NamedTuple):
    """The solver's state. Checkpoints store it under these names."""

    radius: Array  # of the scaled step; zero before the first
    scale: Array  # the square root of each parameter's curvature, or of an earlier, larger one
    largest: Array  # each parameter's size so far
    predicted: Array  # the last step's fall in cost, by its model
    settled: Array  # whether that step was too short to matter
    slow: Array  # whether steps gain little, and no longer shrink quickly


@pytree
class TrustRegion(Solver):
    tol: Any
    like: Any = static()  # the shape and the dtype of the flattened parameters
    is_gauss_newton: bool = static()
    is_dense: bool = static()
    is_exact: bool = static()  # the cost is its own model, so the first step may be of any length
    work: int = static()

    is_second_order = property(lambda self: True)
    operations = property(lambda self: self.work)
    matrix_size = property(lambda self: self.like.size * self.is_dense)

    @property
    def state_shapes(self) -> Region:
        number, flag = (jax.ShapeDtypeStruct((), dtype) for dtype in (self.like.dtype, bool))
        return Region(number, self.like, self.like, number, flag, flag)

    def init(self, params: Any, settings: Settings) -> Region:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self.state_shapes)

    def progress(self, state: Region) -> Progress:
        return Progress(state.settled, state.scale.max(-1) ** 2)

    @lenient()
    def step(self, cost: BoundCost, params: Any, state: Region) -> Update:
        value, gradient, _ = cost.evaluate(params)
        model, scale = self._model(cost, params, value, flatten(gradient), state)
        radius = jnp.where(state.radius > 0, state.radius, self._first_radius(model))
        trial = unflatten(model.minimum(cost, params, radius), params)
        step = flatten(trial) - model.w
        predicted = model.fall(step) - cost.penalty_change(model.w, flatten(trial), params)

        # Where rounding hides the fall in cost, the model is believed: the slope still leads on.
        margin = model.rounding(coarsest_eps((params, value)))
        actual = (value - (reached := cost.value(trial))).astype(step.dtype)
        gain = jnp.where(predicted < -margin, 0, ratio(actual + margin, abs(predicted) + margin))
        # The model overflows before a cost does that falls without bound.
        gain = jnp.where((actual > 0) & (reached < -(jnp.finfo(step.dtype).max ** 0.5)), 1, gain)
        length = jnp.fmin(norm(model.scale * step), radius)
        # Residuals can look linear over a step that is about to leave the valley.
        growth = jnp.where(abs(gain - 1) < 0.05, 2 if self.is_gauss_newton else 8, 2)
        grown = jnp.maximum(radius, (gain > 0.75) * growth * length)

        # If each step is ρ times the last, those still to come add up to ρ / (1 - ρ) of this one.
        rho = jnp.sqrt(abs(predicted / state.predicted))
        left = abs(step) * jnp.where(rho < 1, jnp.maximum(rho / (1 - rho), 0.1), 100)
        largest = jnp.maximum(state.largest, abs(model.w))
        near = (left <= self.tol / 10 * jnp.maximum(abs(model.w), self.tol * largest)).all()
        settled = near | ((abs(predicted) <= margin) & ~(rho < 0.9))
        slight = abs(predicted) <= margin + (length < 0.9 * radius) * _SLIGHT * model.size
        slow = slight & (state.slow | (rho > 0.25)) & (state.radius > 0)

        radius = jnp.where(gain >= 0.25, grown, length / 4)
        state = Region(radius, scale, largest, predicted, settled, slow)
        return Update(None, state, value, None, select(gain > 1e-4, trial, params))

    def _first_radius(self, model: QuadraticModel) -> Array:
        length, slope = norm(model.scale * model.w), norm(model.gradient / model.scale)
        radius = jnp.where(length > 0, length, jnp.where(slope > 0, slope, 1))
        return (radius + slope) / model.eps if self.is_exact else radius

    def _model(
        self, cost: BoundCost, params: Any, value: Array, gradient: Array, state: Region
    ) -> tuple[QuadraticModel, Array]:
        """With the scales to keep, which are zero for a parameter that has shown no curvature."""
        w, values, matrix = flatten(params), effort(cost.function.program).values, None
        if self.is_gauss_newton:
            hessian = _hybrid(squares(cost.function, params, *cost.arguments), w, state.slow)
        else:
            hessian = hessian_operator(lambda w: cost.gradient(w, params), w)
        if self.is_dense:
            identity = jnp.eye(w.size, dtype=w.dtype)
            matrix = map_rows(hessian, identity, values)
            own = jnp.sqrt(abs(matrix * identity).sum(1))
        else:
            rounds, known = jnp.where(state.radius > 0, 1, 6), state.scale + (state.scale == 0)
            own, empty = equilibrate(hessian, w, rounds, known)
            own = jnp.where(empty, 0, own)
        # A parameter whose effect fades would otherwise run out onto its plateau.
        kept = jnp.fmax(own, (1 if self.is_gauss_newton else _MEMORY) * state.scale)
        sizes = abs(value).astype(w.dtype), norm(own * w), kept + (kept == 0)
        return QuadraticModel(w, gradient, hessian, matrix, *sizes, cost.eps(params), values), kept


def _hybrid(cost: Squares, w: Array, slow: Array) -> Operator:
    """Gauss-Newton's matrix, or the whole Hessian once large residuals have made that `slow`."""
    gauss_newton = cost.gauss_newton(w)

    def rest(v: Array) -> Array:
        return jnp.where(slow, cost.residual_curvature(w, v), 0)

    return lambda v: gauss_newton(v) + lax.cond(across_slots(slow), rest, jnp.zeros_like, v)
