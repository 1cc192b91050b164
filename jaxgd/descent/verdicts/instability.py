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
import optax
from jax import lax

from jaxgd.analytic.curvature import extreme_eigenvalues, hessian_operator
from jaxgd.core.vectors import flatten, real_dtype, size, tree_norm
from jaxgd.descent.stepping.batches import Window
from jaxgd.descent.stepping.lanes import Lane
from jaxgd.descent.stepping.step import Point, descend
from jaxgd.descent.stepping.task import Task
from jaxgd.descent.verdicts.trend import FAR, VERY_FAR

_ROUNDS = 9  # of 2, 4, 8, ... steps
_SETTLING = 6  # rounds, in which noise or momentum may hide a trend


def is_evident(task: Task, lane: Lane, cost: jax.Array) -> jax.Array:
    """Whether the lane has exploded, or is proven unstable. `cost` is comparable with its first."""
    trend, params = lane.motion.trend, lane.motion.point.params
    exploded = (trend.growth(cost) > FAR) & (tree_norm(params) > 2 * lane.first_size)
    exploded &= trend.first != 0
    if not task.has_exact_limit:
        return exploded
    # The Hessian is the same everywhere, so lanes that share it compute it once.
    zero = jnp.zeros(size(params), real_dtype(params))
    hessian = hessian_operator(lambda w: task.problem.gradient(w, params, lane.settings), zero)
    _, top = extreme_eigenvalues(hessian, zero, 4 + (task.last - task.checks[0]) // 16)
    above = lane.settings["learning_rate"] * top > 2 + 100 * task.problem.eps(params)
    return exploded | (above & (task.last > task.checks[0]))


def is_suspect(task: Task, lane: Lane, cost: jax.Array) -> jax.Array:
    """Whether the cost has risen by more than rounding: past its start, or in its last steps."""
    trend = lane.motion.trend
    rounding = 16 * task.problem.eps(lane.motion.point.params)
    rebound = (trend.rises > 0) & (cost - trend.lowest > 1e-3 * trend.scale)
    return (trend.growth(cost) > rounding) | (rebound & (not task.noisy))


class _Trial(NamedTuple):
    point: Point
    window: Window | None
    step: jax.Array
    swing: jax.Array  # the last two changes of the parameters, multiplied: negative if it turned
    change: jax.Array
    sound: jax.Array  # it has neither blown up nor left the cost's domain


def blows_up(task: Task, lane: Lane, place: jax.Array, wanted: jax.Array) -> jax.Array:
    """Whether the lane diverges if it goes on. `place` is that of its last step, as in `begin`."""
    return lax.cond(wanted, lambda: _blows_up(task, lane, place, wanted), lambda: np.False_)


def _blows_up(task: Task, lane: Lane, place: jax.Array, wanted: jax.Array) -> jax.Array:
    (step, epoch, offset), start, trend = place, lane.motion.point, lane.motion.trend
    batches = task.batches and dataclasses.replace(task.batches, seeds=lane.settings["seed"][None])
    task = dataclasses.replace(task, batches=batches, kernel=None)

    def cost_at(params: Any) -> jax.Array:
        return task.comparable_cost(params, lane.settings).astype(trend.first.dtype)

    end, length = cost_at(start.params), tree_norm(start.params)
    ceiling = jnp.maximum(trend.first, end) + VERY_FAR * jnp.maximum(trend.scale, abs(end))
    raised = trend.first + task.noisy * trend.scale

    def blown(cost: jax.Array, params: Any) -> jax.Array:
        return (cost == jnp.inf) | ((cost > ceiling) & (tree_norm(params) > 2 * length))

    def one_step(trial: _Trial) -> _Trial:
        window = trial.window and batches and batches.slide(trial.window, trial.step)
        point = trial.point._replace(state=_held(trial.point.state, start.state))
        moved, cost = descend(task, point, lane.settings, trial.step, window)
        sound = (jnp.isfinite(cost) & ~blown(cost, point.params)) | task.skips_bad_batches
        moved = optax.tree.where(sound, moved, point)
        change = flatten(moved.params) - flatten(point.params)
        return _Trial(moved, window, trial.step + 1, change @ trial.change, change, sound)

    def one_round(state: Any) -> Any:
        count, trial, before, last_slope, streak, _ = state
        until = trial.step + (2 << count)
        trial = lax.while_loop(lambda trial: trial.sound & (trial.step < until), one_step, trial)
        cost = cost_at(trial.point.params)
        slope = (cost - before) / (2 << count)
        streak = jnp.where(slope > jnp.maximum(last_slope, 0), streak + 1, 0)
        rising = (streak > 0) | ((cost > raised) & ((count < _SETTLING - 1) | (slope > 0)))
        return count + 1, trial, cost, slope, streak, rising & trial.sound & (count + 1 < _ROUNDS)

    window, zero = batches and batches.window(epoch, step, offset), jnp.zeros_like(length)
    trial = _Trial(
        start, window, step, zero, jnp.zeros_like(flatten(start.params)), jnp.bool_(True)
    )
    first = 0, trial, end, jnp.zeros_like(end), 0, wanted  # under vmap, both branches run
    count, trial, cost, _, streak, _ = lax.while_loop(lambda state: state[-1], one_round, first)
    # Weight decay can also raise the cost ever faster, but only overshooting swings to and fro.
    steady = (count == _ROUNDS) & (streak >= (_ROUNDS - 1 if task.noisy else 4))
    return blown(cost, trial.point.params) | (steady & (trial.swing < 0) & (cost > trend.first))


def _held(state: Any, last: Any) -> Any:
    """`state`, with each schedule where it was for the step before `last`."""

    def is_schedule(node: Any) -> bool:
        return type(node).__name__.endswith("ScheduleState")  # not all of optax's are public

    def hold(node: Any, old: Any) -> Any:
        return old._replace(count=jnp.maximum(old.count - 1, 0)) if is_schedule(node) else node

    return jax.tree.map(hold, state, last, is_leaf=is_schedule)
