"""Probes the directions about which the Hessian says nothing, with steps of finite length.

A flat direction is harmless if it is a symmetry, or a parameter that the cost ignores. It is not
if the cost is lower along it, or if the run slid out along it onto a plateau.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.core.inputs import parameter_inputs
from jaxgd.core.jaxprs import is_piecewise
from jaxgd.core.vectors import norm, random_like
from jaxgd.descent.landscape import Landscape
from jaxgd.descent.newton import Dense, Model

_ROUNDINGS = 16  # by which two costs must differ
_BACK = np.r_[2.0 ** -np.arange(10, 3, -2), np.arange(1, 8) / 8, 1 - 2.0 ** -np.arange(4, 11, 2), 1]
_SIZES, _TRIES = 10.0 ** np.arange(-6, 7), 12
_NEARBY = 0.011
_MOST_WALKS, _MOST_STEPS, _MOST_CORRECTIONS = 3, 50, 5  # along a valley


class Point(NamedTuple):
    w: jax.Array
    origin: jax.Array
    cost: jax.Array
    fall: jax.Array  # in cost, since the start
    uphill: jax.Array
    decrement: jax.Array  # the length of the Newton step, in the Hessian's norm
    offset: jax.Array  # that, with the rounding of the parameters
    noise: jax.Array  # of the scaled gradient
    eps: float
    tol: Any
    cancellation: Any = 0.0  # measured: the cost's rounding error, over the squared length

    def margin(self, length: Any = 0) -> jax.Array:
        """A change in cost that proves nothing, at parameters of this scaled `length`."""
        size, unit = abs(self.cost), _ROUNDINGS * self.eps
        cancelled = jnp.minimum(self.cancellation * length**2, 1e-3 * abs(self.fall))
        return unit * (size + jnp.sqrt(size) * length) + cancelled + 4 * self.decrement**2


def escapes(
    land: Landscape, model: Model, point: Point, loose: jax.Array, receding: jax.Array
) -> jax.Array:
    """Whether the point is no minimum after all.

    `loose` masks the parameters with neither slope nor curvature, and `receding` those whose
    minimum moves away as they approach it.
    """
    cost = land.problem.cost
    piecewise = is_piecewise(cost.program, parameter_inputs(cost, land.like))
    rows, travel = model.rows, point.w - point.origin
    point = point._replace(cancellation=_cancellation(land, model, point))
    if isinstance(model, Dense):
        model = model._replace(spurious=_largest_spurious(land, model, point))
    seeds = jnp.stack([rows.scaled(travel), random_like(travel, 0)])
    drift, direction = jax.vmap(rows.unscaled)(lax.map(model.flat_part, seeds))
    # Scaling makes much of a parameter whose effect on the cost has all but vanished.
    faded = (drift != 0) & (rows.scaled(travel) ** 2 < point.margin())
    found = _along_parameters(land, model, point, loose, receding | faded, piecewise)
    drift += jnp.where(rows.empty, travel, 0)
    straight, curved = _along_lines(land, model, point, drift, direction, piecewise)
    if isinstance(model, Dense):
        # A cost that has fallen to nothing can go no lower, and may have a whole surface of minima.
        curved &= ~(found | straight) & (abs(point.cost) > point.tol * point.fall)
        found |= _along_valley(land, model, point, curved, piecewise)
    return found | straight


def _cancellation(land: Landscape, model: Model, point: Point) -> jax.Array:
    """An expanded square has far more rounding error than a sum of squares of the same value."""
    w, unit = point.w, _ROUNDINGS * point.eps
    costs = lax.map(lambda i: land.value(w + unit * w * random_like(w, i)), jnp.arange(16))
    share = 8 * jnp.ptp(costs) / norm(model.rows.scaled(w)) ** 2
    return jnp.where(share < unit, share, unit)


def _largest_spurious(land: Landscape, model: Dense, point: Point) -> jax.Array:
    def size_if_spurious(i: jax.Array) -> jax.Array:
        trial = model.trial(i, point.offset, point.noise)
        v = land.allowed(point.w + trial)
        change = land.pull(v, land.gradient(v))[0] - point.uphill
        return jnp.where(model.is_spurious(i, trial, change), abs(model.values[i]), 0)

    sizes = lax.map(size_if_spurious, jnp.arange(point.w.size))
    return jnp.max(sizes, where=sizes < model.top / 100, initial=0)


def _along_parameters(
    land: Landscape, model: Model, point: Point, loose: Any, receding: Any, piecewise: bool
) -> jax.Array:
    w, origin = point.w, point.origin
    own = jnp.maximum(abs(w), abs(w - origin))
    shares, sizes = jnp.asarray(_BACK, w.dtype), jnp.asarray(np.repeat(_SIZES, _TRIES), w.dtype)

    def change(i: jax.Array) -> jax.Array:
        """First on the way back to the start, and then at random, since units are unknown."""
        share, size = shares.at[i].get(mode="clip"), sizes.at[i - len(shares)].get(mode="clip")
        back = jnp.where(loose | receding, (1 - share) * w + share * origin, w)
        # A dead ReLU unit is at a true minimum, although reviving it may lower the cost.
        reach = own * (jnp.minimum(size, _NEARBY) if piecewise else size)
        nudged = w + jnp.where(loose, jnp.where(w == 0, size, reach) * random_like(w, i), 0)
        return land.value(jnp.where(i < len(shares), back, nudged)) - point.cost

    def note(i: jax.Array, changes: jax.Array) -> jax.Array:
        return changes.at[i].set(change(i))

    count = jnp.where(loose.any(), len(sizes), 0) + len(shares)
    changes = lax.fori_loop(0, count, note, jnp.zeros(len(shares) + len(sizes), w.dtype))
    # Only a parameter that the cost does follow can stir up the rounding errors of the others.
    lower = changes < -point.margin(receding.any() * norm(model.rows.scaled(w)))
    # The way back rises far more steeply than the curvature here foretells.
    foretold = jnp.sum(abs(model.rows.scaled(jnp.where(receding, w - origin, 0)))) ** 2
    slid = ~(changes[len(shares) - 1] <= point.margin() + 100 * foretold)
    return lower.any() | (slid & (not piecewise))


def _along_lines(
    land: Landscape, model: Model, point: Point, drift: Any, direction: Any, piecewise: bool
) -> tuple[jax.Array, jax.Array]:
    """Whether the point escapes, and whether the floor of the valley bends away from `drift`.

    `drift` is the flat part of the run's travel, and `direction` some flat direction.
    """
    w, scaled = point.w, model.rows.scaled
    sizes = jnp.asarray(np.r_[_SIZES[3:7], -_SIZES[3:7]], w.dtype)
    unit = jnp.maximum(norm(scaled(w - point.origin)), jnp.sqrt(abs(point.cost)))
    unit = jnp.where(direction.any(), unit / norm(scaled(direction)), 0)
    on_drift = jnp.concatenate([jnp.array([1, -1, -0.5], w.dtype), 0 * sizes])
    on_direction = jnp.concatenate([jnp.zeros(3, w.dtype), unit * sizes])

    def change(shares: Any) -> tuple[jax.Array, jax.Array]:
        move = shares[0] * drift + shares[1] * direction
        length = norm(scaled(w)) + norm(scaled(move))
        return land.value(w + move) - point.cost, point.margin(length)

    changes, margins = lax.map(change, (on_drift, on_direction))
    onward, back, halfway = changes[:3]
    rises = ~(back <= margins[1])
    shelf = rises & (onward < back / 1e3)
    if piecewise:  # past a kink, as where a hinge loss reaches zero, the cost can be truly flat
        shelf &= abs(point.cost) > point.tol * back
    # A curvature too slight for the Hessian to show still makes a parabola.
    parabola = (abs(onward - back) < back / 2) & (abs(4 * halfway - back) < back / 4)
    return shelf | (changes < -margins).any(), rises & ~parabola


def _along_valley(
    land: Landscape, model: Dense, point: Point, wanted: jax.Array, piecewise: bool
) -> jax.Array:
    """Follows a curved valley, by predictor and corrector steps, to see if its floor is level.

    That of a symmetry is level everywhere. That of a plateau ends, and an asymptote's slopes. Each
    walk changes one of the parameters that travelled most by twice its travel, back or onward.
    """
    order, travel = jnp.arange(point.w.size), point.w - point.origin
    flat = order < jnp.sum(model.is_flat)
    along_valley = jnp.sum(jnp.where(model.is_flat, model.vectors, 0) ** 2, axis=1)
    moved = jnp.where(along_valley > 1e-3, abs(model.rows.scaled(travel)), 0)
    amounts, leaders = lax.top_k(moved, min(_MOST_WALKS, point.w.size))

    def step(leader: jax.Array, goal: jax.Array, state: Any) -> Any:
        count, v, floor, share, corrections, _, _ = state
        value, gradient = land.value_and_gradient(v := land.allowed(v), jnp.ones_like(share))
        uphill, free = land.pull(v, gradient)
        here: Any = land.curvature(v, free)
        rows, change = here.rows, value - point.cost
        along = jnp.where(flat, 0, rows.unscaled(uphill) @ here.vectors)
        newton = jnp.where(flat, 0, along / here.values)
        margin = point.margin(norm(rows.scaled(v)))
        sound = (change < point.fall) & jnp.all(flat | (here.values > 0))
        arrived = sound & (along @ newton <= margin)
        lost = ~sound | (~arrived & (corrections == _MOST_CORRECTIONS))
        uneven = arrived & ((change < -4 * margin) | ((change > 4 * margin) & (not piecewise)))

        tangent, left = jnp.where(flat, here.vectors[leader], 0), (goal - v[leader]) / travel[leader]
        ahead = tangent / (tangent @ tangent) * jnp.sign(left) * rows.scaled(travel)[leader]
        longer = jnp.where(count > 0, jnp.where(corrections > 2, share, 2 * share), share)
        share = jnp.where(arrived, longer, jnp.where(lost, share / 8, share))
        ahead = jnp.where(arrived, jnp.minimum(share, abs(left)) * ahead, 0)
        floor, move = jnp.where(arrived, v, floor), rows.unscaled(here.vectors @ (ahead - newton))
        v, corrections = jnp.where(lost, floor, v + move), (corrections + 1) * ~(arrived | lost)
        return count + 1, v, floor, share, corrections, uneven, arrived & (abs(left) < 0.1)

    def walk(state: Any) -> Any:
        number, _ = state
        leader, sign = leaders[number // 2], 2 * (number % 2) - 1
        goal = point.w[leader] + 2 * sign * travel[leader]

        def unfinished(state: Any) -> jax.Array:
            count, *_, uneven, done = state
            return (count < _MOST_STEPS) & ~uneven & ~done

        share, no = jnp.asarray(1 / 32, point.w.dtype), jnp.bool_(False)
        first = 0, point.w, point.w, share, 0, no, no
        return number + 1, lax.while_loop(unfinished, lambda s: step(leader, goal, s), first)[5]

    walks = jnp.where(wanted, 2 * jnp.sum(amounts > 0), 0)
    return lax.while_loop(lambda s: (s[0] < walks) & ~s[1], walk, (0, jnp.bool_(False)))[1]
