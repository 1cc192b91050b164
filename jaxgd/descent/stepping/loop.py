"""The one compiled loop. All lanes of a batch are at the same step.

Between two checks the loop takes careful steps, which see the cost, or quick ones, which skip it
and so can be several times faster. If a quick stretch ends in NaN, it is taken again with care.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.vectors import flatten, map_rows, select, size
from jaxgd.descent.fastpaths.kernel import WHOLE_LOOP
from jaxgd.descent.planning.starts import Start
from jaxgd.descent.status import HOPEFUL, RUNNING, Status
from jaxgd.descent.stepping.batches import Window
from jaxgd.descent.stepping.lanes import Lane, Motion, first_lane, judge
from jaxgd.descent.stepping.problem import Problem, Settings
from jaxgd.descent.stepping.schedule import EVERY_STEP_UNTIL, NEVER, careful_until
from jaxgd.descent.stepping.step import Point, descend
from jaxgd.descent.stepping.task import Task, each
from jaxgd.descent.verdicts import newton
from jaxgd.descent.verdicts.certificate import certify

_BLOCK = 16
_SHORT_STEP = 10**10  # operations: about a millisecond


class Clock(NamedTuple):
    step: jax.Array
    checked: jax.Array  # the step of the last check
    stop: jax.Array  # the next step at which to look at the lanes
    careful_until: jax.Array


class State(NamedTuple):
    lanes: Lane
    now: Motion
    history: dict[str, jax.Array]  # each (lanes, marks, ...)
    window: Window | None
    clock: Clock

    def is_due(self, until: Any, fewest: Any) -> jax.Array:
        """Whether a step or a check is left before `until`, with over `fewest` lanes running."""
        unfinished = (self.clock.step < until) | (self.clock.step == self.clock.stop)
        return unfinished & (jnp.sum(self.lanes.status == RUNNING) > fewest)

    def with_status(self, status: Any) -> "State":
        return self._replace(lanes=self.lanes._replace(status=status))


def begin(task: Task, start: Start, settings: Settings, place: jax.Array) -> State:
    """`place` is the first step, then its epoch and its offset in that epoch."""
    step, epoch, offset = place
    starts, first = (
        (start.spread(settings), settings),
        functools.partial(first_lane, task, step=step),
    )
    if task.noisy and len(settings["seed"]) > 1:  # then each takes a pass over all the data
        lanes = map_rows(
            lambda lane: first(*lane), starts, effort(task.problem.cost.program).values
        )
    else:
        lanes = each(first, *starts)
    cost, metrics = task.problem.cost.result
    entries = _entries(cost, metrics, task.record and task.record.result)
    history = {
        name: jnp.zeros((len(lanes.status), len(task.marks), *entry.shape), entry.dtype)
        for name, entry in entries.items()
    }
    window = task.batches and task.batches.window(epoch, step, offset)
    clock = Clock(step, step, step, jnp.int32(careful_until(task.converges)))
    return State(lanes, lanes.motion, history, window, clock)


def advance(task: Task, state: State, until: Any, fewest: Any, slides: bool = True) -> State:
    """Runs to about step `until`, or until a lane is hopeful or only `fewest` are running.

    Without `slides`, the state's window must reach that far already.
    """
    kernel = task.kernel and task.kernel.for_batch(len(state.lanes.status))
    task = dataclasses.replace(task, kernel=kernel)

    def unfinished(state: State) -> jax.Array:
        return state.is_due(until, fewest) & ~jnp.any(state.lanes.status == HOPEFUL)

    def segment(state: State) -> State:
        state, reach = slide(task, state) if slides else (state, NEVER)
        state = travel(task, state, until, reach)
        arrived = state.clock.step == state.clock.stop
        return lax.cond(arrived, lambda state: _inspect(task, state), lambda state: state, state)

    return lax.while_loop(unfinished, segment, state)


def advance_and_settle(
    task: Task, state: State, until: Any, fewest: Any, slides: bool = True
) -> State:
    """Gives the certificates too, so that a hopeful lane needs no trip to the host."""

    def onward(state: State) -> State:
        state = advance(task, state, until, fewest, slides)
        decide = functools.partial(settle, task.problem, tol=task.tol, last=task.last)
        hopeful = jnp.any(state.lanes.status == HOPEFUL)
        return state._replace(lanes=lax.cond(hopeful, decide, lambda lanes: lanes, state.lanes))

    if not task.converges:
        return advance(task, state, until, fewest, slides)
    return lax.while_loop(lambda state: state.is_due(until, fewest), onward, state)


def slide(task: Task, state: State) -> tuple[State, Any]:
    """The state with the batches of its next steps at hand, and the last step that has one."""
    if task.batches is None or state.window is None:
        return state, NEVER
    window = task.batches.slide(state.window, state.clock.step)
    return state._replace(window=window), task.batches.reach(window) - 1


def travel(task: Task, state: State, until: jax.Array, reach: Any = NEVER) -> State:
    """Steps towards the next stop. A block may end past `until`, but no step passes `reach`."""
    clock, settings, window = state.clock, state.lanes.settings, state.window
    limit = jnp.minimum(clock.stop, reach)
    block = _block(task, len(state.lanes.status))

    def quick(step: jax.Array, point: Point, settings: Settings) -> tuple[Point, None]:
        return descend(task, point, settings, step, window, with_cost=False)[0], None

    def careful(step: jax.Array, now: Motion, settings: Settings) -> tuple[Motion, Any]:
        point, cost = descend(task, now.point, settings, step, window)
        now = now.seeing(cost, step)
        moves = jnp.isfinite(now.cost)
        if task.skips_bad_batches:
            moves |= jnp.isfinite(flatten(point.params)).all() & (now.step == step)
        moves &= step < limit
        moved = select(moves, now._replace(point=point, step=step + 1), now)
        return moved, now.cost if task.every_step else None

    repeat = _repeat_fused if _in_one_launch(task) else functools.partial(_repeat, block)
    repeat = functools.partial(repeat, careful_until(task.converges))
    step, now, costs = clock.step, state.now, state.history["cost"]
    if task.skips_cost:
        end = jnp.where(step < clock.careful_until, step, jnp.minimum(limit - block + 1, until))
        step, points, _ = repeat(quick, now.point, settings, None, step, end)
        now = now._replace(point=points, step=now.step + step - clock.step)
    step, now, costs = repeat(careful, now, settings, costs, step, jnp.minimum(limit, until))
    clock = clock._replace(step=jnp.minimum(step, limit))
    return State(state.lanes, now, {**state.history, "cost": costs}, window, clock)


def _in_one_launch(task: Task) -> bool:
    return task.kernel is not None and task.kernel.name == WHOLE_LOOP


def _block(task: Task, lanes: int) -> int:
    """A GPU waits for the host at each test of a loop's condition, so short steps go in blocks."""
    short = jax.default_backend() != "cpu" and lanes * task.operations < _SHORT_STEP
    return _BLOCK if short and not (task.optimizer.reads_value or _in_one_launch(task)) else 1


