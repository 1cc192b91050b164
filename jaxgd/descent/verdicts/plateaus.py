"""Probes the directions about which the Hessian says nothing, with steps of finite length.

A flat direction is harmless if it is a symmetry, or a parameter that the cost ignores. It is not
if the cost is lower along it, or if the run slid out along it onto a plateau.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.core.checks.inputs import parameter_inputs
from jaxgd.core.tracing import terms
from jaxgd.core.tracing.jaxprs import is_piecewise
from jaxgd.core.vectors import norm, random_like, unflatten
from jaxgd.descent.verdicts.landscape import Landscape
from jaxgd.descent.verdicts.newton import Dense, Model

_ROUNDINGS = 16  # by which two costs must differ
_BACK = np.r_[2.0 ** -np.arange(10, 3, -2), np.arange(1, 8) / 8, 1 - 2.0 ** -np.arange(4, 11, 2), 1]
_SIZES, _TRIES = 10.0 ** np.arange(-6, 7), 12
_NEARBY = 0.011
_ON_THE_WAY = np.array([-8, -2, -0.5, 0, 1e-3, 0.05, 0.5])  # shares of the travel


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
    faded = ((drift != 0) & (rows.scaled(travel) ** 2 < point.margin())) | rows.cancelled
    direction = _at_scale(model, point, direction)
    found = _along_parameters(land, model, point, direction, loose, receding | faded, piecewise)
    drift += jnp.where(rows.empty, travel, 0)
    straight, level = _along_lines(land, model, point, drift, direction, piecewise)
    if isinstance(model, Dense) and not piecewise:
        # A cost that has fallen to nothing can go no lower, and may have a whole surface of minima.
        left = jnp.minimum(4 * point.decrement**2, point.tol * point.fall)
        exact = abs(point.cost) <= left + _ROUNDINGS * point.eps * point.fall
        settled = found | straight | level | exact
        found |= lax.cond(
            settled, lambda: jnp.bool_(False), lambda: _has_lost_rank(land, model, point)
        )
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
        value, uphill = land.look(point.w + trial, jnp.ones(()))
        change = uphill - point.uphill
        rise = value - point.cost - point.tol * abs(point.cost)
        return jnp.where(model.is_spurious(i, trial, change, rise), abs(model.values[i]), 0)

    sizes = lax.map(size_if_spurious, jnp.arange(point.w.size))
    return jnp.max(sizes, where=sizes < model.top / 100, initial=0)


def _at_scale(model: Model, point: Point, direction: jax.Array) -> jax.Array:
    """As long as the run's travel, or as a step that could remove the whole cost."""
    scaled = model.rows.scaled
    length = jnp.maximum(norm(scaled(point.w - point.origin)), jnp.sqrt(abs(point.cost)))
    return jnp.where(direction.any(), length / norm(scaled(direction)), 0) * direction


