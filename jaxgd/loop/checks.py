"""What happens at a stop. `measure` is all that depends on the user's functions."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.core.backend import Array, any_lane, compiled, select, with_column, xp
from jaxgd.core.vectors import each_lane, flatten, norm, tree_norm
from jaxgd.loop.schedule import Schedule
from jaxgd.loop.state import Best, Clock, Lanes, State
from jaxgd.loop.task import Task
from jaxgd.problem.data.base import Inputs
from jaxgd.problem.objective import Named, without_state
from jaxgd.solvers.base import Progress
from jaxgd.verdicts.stall import probe_rate
from jaxgd.verdicts.status import CANDIDATE, RUNNING, Criteria, Status


class Measurement(NamedTuple):
    cost: Array
    metrics: dict[str, Array]  # the cost's own, and the records
    score: Any  # with early stopping
    slope: Any  # of a run to convergence: the flat parameters, gradient and projected gradient
    progress: Progress | None = None


@compiled
def measure(task: Task, lanes: tuple[Any, ...], cursor: Any, step: Array) -> Measurement:
    """`lanes` are their parameters, named values, inputs and monitor."""
    objective = task.objective

    def one(params: Any, named: Named, lane: Inputs, monitor: Any) -> Measurement:
        cost = task.cost_at(lane, cursor, step, named.model_state)
        (value, gradient, metrics), score, slope = cost.evaluate(params), None, None
        records = objective.observe(objective.record, params, lane.settings, named)
        metrics = without_state(metrics) | (records or {})
        if task.criteria.patience is not None:
            score = objective.observe(objective.score, params, lane.settings, named)
        if monitor is not None:
            w, gradient = flatten(params), flatten(gradient)
            rate = probe_rate(monitor.curvature_with(w, gradient))
            slope = w, gradient, cost.projected(w, gradient, params, rate)[0]
        return Measurement(value, metrics, score, slope)

    return each_lane(one, *lanes)


def after_stop(
    schedule: Schedule, criteria: Criteria, state: State, measured: Measurement, retakes: bool
) -> State:
    """Writes the history if the stop is recorded, and gives verdicts if it is a check.

    With `retakes`, steps that skipped the cost and ended in NaN are taken again, to find the step.
    The other lanes wait meanwhile, so that none depends on its neighbours.
    """
    (step, checked, _, costs_until), before = state.clock, state.lanes
    seen = before._replace(current=before.current.with_cost(measured.cost, step))
    is_check = (schedule.checks == step).any()
    lanes = judge(criteria, seen, measured, step, step >= schedule.last)
    lanes = lanes if schedule.every_step else select(is_check, lanes, seen)
    slots = len(schedule.recorded)
    slot = xp.where(schedule.recorded == step, np.arange(slots, dtype=np.int32), slots - 1).min()
    if retakes and not schedule.every_step:  # a stop that is passed again keeps its entries
        slot = xp.where(any_lane(before.current.step > step), slots - 1, slot)
    entries = measured.metrics | {"cost": seen.current.cost}
    history = {name: with_column(old, slot, entries[name]) for name, old in lanes.history.items()}
    if retakes:
        failed = ~xp.isfinite(lanes.checked.cost) | (lanes.status == Status.NON_FINITE)
        failed &= before.status == RUNNING
        retake = any_lane(failed) & (step > costs_until) & (step > checked)
        again = before._replace(current=select(failed, before.checked, seen.current))
        lanes = select(retake, again, lanes)
        costs_until, step = select(retake, (step, checked), (costs_until, step))
    clock = Clock(step, xp.where(is_check, step, checked), schedule.next_stop(step), costs_until)
    return State(lanes._replace(history=history), state.cursor, clock)


def judge(criteria: Criteria, lanes: Lanes, measured: Measurement, step: Any, last: Any) -> Lanes:
    """The lanes after a check at `step`, which may be the `last`."""
    now, monitor, best = lanes.current, lanes.monitor, lanes.best
    size, trend = tree_norm(now.params, 1), now.trend
    skipped = (now.step == step) & criteria.skips_bad_batches
    broken = ~((xp.isfinite(now.cost) | skipped) & xp.isfinite(size))
    for leaf in jax.tree.leaves(now.model_state):  # infinity may be meant, as in a running minimum
        broken |= (leaf != leaf).reshape(len(leaf), -1).any(-1)
    fallback = xp.where(last, Status.COMPLETED, xp.full_like(lanes.status, RUNNING))
    candidate = np.False_

    if monitor is not None:
        w, gradient, projected = measured.slope
        monitor = monitor.after(w, gradient, norm(projected), now.cost, step)
        broken |= ~xp.isfinite(gradient).all(-1)
        stalled = monitor.stalled(step, criteria.stall_steps) & (trend.rises < 2)
        fallback = xp.where(stalled, Status.STALLED, xp.where(last, Status.MAX_STEPS, RUNNING))
        possible = monitor.may_have_converged(criteria.tol)
        if measured.progress is not None:
            possible, curvature = measured.progress
            monitor = monitor._replace(curvature=curvature)
        candidate = (possible & monitor.is_worth_a_certificate(step)) | stalled | last
    if best is not None:
        improved = Best(measured.score, now.params, now.state, now.step, now.model_state)
        best = select(measured.score < best.score, improved, best)
        fallback = xp.where(step - best.step >= criteria.patience, Status.COMPLETED, fallback)

    moved = now.step > lanes.checked.step
    overflowed = moved & trend.overflowed(now.cost, size, criteria.noisy)
    status = xp.where(candidate, CANDIDATE, fallback)
    if not criteria.drifts:
        status = xp.where(trend.diverging(size > 2 * lanes.first_norm), Status.DIVERGED, status)
    status = xp.where(broken, xp.where(overflowed, Status.DIVERGED, Status.NON_FINITE), status)
    # Parameters that one step has made NaN had a NaN gradient: keep those that show it.
    kept = select(~xp.isfinite(size) & (now.step == lanes.checked.step + 1), lanes.checked, now)
    status, fallback = status.astype(np.int32), fallback.astype(np.int32)
    judged = lanes._replace(
        checked=kept, status=status, fallback=fallback, monitor=monitor, best=best
    )
    if criteria.adaptive and monitor is not None:
        unstable = moved & ~last & (broken | monitor.unstable(kept.cost, trend.first))
        stalling = monitor.stalled(step, criteria.stall_steps)
        judged = select(unstable & ~stalling, _slowed(lanes, step), judged)
    lanes = select(lanes.status == RUNNING, judged, lanes)
    return lanes._replace(current=lanes.checked)


def _slowed(lanes: Lanes, step: Array) -> Lanes:
    """Back to the last check, at half the learning rate."""
    settings = lanes.inputs.settings
    settings = settings | {"learning_rate": settings["learning_rate"] / 2}
    checked = lanes.checked._replace(step=xp.full_like(lanes.checked.step, step))
    return lanes._replace(inputs=lanes.inputs._replace(settings=settings), checked=checked)