def _repeat(
    block: int,
    kept: int,
    move: Callable[..., Any],
    lanes: Any,
    settings: Any,
    costs: Any,
    step: Any,
    end: Any,
) -> Any:
    """Takes whole blocks of steps, while one begins before `end`. Notes the first `kept` costs."""

    def one(_: Any, carry: Any) -> Any:
        step, lanes, costs = carry
        lanes, cost = each(functools.partial(move, step), lanes, settings)
        if cost is not None:  # later steps write to the last slot, which is spare
            slot = jnp.where(step < kept, step, costs.shape[1] - 1)
            costs = lax.dynamic_update_index_in_dim(costs, cost, slot, axis=1)
        return step + 1, lanes, costs

    def blockful(carry: Any) -> Any:
        return one(0, carry) if block == 1 else lax.fori_loop(0, block, one, carry)

    return lax.while_loop(lambda carry: carry[0] < end, blockful, (step, lanes, costs))


def _repeat_fused(
    kept: int, move: Callable[..., Any], lanes: Any, settings: Any, costs: Any, step: Any, end: Any
) -> Any:
    """The same steps, in one launch."""
    from jaxgd.kernels.whole_loop import repeat

    end = jnp.maximum(step, end)
    lanes, noted = repeat(move, lanes, settings, step, end, EVERY_STEP_UNTIL)
    if noted is not None:
        slots, early = jnp.arange(EVERY_STEP_UNTIL)[None], costs[:, :EVERY_STEP_UNTIL]
        early = jnp.where((step <= slots) & (slots < jnp.minimum(end, kept)), noted, early)
        costs = costs.at[:, :EVERY_STEP_UNTIL].set(early)
    return end, lanes, costs


