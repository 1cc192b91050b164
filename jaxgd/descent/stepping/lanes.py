"""One run's state, and the verdict that it gets at each check."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.core.vectors import select, shapes, tree_norm
from jaxgd.descent.status import HOPEFUL, RUNNING, Status
from jaxgd.descent.stepping.problem import Settings
from jaxgd.descent.stepping.step import Point, first_point
from jaxgd.descent.stepping.task import Task
from jaxgd.descent.verdicts.trend import Trend
from jaxgd.descent.verdicts.watch import Watch


class Motion(NamedTuple):
    """What changes with every step. It freezes at the first cost that is not finite."""

    point: Point
    step: jax.Array
    cost: jax.Array  # the last that was seen
    trend: Trend

    def seeing(self, cost: jax.Array, step: jax.Array) -> "Motion":
        cost = jnp.where(self.step == step, cost, self.cost)
        return self._replace(cost=cost, trend=self.trend.after(cost, self.step))


class Best(NamedTuple):
    """For early stopping: the lowest score so far."""

    score: jax.Array
    point: Point
    step: jax.Array


class Lane(NamedTuple):
    """A run as of its last check. Once it has a verdict, it stays as it is."""

    motion: Motion
    settings: Settings
    status: jax.Array
    otherwise: jax.Array  # the status of a hopeful lane if its certificate fails
    first_size: jax.Array
    watch: Watch | None
    best: Best | None


def first_lane(task: Task, start: Any, settings: Settings, step: jax.Array) -> Lane:
    """`start` is the parameters, the optimizer's state and the past, as in a `Start`."""
    params, state, past = start
    point, cost = first_point(task, params, state, settings), shapes(task.problem.cost.result[0])
    first, size = jnp.nan, tree_norm(point.params)
    if task.noisy:  # one batch's cost says little of another's
        first = jnp.nan_to_num(
            task.comparable_cost(point.params, settings), nan=jnp.inf, posinf=jnp.inf
        )
    if "provisional" in past:  # it is judged as if it had never stopped
        first = jnp.where(past["provisional"], past["first_cost"], first)
        size = jnp.where(past["provisional"], past["first_size"], size).astype(size.dtype)
    motion = Motion(point, step, jnp.zeros((), cost.dtype), Trend.unseen(cost, first))
    watch = None
    if task.converges:
        watch = Watch.first(task.problem, point.params, settings, step, past.get("origin"))
    best = None
    if task.score is not None and task.patience is not None:
        best = Best(jnp.full((), jnp.inf, task.score.result.dtype), point, step)
    running = jnp.int32(RUNNING)
    return Lane(motion, settings, running, running, size, watch, best)


def judge(task: Task, lane: Lane, now: Motion, gradient: Any, step: jax.Array) -> Lane:
    """The lane after a check at `step`. `now` has seen the cost there."""
    params, trend, last = now.point.params, now.trend, step >= task.last
    size, watch, best = tree_norm(params), lane.watch, lane.best
    skipped = (now.step == step) & task.skips_bad_batches
    broken = ~((jnp.isfinite(now.cost) | skipped) & jnp.isfinite(size))
    otherwise = jnp.where(last, Status.COMPLETED, RUNNING)
    hopeful = jnp.bool_(False)

    if watch is not None:
        watch = watch.after(task.problem, params, lane.settings, now.cost, gradient, step)
        broken |= ~jnp.isfinite(watch.gradient).all()
        stalled = watch.stalled(step) & (trend.rises < 2)
        otherwise = jnp.where(stalled, Status.STALLED, jnp.where(last, Status.MAX_STEPS, RUNNING))
        hopeful = watch.hopeful(step, task.tol) | stalled | last
    if best is not None and task.score is not None:
        score = task.observe(task.score, params, lane.settings)
        best = select(score < best.score, Best(score, now.point, step), best)
        otherwise = jnp.where(step - best.step >= task.patience, Status.COMPLETED, otherwise)

    diverging = trend.diverging(size > 2 * lane.first_size)
    moved = now.step > lane.motion.step
    failure = jnp.where(
        moved & trend.overflowed(now.cost, size, task.noisy), Status.DIVERGED, Status.NON_FINITE
    )
    status = jnp.where(diverging, Status.DIVERGED, jnp.where(hopeful, HOPEFUL, otherwise))
    status = jnp.where(broken, failure, status).astype(jnp.int32)
    # Parameters that one step has made NaN had a NaN gradient: keep those that show it.
    now = select(~jnp.isfinite(size) & (now.step == lane.motion.step + 1), lane.motion, now)
    judged = lane._replace(
        motion=now, status=status, otherwise=otherwise.astype(jnp.int32), watch=watch, best=best
    )
    if task.adaptive and watch is not None:
        unstable = moved & ~last & (broken | watch.unstable(now.cost, trend.first))
        judged = select(unstable & ~watch.stalled(step), _slowed(lane, step), judged)
    return select(lane.status == RUNNING, judged, lane)


def _slowed(lane: Lane, step: jax.Array) -> Lane:
    """Back to the last check, at half the learning rate."""
    settings = {**lane.settings, "learning_rate": lane.settings["learning_rate"] / 2}
    return lane._replace(motion=lane.motion._replace(step=step), settings=settings)
