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
from jaxgd.descent.newton import Model

_ROUNDINGS = 16  # by which two costs must differ
_BACK = np.r_[2.0 ** -np.arange(10, 3, -2), np.arange(1, 8) / 8, 1 - 2.0 ** -np.arange(4, 11, 2), 1]
_SIZES, _TRIES = 10.0 ** np.arange(-6, 7), 12
_NEARBY = 0.011


class Point(NamedTuple):
    w: jax.Array
    origin: jax.Array
    cost: jax.Array
    decrement: jax.Array  # the length of the Newton step, in the Hessian's norm
    eps: float
    tol: Any

    def margin(self, length: Any = 0) -> jax.Array:
        """A fall in cost that proves nothing, at parameters of this scaled `length`."""
        return _ROUNDINGS * self.eps * (abs(self.cost) + length**2) + 4 * self.decrement**2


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
    seeds = jnp.stack([rows.scaled(travel), random_like(travel, 0)])
    drift, direction = jax.vmap(rows.unscaled)(lax.map(model.flat_part, seeds))
    drift += jnp.where(rows.empty, travel, 0)

    def probe() -> jax.Array:
        alone = _along_parameters(land, model, point, loose, receding, piecewise)
        return alone | _along_directions(land, model, point, drift, direction, piecewise)

    needed = (loose | receding).any() | direction.any()
    return lax.cond(needed, probe, lambda: jnp.bool_(False))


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


def _along_directions(
    land: Landscape, model: Model, point: Point, drift: Any, direction: Any, piecewise: bool
) -> jax.Array:
    """`drift` is the flat part of the run's travel, and `direction` some flat direction."""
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
    onward, back = changes[:2]
    shelf = (back > margins[1]) & (onward < back / 1e3)
    if piecewise:  # past a kink, as where a hinge loss reaches zero, the cost can be truly flat
        shelf &= abs(point.cost) > point.tol * back
    return shelf | (changes < -margins).any()
