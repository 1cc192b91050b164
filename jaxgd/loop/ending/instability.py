"""Decides whether a run whose budget has ended was unstable.

A rise in cost cannot tell: a warm start climbs to its noise floor, and a rate just over the limit
has hardly begun to grow. So a copy of a run that has risen goes on, with any schedule held at its
last value, until it blows up or stops rising.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.core.backend import Array, select
from jaxgd.core.vectors import flatten, tree_norm
from jaxgd.loop.state import Iterate, Lanes
from jaxgd.loop.stepping import descend
from jaxgd.loop.task import Task
from jaxgd.problem.data.base import Inputs
from jaxgd.verdicts.divergence import FAR, VERY_FAR, Trend
from jaxgd.verdicts.status import Criteria

ROUNDS = np.int32(9)  # of 2, 4, 8, ... steps
_SETTLING = 6  # rounds, in which noise or momentum may hide a trend


def is_evident(task: Task, lanes: Lanes, cost: Array, curvature: Any) -> Array:
    """Whether a lane has exploded, or is proven unstable by the `curvature` of its quadratic.

    `cost` is comparable with its first.
    """
    trend, grown = lanes.checked.trend, tree_norm(lanes.checked.params, 1) > 2 * lanes.first_norm
    exploded = (trend.growth(cost) > FAR) & grown & (trend.first != 0)
    if curvature is None:
        return exploded
    above = lanes.inputs.settings["learning_rate"] * curvature > 2 + 100 * task.criteria.eps
    return exploded | (above & (task.schedule.last > task.schedule.checks[0]))


def is_suspect(criteria: Criteria, trend: Trend, cost: Array) -> Array:
    """Whether the cost has risen by more than rounding: past its start, or in its last steps."""
    rebound = (trend.rises > 0) & (cost - trend.lowest > 1e-3 * trend.scale)
    return (trend.growth(cost) > 16 * criteria.eps) | (rebound & (not criteria.noisy))


def review(shared: Any, lanes: tuple[Iterate, Inputs, Array]) -> tuple[Array, Array]:
    """Whether each lane of a mask diverges if it goes on, and the cost that it then reaches.

    `shared` is the task, and then the position of its last step and the most rounds to take.
    """

    def one(lane: Any) -> tuple[Array, Array]:
        unseen = np.False_, lane[0].trend.first
        return lax.cond(lane[2], lambda: _blows_up(shared[0], *shared[1], *lane), lambda: unseen)

    return lax.map(one, lanes)


class _Extension(NamedTuple):
    now: Iterate
    cursor: Any
    step: Array
    swing: Array  # the last two changes of the parameters, multiplied: negative if it turned
    change: Array
    sound: Array  # it has neither blown up nor left the cost's domain


def _blows_up(
    task: Task, position: Any, rounds: Any, start: Iterate, lane: Inputs, wanted: Array
) -> tuple[Array, Array]:
    data, _ = task.data.for_lanes(jax.tree.map(lambda leaf: leaf[None], lane))
    task, trend = dataclasses.replace(task, data=data, kernel=None), start.trend
    start, noisy = start.bare, task.criteria.noisy

    def cost_at(now: Iterate) -> Array:
        return task.comparable_cost(now.params, now.model_state, lane).astype(trend.first.dtype)

    end, length = cost_at(start), tree_norm(start.params)
    ceiling = jnp.maximum(trend.first, end) + VERY_FAR * jnp.maximum(trend.scale, abs(end))
    raised = trend.first + noisy * trend.scale

    def blown(cost: Array, params: Any) -> Array:
        return (cost == jnp.inf) | ((cost > ceiling) & (tree_norm(params) > 2 * length))

    def one_step(trial: _Extension) -> _Extension:
        cursor, _ = data.refilled(trial.cursor, trial.step)
        now = trial.now._replace(state=task.solver.held(trial.now.state, start.state))
        moved, cost = descend(task, now, lane, cursor, trial.step)
        sound = (jnp.isfinite(cost) & ~blown(cost, now.params)) | task.criteria.skips_bad_batches
        moved = select(sound, moved, now)
        change = flatten(moved.params) - flatten(now.params)
        return _Extension(moved, cursor, trial.step + 1, change @ trial.change, change, sound)

    def one_round(state: Any) -> Any:
        count, trial, before, last_slope, streak, _ = state
        until = trial.step + (2 << count)
        trial = lax.while_loop(lambda trial: trial.sound & (trial.step < until), one_step, trial)
        cost = cost_at(trial.now)
        slope = (cost - before) / (2 << count)
        streak = jnp.where(slope > jnp.maximum(last_slope, 0), streak + 1, 0)
        rising = (streak > 0) | ((cost > raised) & ((count < _SETTLING - 1) | (slope > 0)))
        return count + 1, trial, cost, slope, streak, rising & trial.sound & (count + 1 < rounds)

    zero, still = jnp.zeros_like(length), jnp.zeros_like(flatten(start.params))
    trial = _Extension(start, data.cursor(*position), position[0], zero, still, jnp.bool_(True))
    first = 0, trial, end, jnp.zeros_like(end), 0, wanted  # under vmap, both branches run
    count, trial, cost, _, streak, _ = lax.while_loop(lambda state: state[-1], one_round, first)
    # Weight decay can also raise the cost ever faster, but only overshooting swings to and fro.
    steady = (count == ROUNDS) & (streak >= (ROUNDS - 1 if noisy else 4))
    return blown(cost, trial.now.params) | (steady & (trial.swing < 0) & (cost > trend.first)), cost
