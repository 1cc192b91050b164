"""Probes the directions about which the Hessian says nothing, with steps of finite length.

A flat direction is harmless if it is a symmetry, or a parameter that the cost ignores. It is not
if the cost is lower along it, or if the run slid out along it onto a plateau.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.core.backend import Array, cond, fori_loop, map_each, namespace, or_zero, xp
from jaxgd.core.checks.inputs import parameter_inputs
from jaxgd.core.tracing.jaxprs import is_piecewise
from jaxgd.core.vectors import norm, random_like
from jaxgd.linalg.operators.curvature import Dense, Model
from jaxgd.verdicts.certificate.landscape import Landscape

_ROUNDINGS = 16  # by which two costs must differ
_BACK = np.r_[2.0 ** -np.arange(10, 3, -2), np.arange(1, 8) / 8, 1 - 2.0 ** -np.arange(4, 11, 2), 1]
_SIZES, _TRIES = 10.0 ** np.arange(-6, 7), 12
_NEARBY = 0.011
_ON_THE_WAY = np.array([-8, -2, -0.5, 0, 1e-3, 0.05, 0.5])  # shares of the travel


class Stationary(NamedTuple):
    """A point that has passed the tests of its gradient and its Hessian."""

    w: Array
    origin: Array
    cost: Array
    fall: Array  # in cost, since the start
    gradient: Array
    decrement: Array  # the length of the Newton step, in the Hessian's norm
    offset: Array  # that, with the rounding of the parameters
    noise: Array  # of the scaled gradient
    eps: float
    tol: Any
    cancellation: Any = 0.0  # measured: the cost's rounding error, over the squared length

    def margin(self, length: Any = 0) -> Array:
        """A change in cost that proves nothing, at parameters of this scaled `length`."""
        size, unit = abs(self.cost), _ROUNDINGS * self.eps
        cancelled = xp.minimum(self.cancellation * length**2, 1e-3 * abs(self.fall))
        return unit * (size + xp.sqrt(size) * length) + cancelled + 4 * self.decrement**2


def escapes(
    land: Landscape, model: Model, point: Stationary, loose: Array, receding: Array
) -> Array:
    """Whether the point is no minimum after all.

    `loose` masks the parameters with neither slope nor curvature, and `receding` those whose
    minimum moves away as they approach it.
    """
    cost = land.cost.function
    piecewise = is_piecewise(cost.program, parameter_inputs(cost, land.params))
    units, travel = model.units, point.w - point.origin
    point = point._replace(cancellation=_cancellation(land, model, point))
    if isinstance(model, Dense):
        model = model._replace(spurious=_largest_spurious(land, model, point))
    seeds = xp.stack([units.scaled(travel), random_like(travel, 0)])
    drift, direction = units.unscaled(map_each(model.flat_part, seeds))
    # Scaling makes much of a parameter whose effect on the cost has all but vanished.
    faded = ((drift != 0) & (units.scaled(travel) ** 2 < point.margin())) | units.cancelled
    direction = _at_scale(model, point, direction)
    found = _along_parameters(land, model, point, direction, loose, receding | faded, piecewise)
    drift += xp.where(units.empty, travel, 0)
    straight, level = _along_lines(land, model, point, drift, direction, piecewise)
    if isinstance(model, Dense) and not piecewise:
        # A cost that has fallen to nothing can go no lower, and may have a whole surface of minima.
        left = xp.minimum(4 * point.decrement**2, point.tol * point.fall)
        exact = abs(point.cost) <= left + _ROUNDINGS * point.eps * point.fall
        settled = found | straight | level | exact
        found |= cond(settled, lambda: np.False_, lambda: _has_lost_rank(land, model, point))
    return found | straight


def _cancellation(land: Landscape, model: Model, point: Stationary) -> Array:
    """An expanded square has far more rounding error than a sum of squares of the same value."""
    w, unit = point.w, _ROUNDINGS * point.eps
    costs = map_each(
        lambda i: land.value(w + unit * w * random_like(w, i)), namespace(w).arange(16)
    )
    share = 8 * xp.ptp(costs) / norm(model.units.scaled(w)) ** 2
    return xp.where(share < unit, share, unit)


def _largest_spurious(land: Landscape, model: Dense, point: Stationary) -> Array:
    def size_if_spurious(i: Array) -> Array:
        trial = model.trial(i, point.offset, point.noise)
        value, gradient = land.evaluate(point.w + trial, np.ones((), trial.dtype))
        change = gradient - point.gradient
        rise = value - point.cost - point.tol * abs(point.cost)
        return xp.where(model.is_spurious(i, trial, change, rise), abs(model.values[i]), 0)

    sizes = map_each(size_if_spurious, namespace(point.w).arange(point.w.size))
    return xp.max(sizes, where=sizes < model.top / 100, initial=0)


def _at_scale(model: Model, point: Stationary, direction: Array) -> Array:
    """As long as the run's travel, or as a step that could remove the whole cost."""
    scaled = model.units.scaled
    length = xp.maximum(norm(scaled(point.w - point.origin)), xp.sqrt(abs(point.cost)))
    return xp.where(direction.any(), length / norm(scaled(direction)), 0) * direction


