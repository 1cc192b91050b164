"""Decides whether a point is a local minimum. A small step or gradient alone never does."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.core.backend import Array, cond, map_each, xp
from jaxgd.core.vectors import norm, ratio, rounding_units
from jaxgd.linalg.operators.curvature import Accuracy, Dense, Model
from jaxgd.problem.objective import BoundCost
from jaxgd.verdicts.certificate import plateaus
from jaxgd.verdicts.certificate.landscape import Landscape
from jaxgd.verdicts.stall import probe_rate, radius

_EACH = 10  # one parameter's own tolerance, in units of `tol`


class _Tolerance(NamedTuple):
    """How far from a minimum the point may be. Vectors are in units of the curvature."""

    w: Array
    origin: Array
    excursion: Array
    rounding: Array  # of each parameter
    cost: Array
    tol: Any

    @property
    def travel(self) -> Array:
        return abs(self.w - self.origin)

    def matters(self, step: Array) -> Array:
        """The step, without the parts that a parameter is too coarse to take."""
        return xp.where(abs(step) <= self.rounding, 0, step)

    def each(self, step: Array, decrement: Array, lowest: Array) -> Array:
        """Each parameter's error over what it is allowed, whatever its origin and its units.

        `decrement` is the length of the step in the Hessian's norm, and `lowest` the cost after
        it. The error must be small beside both the parameter's travel and the cost, because a far
        start inflates the one, and an added constant the other.
        """
        tol, error = self.tol, abs(step)
        # A parameter can end where it began.
        travel = xp.maximum(self.travel, xp.minimum(self.excursion, abs(self.w)) / _EACH)
        by_travel = ratio(error, travel)
        by_cost = ratio(decrement, xp.sqrt(2 * abs(self.cost)))
        # At a minimum of zero, the step removes the whole cost however short it is.
        vanishes = abs(lowest) <= tol * abs(self.cost) + norm(self.rounding) ** 2
        instead = by_travel * _EACH / xp.where(vanishes, 1, tol**0.5)
        excess = xp.maximum(by_travel, xp.minimum(by_cost, instead))
        # A run that has not left its start has no travel, and is held to a finer share of the cost.
        unmoved = xp.maximum(ratio(error, abs(self.w)), 100 * by_cost)
        excess = xp.where(self.excursion.any(), excess, unmoved) / (_EACH * tol)
        return xp.minimum(excess, ratio(error, tol**2 * self.excursion))  # for zero, from zero


class Finding(NamedTuple):
    minimum: Array
    distance: Array  # to one, estimated, in units of `tol`
    undecided: Array  # it has flat directions, which were not probed


def certify(function: BoundCost, tol: Any, probes: bool, *point: Any) -> Finding:
    """The `point` is a lane's parameters, cost, step and `Monitor`, and whether it has stalled."""
    params, cost, now, monitor, stalled = point
    w, origin, gradient, eps = monitor.w, monitor.origin, monitor.gradient, function.eps(params)
    cost = cost.astype(w.dtype)
    rate, stiffness = probe_rate(monitor.curvature), None
    if function.constrained:  # the largest curvature would let one that is held dwarf the others
        own = abs(cost) / xp.maximum(abs(w), abs(w - origin)) ** 2
        stiffness = xp.where((own > 0) & (own < 1 / rate), own, 1 / rate)
    land = Landscape(function, params, gradient, rate, stiffness).at_short_rate(w)
    projected, model = land.projected_gradient(), land.curvature(w)
    units = model.units
    lengths = w, origin, monitor.excursion, 2 * rounding_units(params) * abs(w)
    tolerance = _Tolerance._make((*map(units.scaled, lengths), cost, tol))

    slope, reach = units.unscaled(projected), radius(tolerance.w, tolerance.origin, tol)
    noise = 4 * eps * xp.sqrt(abs(cost) * model.top)
    in_noise = norm(slope) <= noise + 4 * eps * model.top * norm(tolerance.w)
    finest = xp.min(tol * tolerance.travel, where=tolerance.travel > 0, initial=reach)
    accuracy = Accuracy(noise, finest, xp.where(in_noise, np.inf, reach))
    scaled_step, sloped = model.solve(slope, accuracy)
    step = units.unscaled(scaled_step)

    travel = w - origin
    ray = xp.where(travel.any(), travel, -step)
    share = xp.minimum(ratio(radius(w, origin, tol), norm(ray)), _EACH * tol)
    beyond = w - step + 4 * xp.where(travel.any(), share, 2) * ray
    whole_decrement = _length(model, scaled_step)
    offset = whole_decrement + norm(tolerance.rounding)
    softest, trial = 0, xp.zeros_like(w)
    if isinstance(model, Dense):
        softest = xp.argmin(model.is_flat)
        trial = model.trial(softest, offset, noise)
    points = xp.stack([w - step, w - step / 16, w - 8 * step, beyond, w, w + trial, origin])
    weights = xp.array([1, 1, 1, 1, 0.7, 1, 1], w.dtype)
    costs, slopes = land.evaluate_each(points, weights)
    bottom, close, past, ahead, reweighted, aside, _ = slopes

    # Near: the Newton step is short as a whole, and in each parameter.
    error = tolerance.matters(scaled_step)
    error = xp.where((monitor.excursion == 0) & (projected == 0), 0, error)
    decrement = xp.minimum(whole_decrement, _length(model, error))
    whole = xp.maximum(
        ratio(norm(error), reach), ratio(norm(units.unscaled(error)), radius(w, origin, tol))
    )
    excess = tolerance.each(error, decrement, costs[0])
    distance = xp.maximum(whole, excess.max())

    # Or as near as the dtype can tell: the gradient is noise, and does not follow the Hessian.
    # A smooth cost can miss Newton's prediction over the whole step, but not over a sixteenth.
    wrong = (excess > 1) | ((whole > 1) & (error != 0))
    deviations = xp.stack([bottom, 16 * (close - projected) + projected])
    deviations = xp.where(in_noise & (distance > 1), units.unscaled(deviations), 0)
    errors = map_each(lambda g: norm(xp.where(wrong, model.solve(g, accuracy)[0], 0)), deviations)
    unexplained = ratio(errors, norm(xp.where(wrong, error, 0)))
    # A line search compares costs, so rounding stalls it somewhat sooner.
    erratic = (unexplained.min() >= 1 / 2) | (stalled & (unexplained[1] >= 1 / 8))
    rounded = in_noise & ~sloped & erratic

    # A parameter with no curvature may have no slope either, beyond rounding error.
    slides = units.idle & (abs(projected) > 30 * abs(projected - reweighted) * units.cancelled)
    descends = ahead @ ray < -noise * norm(units.scaled(ray))
    # So far out that rounding undoes all that the run gained, a point is as good as at infinity.
    loss = norm(units.scaled(rounding_units(params) * travel)) ** 2
    at_infinity = loss > xp.maximum(costs[-1] - cost, 0) + eps * abs(cost)
    # The last rounding units are excused only once the run has stopped gaining by them.
    halves = (costs[0] >= 0) & (costs[0] < cost / 2) & ~error.any()
    descends |= halves & (monitor.improved == now) & monitor.excursion.any()
    near = ((distance <= 1) | rounded) & (model.top > 0) & ~(slides.any() | descends | at_infinity)

    # Towards an asymptote or an inflection, the slope shrinks but never turns.
    left = bottom / projected
    receding = (left > 0.2) & (left < 0.5) & (past / projected >= 0) & (error != 0)
    receding |= (past == 0) & (projected != 0) & (error != 0)
    # On a bound, with no force.
    pinned = (gradient == 0) & (abs(land.free()(xp.ones_like(w)) - 1) > 0.25)

    def holds() -> tuple[Array, Array]:
        upward, flat = model.curves_up(tol), model.may_be_flat() | (pinned | receding).any()
        if isinstance(model, Dense):
            flat |= model.is_spurious(
                softest, trial, aside - projected, costs[-2] - cost - tol * abs(cost)
            )
        return upward, upward & flat

    def escapes() -> Array:
        fall = costs[-1] - cost
        point = plateaus.Stationary(
            w, origin, cost, fall, projected, whole_decrement, offset, noise, eps, tol
        )
        return plateaus.escapes(land, model, point, units.empty | pinned, receding)

    no, distance = np.False_, xp.where(slides.any(), np.inf, distance)
    passed, flat = cond(near, holds, lambda: (no, no))
    if probes:
        return Finding(passed & ~cond(flat, escapes, lambda: no), distance, no)
    return Finding(passed & ~flat, distance, flat)


def _length(model: Model, v: Array) -> Array:
    """`√(vᵀHv)`, safe where the squares would overflow or underflow."""
    unit = ratio(v, norm(v))
    return norm(v) * xp.sqrt(abs(unit @ model.times(unit)))
