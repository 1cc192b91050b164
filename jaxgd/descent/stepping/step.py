"""The one step of descent."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxgd.core.vectors import is_complex
from jaxgd.descent.stepping.batches import Window
from jaxgd.descent.stepping.problem import Settings
from jaxgd.descent.stepping.task import Task


class Point(NamedTuple):
    params: Any
    state: Any  # the optimizer's
    residue: Any  # what rounding has dropped from the updates, or None where it is not kept


def first_point(task: Task, params: Any, state: Any, settings: Settings) -> Point:
    """`state` is None, unless the run continues another."""
    if task.problem.project is not None and state is None:
        params = task.problem.project(params)
    if state is None:
        # A weakly typed leaf would change its type in the first step, and compile the loop twice.
        state = jax.tree.map(
            lambda s: jnp.array(s, jnp.result_type(s)), task.optimizer.init(params, settings)
        )
    residue = jax.tree.map(lambda w: jnp.zeros(w.shape, jnp.promote_types(w.dtype, "f")), params)
    return Point(params, state, residue if task.compensated else None)


def descend(
    task: Task,
    point: Point,
    settings: Settings,
    step: jax.Array,
    window: Window | None,
    with_cost: bool = True,
) -> tuple[Point, jax.Array]:
    """The next point, and the cost at this one if it is wanted. All parameters move together."""
    problem = task.at(step, window, settings)
    cost, gradient, _ = task.fused(problem, with_cost).evaluate(point.params, settings, step)
    updates, state = task.optimizer.update(
        cost, gradient, point.state, point.params, settings, problem, step
    )
    if point.residue is None:
        params, residue = optax.apply_updates(point.params, updates), None
    else:
        updates = jax.tree.map(lambda r, u: r + u.astype(r.dtype), point.residue, updates)
        params = jax.tree.map(_add, point.params, updates)
        residue = jax.tree.map(_dropped, point.params, params, updates)
    return Point(
        problem.prox(params, settings, settings.get("learning_rate")), state, residue
    ), cost


def _add(w: jax.Array, update: jax.Array) -> jax.Array:
    total, kind = w.astype(update.dtype) + update, jnp.finfo(w.dtype)
    if not is_complex(w) and w.dtype != total.dtype:
        total = lax.reduce_precision(total, kind.nexp, kind.nmant)  # XLA may skip a bare cast
    return total.astype(w.dtype)


def _dropped(old: jax.Array, new: jax.Array, update: jax.Array) -> jax.Array:
    return update - (new.astype(update.dtype) - old.astype(update.dtype))