def _along_parameters(
    land: Landscape,
    model: Model,
    point: Point,
    direction: jax.Array,
    loose: Any,
    receding: Any,
    piecewise: bool,
) -> jax.Array:
    w, origin, scaled = point.w, point.origin, model.rows.scaled
    own = jnp.maximum(abs(w), abs(w - origin))
    shares, sizes = jnp.asarray(_BACK, w.dtype), jnp.asarray(np.repeat(_SIZES, _TRIES), w.dtype)

    def aside(i: jax.Array) -> jax.Array:
        if not isinstance(model, Dense):  # another would take another solve
            return direction * (1 - i % 4 // 2 * 2).astype(w.dtype)
        return _at_scale(
            model, point, model.rows.unscaled(model.flat_part(random_like(w, 1000 + i)))
        )

    def change(i: jax.Array) -> jax.Array:
        """First on the way back to the start, and then at random, since units are unknown."""
        share, size = shares.at[i].get(mode="clip"), sizes.at[i - len(shares)].get(mode="clip")
        back = jnp.where(loose | receding, (1 - share) * w + share * origin, w)
        # A dead ReLU unit is at a true minimum, although reviving it may lower the cost.
        reach = jnp.minimum(size, _NEARBY) if piecewise else size
        nudged = w + jnp.where(loose, jnp.where(w == 0, size, own * reach) * random_like(w, i), 0)
        # A product of several parameters falls only if all of them move.
        move = jnp.where((i >= len(shares)) & (i % 2 == 1), jnp.minimum(reach, 1) * aside(i), 0)
        # Only a parameter that the cost does follow can stir up the rounding errors of the others.
        length = (receding.any() | move.any()) * norm(scaled(w)) + norm(scaled(move))
        value = land.value(jnp.where(i < len(shares), back, nudged + move))
        return jnp.stack([value - point.cost, point.margin(length)])

    def note(i: jax.Array, noted: jax.Array) -> jax.Array:
        return noted.at[i].set(change(i))

    count = jnp.where(loose.any() | direction.any(), len(sizes), 0) + len(shares)
    blank = jnp.zeros((len(shares) + len(sizes), 2), w.dtype)
    changes, margins = lax.fori_loop(0, count, note, blank).T
    lower = changes < -margins
    # The way back rises far more steeply than the curvature here foretells.
    foretold = jnp.sum(abs(scaled(jnp.where(receding, w - origin, 0)))) ** 2
    slid = ~(changes[len(shares) - 1] <= margins[len(shares) - 1] + 100 * foretold)
    return lower.any() | (slid & (not piecewise))


def _along_lines(
    land: Landscape, model: Model, point: Point, drift: Any, direction: Any, piecewise: bool
) -> tuple[jax.Array, jax.Array]:
    """Whether the point escapes, and whether the cost is level along both lines.

    `drift` is the flat part of the run's travel, and `direction` some flat direction.
    """
    w, scaled = point.w, model.rows.scaled
    sizes = jnp.asarray(np.r_[_SIZES[3:7], -_SIZES[3:7]], w.dtype)
    on_drift = jnp.concatenate([jnp.array([1, -1, -0.5], w.dtype), 0 * sizes])
    on_direction = jnp.concatenate([jnp.zeros(3, w.dtype), sizes])

    def change(shares: Any) -> tuple[jax.Array, jax.Array]:
        move = shares[0] * drift + shares[1] * direction
        length = norm(scaled(w)) + norm(scaled(move))
        return land.value(w + move) - point.cost, point.margin(length)

    changes, margins = lax.map(change, (on_drift, on_direction))
    onward, back = changes[:2]
    rises = ~(back <= margins[1])
    shelf = rises & (onward < back / 1e3)
    if piecewise:  # past a kink, as where a hinge loss reaches zero, the cost can be truly flat
        shelf &= abs(point.cost) > point.tol * back
    resolved = margins[1] <= 1e-3 * jnp.minimum(abs(point.cost), point.fall)
    level = resolved & (abs(changes) <= margins).all()
    return shelf | (changes < -margins).any(), level


def _has_lost_rank(land: Landscape, model: Dense, point: Point) -> jax.Array:
    """Whether the rows determine fewer combinations of the parameters here than elsewhere.

    A symmetry leaves as many undetermined everywhere. A plateau or an asymptote leaves more.
    """
    problem, w, rows = land.problem, point.w, model.rows
    found = terms.weighted(problem.cost, parameter_inputs(problem.cost, land.like))
    if found is None:
        return jnp.bool_(False)
    cost, ones = found

    def sketch(v: jax.Array) -> jax.Array:
        """Random sums of the rows' gradients, a few more than there are parameters."""

        def gradient(weights: jax.Array) -> jax.Array:
            others = problem.data, land.settings, jnp.int32(0)
            return jax.grad(lambda v: cost(weights, unflatten(v, land.like), *others)[0])(v)

        def combine(i: jax.Array) -> jax.Array:
            signs = random_like(jnp.zeros(ones.size, w.dtype), i).reshape(ones.shape)
            # Weights of one could leave a function of the sum at its own minimum, with no slope.
            signs = signs.astype(ones.dtype)
            return jax.jvp(gradient, (ones + signs / 4,), (signs,))[1]

        return jnp.where(rows.idle, 0, lax.map(combine, jnp.arange(w.size + 8)))

    shares = _ON_THE_WAY.astype(w.dtype)[:, None] * abs(random_like(w, 0))[None]
    on_the_way = point.origin[None] + shares * (w - point.origin)[None]
    # The start may be on the plateau too, so some parameters are also made larger.
    enlarged = jnp.where(np.arange(w.size)[None] % 4 == np.arange(4)[:, None], 3 * w[None], w[None])
    places = jnp.concatenate([on_the_way, enlarged, w[None]])
    *before, here = lax.map(lambda v: sketch(land.allowed(v)), places)

    lengths = jax.vmap(jax.vmap(norm, 1))(before := jnp.stack(before))[:, None]
    before = jnp.nan_to_num(before / lengths, posinf=0, neginf=0)
    values = jnp.linalg.svd(before, compute_uv=False)
    rank = jnp.sum(values**2 > 100 * point.eps * values[:, :1] ** 2, axis=1).max()

    # Some symmetries, as a rotation under a trace, move the rows and leave their sum.
    along = jax.vmap(rows.unscaled)(here) @ jnp.where(model.is_flat, model.vectors, 0)
    flat_limit = jnp.maximum(model.spurious, _ROUNDINGS * point.eps * model.top)
    faint = 4 * (jnp.sqrt(flat_limit * abs(point.cost)) + point.offset) * len(here) ** 0.5
    moving = jnp.sum(jnp.linalg.svd(along, compute_uv=False) > faint)
    return jnp.sum(~model.is_flat) + moving < rank