def _along_parameters(
    land: Landscape,
    model: Model,
    point: Stationary,
    direction: Array,
    loose: Any,
    receding: Any,
    piecewise: bool,
) -> Array:
    w, origin, scaled = point.w, point.origin, model.units.scaled
    own = xp.maximum(abs(w), abs(w - origin))
    back_steps = len(_BACK)

    def aside(i: Array) -> Array:
        if not isinstance(model, Dense):  # another would take another solve
            return direction * (1 - i % 4 // 2 * 2).astype(w.dtype)
        return _at_scale(
            model, point, model.units.unscaled(model.flat_part(random_like(w, 1000 + i)))
        )

    def change(i: Array) -> tuple[Array, Array]:
        """First on the way back to the start, and then at random, since units are unknown."""
        share = xp.take(_BACK.astype(w.dtype), i, mode="clip")
        size = xp.take(_SIZES.astype(w.dtype), (i - back_steps) // _TRIES, mode="clip")
        back = xp.where(loose | receding, (1 - share) * w + share * origin, w)
        # A dead ReLU unit is at a true minimum, although reviving it may lower the cost.
        reach = xp.minimum(size, _NEARBY) if piecewise else size
        nudged = w + xp.where(loose, xp.where(w == 0, size, own * reach) * random_like(w, i), 0)
        # A product of several parameters falls only if all of them move.
        move = xp.where((i >= back_steps) & (i % 2 == 1), xp.minimum(reach, 1) * aside(i), 0)
        # Only a parameter that the cost does follow can stir up the rounding errors of the others.
        length = (receding.any() | move.any()) * norm(scaled(w)) + norm(scaled(move))
        value = land.value(xp.where(i < back_steps, back, nudged + move))
        return value - point.cost, point.margin(length)

    def probe(i: Array, found: Array) -> Array:
        rise, margin = change(i)
        # The way back rises far more steeply than the curvature here predicts.
        slid = (i == back_steps - 1) & ~(rise <= margin + 100 * predicted) & (not piecewise)
        return found | (rise < -margin) | slid

    predicted = abs(scaled(xp.where(receding, w - origin, 0))).sum() ** 2
    count = xp.where(loose.any() | direction.any(), len(_SIZES) * _TRIES, 0) + back_steps
    return fori_loop(count, probe, np.False_)


def _along_lines(
    land: Landscape, model: Model, point: Stationary, drift: Any, direction: Any, piecewise: bool
) -> tuple[Array, Array]:
    """Whether the point escapes, and whether the cost is level along both lines.

    `drift` is the flat part of the run's travel, and `direction` some flat direction.
    """
    w, scaled = point.w, model.units.scaled
    sizes, array = np.r_[_SIZES[3:7], -_SIZES[3:7]], namespace(w).asarray
    on_drift, on_direction = np.r_[1, -1, -0.5, 0 * sizes], np.r_[0, 0, 0, sizes]

    def change(shares: Any) -> tuple[Array, Array]:
        move = shares[0] * drift + shares[1] * direction
        length = norm(scaled(w)) + norm(scaled(move))
        return land.value(w + move) - point.cost, point.margin(length)

    changes, margins = map_each(change, array(np.c_[on_drift, on_direction], w.dtype))
    onward, back = changes[:2]
    rises = ~(back <= margins[1])
    shelf = rises & (onward < back / 1e3)
    if piecewise:  # past a kink, as where a hinge loss reaches zero, the cost can be truly flat
        shelf &= abs(point.cost) > point.tol * back
    resolved = margins[1] <= 1e-3 * xp.minimum(abs(point.cost), point.fall)
    level = resolved & (abs(changes) <= margins).all()
    return shelf | (changes < -margins).any(), level


def _has_lost_rank(land: Landscape, model: Dense, point: Stationary) -> Array:
    """Whether the rows determine fewer combinations of the parameters here than elsewhere.

    A symmetry leaves as many undetermined everywhere. A plateau or an asymptote leaves more.
    """
    w, units, linalg = point.w, model.units, namespace(point.w).linalg
    if land.cost.weighted(land.params) is None:
        return np.False_
    shares = _ON_THE_WAY.astype(w.dtype)[:, None] * abs(random_like(w, 0))[None]
    on_the_way = point.origin[None] + shares * (w - point.origin)[None]
    # The start may be on the plateau too, so some parameters are also made larger.
    enlarged = xp.where(np.arange(w.size)[None] % 4 == np.arange(4)[:, None], 3 * w[None], w[None])
    places = xp.concatenate([on_the_way, enlarged, w[None]])
    *before, here = xp.where(units.idle, 0, map_each(land.row_gradients, places))

    before = xp.stack(before)
    before = xp.nan_to_num(before / norm(before.swapaxes(1, 2))[:, None], posinf=0, neginf=0)
    values = linalg.svd(before, compute_uv=False)
    rank = xp.sum(values**2 > 100 * point.eps * values[:, :1] ** 2, axis=1).max()

    # Some symmetries, as a rotation under a trace, move the rows and leave their sum.
    along = units.unscaled(here) @ xp.where(model.is_flat, model.vectors, 0)
    flat_limit = xp.maximum(model.spurious, _ROUNDINGS * point.eps * model.top)
    noise = 4 * (xp.sqrt(flat_limit * abs(point.cost)) + point.offset) * len(here) ** 0.5
    moving = xp.sum(linalg.svd(or_zero(along), compute_uv=False) > noise)
    return xp.sum(~model.is_flat) + moving < rank
