"""The one step, and the steps from one stop to the next.

Most steps skip the cost's value, and so can be several times faster.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxgd.core.backend import Array, compiled, is_traced, select, xp
from jaxgd.core.vectors import each_lane, flatten, is_complex
from jaxgd.loop.state import Clock, Iterate, Lanes
from jaxgd.loop.task import Task
from jaxgd.problem.data.base import Inputs

_BLOCK = 16


def descend(
    task: Task, now: Iterate, lane: Inputs, cursor: Any, step: Array, with_value: bool = True
) -> tuple[Iterate, Array]:
    """The next iterate, and the cost at this one if it is wanted."""
    cost = task.cost_at(lane, cursor, step, now.model_state, with_value)
    change, state, value, rate, params, model_state = task.solver.step(cost, now.params, now.state)
    if task.criteria.skips_bad_batches and model_state is not None:
        model_state = select(jnp.isfinite(value), model_state, now.model_state)
    now = now._replace(model_state=model_state)
    if params is not None:
        return now._replace(params=params, state=state), value
    if now.compensation is None:
        params, dropped = optax.apply_updates(now.params, change), None
    else:
        change = optax.tree.add(now.compensation, optax.tree.cast_like(change, now.compensation))
        params = jax.tree.map(_add, now.params, change)
        dropped = jax.tree.map(_dropped, now.params, params, change)
    return now._replace(params=cost.prox(params, rate), state=state, compensation=dropped), value


def _add(w: Array, change: Array) -> Array:
    total, kind = w.astype(change.dtype) + change, jnp.finfo(w.dtype)
    if not is_complex(w) and w.dtype != total.dtype:
        total = lax.reduce_precision(total, kind.nexp, kind.nmant)  # XLA may skip a bare cast
    return total.astype(w.dtype)


def _dropped(old: Array, new: Array, change: Array) -> Array:
    return change - (new.astype(change.dtype) - old.astype(change.dtype))


def take_steps(task: Task, lanes: Lanes, cursor: Any, clock: Clock, *ends: Any) -> Any:
    """Steps towards the next stop. Returns the lanes, and the step that they are at.

    `ends` are a step that a block of steps may overshoot, and one that no step passes.
    """
    (current, costs), step = (lanes.current, lanes.history["cost"]), clock.step
    until, limit = ends[0], xp.minimum(clock.stop, ends[1])
    shared, traced = (lanes.inputs, cursor, limit), is_traced(step)
    # Outside a trace, a kind of step is compiled only if it is taken.
    if task.skips_cost and (traced or step >= clock.costs_until):
        end = xp.minimum(limit - _block(task, lanes.inputs) + 1, until)
        end = xp.where(step < clock.costs_until, step, end)
        step, bare, _ = _steps(task, shared, current.bare, None, step, end)
        taken = current.step + step - clock.step
        current = bare._replace(step=taken, cost=current.cost, trend=current.trend)
    if traced or step < min(limit, until):
        step, current, costs = _steps(task, shared, current, costs, step, xp.minimum(limit, until))
    history = lanes.history | {"cost": costs}
    return lanes._replace(current=current, history=history), xp.minimum(step, limit)


def _block(task: Task, inputs: Inputs) -> int:
    """A GPU waits for the host at each test of a loop's condition, so short steps go in blocks."""
    short = inputs.lanes * task.operations < task.block_operations
    alone = task.solver.needs_value or (task.kernel and task.kernel.repeater())
    return _BLOCK if short and not alone else 1


@compiled
def _steps(task: Task, shared: Any, lanes: Iterate, costs: Any, step: Array, end: Array) -> Any:
    """They compute the cost if there is a history of `costs`."""
    inputs, cursor, limit = shared

    def without_cost(step: Array, now: Iterate, lane: Inputs) -> tuple[Iterate, None]:
        return descend(task, now, lane, cursor, step, with_value=False)[0], None

    def with_cost(step: Array, now: Iterate, lane: Inputs) -> tuple[Iterate, Any]:
        moved, cost = descend(task, now, lane, cursor, step)
        now = now.with_cost(cost, step)
        moves = jnp.isfinite(now.cost)
        if task.criteria.skips_bad_batches:
            moves |= jnp.isfinite(flatten(moved.params)).all()
        moved = moved._replace(step=step + 1, cost=now.cost, trend=now.trend)
        noted = now.cost if task.schedule.every_step else None
        return select(moves & (step < limit) & (now.step == step), moved, now), noted

    fused = task.kernel and task.kernel.repeater()
    across = _in_turn if task.is_heavy and inputs.lanes > 1 else each_lane
    run = fused or functools.partial(repeat, across, _block(task, inputs))
    move = without_cost if costs is None else with_cost
    return run(task.schedule.costs_until, inputs, move, lanes, costs, step, end)


def _in_turn(function: Callable[..., Any], *lanes: Any) -> Any:
    return lax.map(lambda lane: function(*lane), lanes)


def repeat(
    across: Callable[..., Any],
    block: int,
    kept: int,
    inputs: Inputs,
    move: Callable[..., Any],
    lanes: Iterate,
    costs: Any,
    step: Array,
    end: Array,
) -> tuple[Array, Iterate, Any]:
    """Takes whole blocks of steps, while one begins before `end`. Notes the first `kept` costs."""

    def one(_: Any, carry: Any) -> Any:
        step, lanes, costs = carry
        lanes, cost = across(functools.partial(move, step), lanes, inputs)
        if cost is not None:  # later steps write to the last slot, which is spare
            slot = jnp.where(step < kept, step, costs.shape[1] - 1)
            costs = lax.dynamic_update_index_in_dim(costs, cost, slot, axis=1)
        return step + 1, lanes, costs

    def whole_block(carry: Any) -> Any:
        return one(0, carry) if block == 1 else lax.fori_loop(0, block, one, carry)

    return lax.while_loop(lambda carry: carry[0] < end, whole_block, (step, lanes, costs))