def _inspect(task: Task, state: State) -> State:
    """At a stop: writes the history if it is a mark, and gives verdicts if it is a check."""
    step, checked, _, careful = state.clock
    is_check = jnp.any(task.checks == step)

    def look(lane: Lane, now: Motion) -> tuple[Lane, Motion, dict[str, jax.Array]]:
        problem, params = task.at(step, state.window, lane.settings), now.point.params
        cost, gradient, metrics = task.fused(problem).evaluate(params, lane.settings, step)
        now = now.seeing(cost, step)
        judged = judge(task, lane, now, gradient, step)
        entries = _entries(now.cost, metrics, task.observe(task.record, params, lane.settings))
        if task.every_step:  # then every stop is a check
            return judged, judged.motion, entries
        return *select(is_check, (judged, judged.motion), (lane, now)), entries

    lanes, now, entries = each(look, state.lanes, state.now)
    slot = jnp.where(task.marks == step, jnp.arange(len(task.marks)), len(task.marks) - 1).min()
    history = {
        name: lax.dynamic_update_index_in_dim(column, entries[name], slot, axis=1)
        for name, column in state.history.items()
    }
    if task.skips_cost:
        failed = ~jnp.isfinite(lanes.motion.cost) | (lanes.status == Status.NON_FINITE)
        retake = jnp.any(failed & (state.lanes.status == RUNNING)) & (step > careful)
        retake &= step > checked
        lanes, now = select(retake, (state.lanes, state.lanes.motion), (lanes, now))
        careful = jnp.where(retake, step, careful)
        step = jnp.where(retake, checked, step)
    stops = task.checks if task.every_step else jnp.concatenate([task.checks, task.marks])
    stop = jnp.where(stops > step, stops, NEVER).min()
    clock = Clock(step, jnp.where(is_check, step, checked), stop, careful)
    return State(lanes, now, history, state.window, clock)


def _entries(cost: Any, metrics: Any, records: Any) -> dict[str, Any]:
    return {**metrics, **(records or {}), "cost": cost}


def settle(problem: Problem, lanes: Lane, tol: Any, last: Any, probes: bool = True) -> Lane:
    """Gives each hopeful lane its certificate, or sends it back to work.

    Without `probes`, a lane that needs them stays hopeful.
    """

    def decide(lane: Lane) -> Lane:
        assert lane.watch is not None
        (passed, distance, undecided), step = certify(problem, lane, tol, probes), lane.motion.step
        watch = lane.watch.refused(step, distance)
        revived = (lane.otherwise == Status.STALLED) & ~watch.stalled(step)
        otherwise = jnp.where(step < last, RUNNING, Status.MAX_STEPS)
        status = jnp.where(passed, Status.CONVERGED, jnp.where(revived, otherwise, lane.otherwise))
        decided = status.astype(jnp.int32), watch
        status, watch = select(undecided, (lane.status, lane.watch), decided)
        return lane._replace(status=status, watch=watch)

    def if_hopeful(lane: Lane) -> Lane:
        return lax.cond(lane.status == HOPEFUL, decide, lambda lane: lane, lane)

    # One lane after another skips those that need nothing. A GPU would rather do all at once.
    d = size(lanes.motion.point.params) // len(lanes.status)
    values = len(lanes.status) * d * effort(problem.cost.program).values
    if jax.default_backend() != "cpu" and d <= newton.DENSE_UP_TO and values < 2**28:
        return each(if_hopeful, lanes)
    return lax.map(if_hopeful, lanes)
