"""Decides whether a point is a local minimum. A small step or gradient alone never does."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.core.vectors import flatten, norm, rounding_units
from jaxgd.descent.status import Status
from jaxgd.descent.stepping.lanes import Lane
from jaxgd.descent.stepping.problem import Problem
from jaxgd.descent.verdicts import newton, plateaus
from jaxgd.descent.verdicts.landscape import Landscape, probe_rate
from jaxgd.descent.verdicts.watch import radius

_EACH = 10  # one parameter's own tolerance, in units of `tol`


class _Tolerance(NamedTuple):
    """How far from a minimum the point may be. Vectors are in units of the curvature."""

    w: jax.Array
    origin: jax.Array
    excursion: jax.Array
    rounding: jax.Array  # of each parameter
    cost: jax.Array
    tol: Any

    @property
    def travel(self) -> jax.Array:
        return abs(self.w - self.origin)

    def matters(self, step: jax.Array) -> jax.Array:
        """The step, without the parts that a parameter is too coarse to take."""
        return jnp.where(abs(step) <= self.rounding, 0, step)

    def each(self, step: jax.Array, decrement: jax.Array, lowest: jax.Array) -> jax.Array:
        """Each parameter's error over what it is allowed, whatever its origin and its units.

        `decrement` is the length of the step in the Hessian's norm, and `lowest` the cost after
        it. The error must be small beside both the parameter's travel and the cost, because a far
        start inflates the one, and an added constant the other.
        """
        tol, error = self.tol, abs(step)
        # A parameter can end where it began.
        travel = jnp.maximum(self.travel, jnp.minimum(self.excursion, abs(self.w)) / _EACH)
        by_travel = _ratio(error, travel)
        by_cost = _ratio(decrement, jnp.sqrt(2 * abs(self.cost)))
        # At a minimum of zero, the step removes the whole cost however short it is.
        vanishes = abs(lowest) <= tol * abs(self.cost) + norm(self.rounding) ** 2
        instead = by_travel * _EACH / jnp.where(vanishes, 1, tol**0.5)
        excess = jnp.maximum(by_travel, jnp.minimum(by_cost, instead))
        # A run that has not left its start has no travel, and is held to a finer share of the cost.
        unmoved = jnp.maximum(_ratio(error, abs(self.w)), 100 * by_cost)
        excess = jnp.where(self.excursion.any(), excess, unmoved) / (_EACH * tol)
        return jnp.minimum(excess, _ratio(error, tol**2 * self.excursion))  # for zero, from zero


class Finding(NamedTuple):
    minimum: jax.Array
    distance: jax.Array  # to one, estimated, in units of `tol`
    undecided: jax.Array  # it has flat directions, which were not probed


def certify(problem: Problem, lane: Lane, tol: Any, probes: bool = True) -> Finding:
    """Most minima need no `probes`, and the rest compiles sooner without them."""
    params, settings, watch = lane.motion.point.params, lane.settings, lane.watch
    assert watch is not None
    stalled = lane.otherwise == Status.STALLED
    w, origin, eps = flatten(params), watch.origin, problem.eps(params)
    cost, gradient = lane.motion.cost.astype(w.dtype), watch.gradient
    land = Landscape(problem, params, settings, probe_rate(watch.curvature))
    land = land.at_short_rate(w, gradient)
    uphill, free = land.pull(w, gradient)
    model = land.curvature(w, free)
    rows = model.rows
    lengths = w, origin, watch.excursion, 2 * rounding_units(params) * abs(w)
    tolerance = _Tolerance._make((*map(rows.scaled, lengths), cost, tol))

    slope, reach = rows.unscaled(uphill), radius(tolerance.w, tolerance.origin, tol)
    noise = 4 * eps * jnp.sqrt(abs(cost) * model.top)
    faint = norm(slope) <= noise + 4 * eps * model.top * norm(tolerance.w)
    finest = jnp.min(tol * tolerance.travel, where=tolerance.travel > 0, initial=reach)
    accuracy = newton.Accuracy(noise, finest, jnp.where(faint, jnp.inf, reach))
    scaled_step, sloped = model.solve(slope, accuracy)
    step = rows.unscaled(scaled_step)

    travel = w - origin
    way = jnp.where(travel.any(), travel, -step)
    share = jnp.minimum(_ratio(radius(w, origin, tol), norm(way)), _EACH * tol)
    beyond = w - step + 4 * jnp.where(travel.any(), share, 2) * way
    whole_decrement = _length(model, scaled_step)
    offset = whole_decrement + norm(tolerance.rounding)
    softest, trial = 0, jnp.zeros_like(w)
    if isinstance(model, newton.Dense):
        softest = jnp.argmin(model.is_flat)
        trial = model.trial(softest, offset, noise)
    points = jnp.stack([w - step, w - step / 16, w - 8 * step, beyond, w, w + trial, origin])
    weights = jnp.array([1, 1, 1, 1, 0.7, 1, 1], w.dtype)
    costs, slopes = lax.map(lambda point: land.look(*point), (points, weights))
    bottom, close, past, ahead, reweighted, aside, _ = slopes

    # Near: the Newton step is short as a whole, and in each parameter.
    error = tolerance.matters(scaled_step)
    error = jnp.where((watch.excursion == 0) & (uphill == 0), 0, error)
    decrement = jnp.minimum(whole_decrement, _length(model, error))
    whole = jnp.maximum(
        _ratio(norm(error), reach), _ratio(norm(rows.unscaled(error)), radius(w, origin, tol))
    )
    excess = tolerance.each(error, decrement, costs[0])
    distance = jnp.maximum(whole, excess.max())

    # Or as near as the dtype can tell: the gradient is faint, and does not follow the Hessian.
    # A smooth cost can miss Newton's prediction over the whole step, but not over a sixteenth.
    wrong = (excess > 1) | ((whole > 1) & (error != 0))
    surprises = jnp.stack([bottom, 16 * (close - uphill) + uphill])
    surprises = jnp.where(faint & (distance > 1), jax.vmap(rows.unscaled)(surprises), 0)
    misses = lax.map(lambda g: norm(jnp.where(wrong, model.solve(g, accuracy)[0], 0)), surprises)
    unexplained = _ratio(misses, norm(jnp.where(wrong, error, 0)))
    # A line search compares costs, so rounding stalls it somewhat sooner.
    rough = (unexplained.min() >= 1 / 2) | (stalled & (unexplained[1] >= 1 / 8))
    rounded = faint & ~sloped & rough

    # A parameter with no curvature may have no slope either, beyond rounding error.
    slides = rows.idle & (abs(uphill) > 30 * abs(uphill - reweighted) * rows.cancelled)
    goes_on = ahead @ way < -noise * norm(rows.scaled(way))
    # So far out that rounding undoes all that the run gained, a point is as good as at infinity.
    blur = norm(rows.scaled(rounding_units(params) * travel)) ** 2
    lost = blur > jnp.maximum(costs[-1] - cost, 0) + eps * abs(cost)
    # The last rounding units are excused only once the run has stopped gaining by them.
    halves = (costs[0] >= 0) & (costs[0] < cost / 2) & ~error.any()
    goes_on |= halves & (watch.improved == lane.motion.step) & watch.excursion.any()
    near = ((distance <= 1) | rounded) & (model.top > 0) & ~(slides.any() | goes_on | lost)

    # Towards an asymptote or an inflection, the slope shrinks but never turns.
    left = bottom / uphill
    receding = (left > 0.2) & (left < 0.5) & (past / uphill >= 0) & (error != 0)
    receding |= (past == 0) & (uphill != 0) & (error != 0)
    pinned = (gradient == 0) & (free(jnp.ones_like(w)) != 1)  # on a bound that does not push back

    def holds() -> tuple[jax.Array, jax.Array]:
        upward, flat = model.curves_up(tol), model.may_be_flat() | (pinned | receding).any()
        if isinstance(model, newton.Dense):
            flat |= model.is_spurious(
                softest, trial, aside - uphill, costs[-2] - cost - tol * abs(cost)
            )
        return upward, upward & flat

    def escapes() -> jax.Array:
        fall = costs[-1] - cost
        point = plateaus.Point(
            w, origin, cost, fall, uphill, whole_decrement, offset, noise, eps, tol
        )
        return plateaus.escapes(land, model, point, rows.empty | pinned, receding)

    no, distance = jnp.bool_(False), jnp.where(slides.any(), jnp.inf, distance)
    passed, flat = lax.cond(near, holds, lambda: (no, no))
    if probes:
        return Finding(passed & ~lax.cond(flat, escapes, lambda: no), distance, no)
    return Finding(passed & ~flat, distance, flat)


def _length(model: newton.Model, v: jax.Array) -> jax.Array:
    """`√(vᵀHv)`, safe where the squares would overflow or underflow."""
    unit = _ratio(v, norm(v))
    return norm(v) * jnp.sqrt(abs(unit @ model.times(unit)))


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return jnp.where(numerator == 0, 0, numerator / denominator)
