"""Runs the whole loop as a SIMD kernel, on a block of lanes at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import across_slots, bound, select
from jaxgd.core.precision import lenient
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tuning import cores, tuning
from jaxgd.core.vectors import each_lane, take, updated
from jaxgd.fastpaths.simd import kernels
from jaxgd.fastpaths.simd.compiler import Vectors
from jaxgd.fastpaths.verification import away_from_zero, remembered, setting, signature
from jaxgd.loop.advance import advance
from jaxgd.loop.ending.instability import review
from jaxgd.loop.state import Clock, Lanes, State, begin
from jaxgd.loop.task import HostKernel, Plan, Task
from jaxgd.verdicts.status import CANDIDATE, RUNNING


@pytree
class Simd(HostKernel):
    vectors: Vectors = static()
    in_xla: int = static()  # the lanes in each call of a function that does not compile
    by_data: bool = static()  # the lanes of a block have the same index into the data

    def takes(self, plan: Plan) -> bool:
        """Whether the plan's loop compiles, and passes its check."""
        task, first = plan.task, slice(1)
        start, inputs = plan.start.of_lanes(first), take(plan.inputs, first)

        def compiles() -> bool:
            with lenient(), task.compiling():
                lanes, cursor, clock = begin(task, start, inputs, plan.position(plan.first_step))
            shared, own = (task, (cursor, clock.step, clock.step)), (lanes, _each(clock, 1))
            return bool(kernels.kernel_for(_advance, self.vectors, shared, own, _short_runs))

        if not (found := remembered((setting(), signature((task, start, inputs))))):
            found.append(compiles())
        return found[0]

    def run(
        self, function: Callable[[Any, Any], Any], shared: Any, own: Any, steps: Any = 1
    ) -> Any:
        count, task = len(jax.tree.leaves(own)[0]), shared[0]
        trials = {_advance: _short_runs, review: _one_round}.get(function, lambda *given: [given])
        # A loop over pieces of the rows is too long to check in NumPy.
        suits = function is _advance or not task.objective.piece_values
        if suits and (kernel := kernels.kernel_for(function, self.vectors, shared, own, trials)):
            work = count * int(steps) * (task.operations + tuning().step_operations)
            return kernel(shared, own, cores() if work > tuning().simd_thread_operations else 1)
        calls = np.arange(count + -count % self.in_xla).clip(max=count - 1)
        parts = [
            _in_xla(function, shared, take(own, rows)) for rows in calls.reshape(-1, self.in_xla)
        ]
        return jax.tree.map(lambda *all: np.concatenate(all)[:count], *parts)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return alone(self.vectors, function, *args)

    def advance(self, task: Task, state: State, until: Any, certified: Any) -> State:
        while state.is_due(until, 0):
            cursor, reach = task.data.refilled(state.cursor, state.clock.step)
            shared = task, (cursor, np.int32(min(until, reach)), np.int32(reach))
            lanes, clock = self._in_blocks(shared, state.lanes, state.clock, certified)
            state = State(lanes, cursor, clock)
        return state

    def _in_blocks(
        self, shared: Any, lanes: Lanes, clock: Clock, certified: Any
    ) -> tuple[Lanes, Clock]:
        """Only the lanes that are running go into blocks, so no batch has to shrink.

        A candidate waits for the rest of its block, so each lane has a clock of its own.
        """
        until, clocks = shared[1][1], _each(clock, len(lanes.status))
        while (due := (lanes.status == RUNNING) & clocks.is_due(until)).any():
            steps = until - clocks.step[due].min()
            groups = clocks.step.astype(int) << 32 | (lanes.inputs.index if self.by_data else 0)
            if due.all() and (groups == groups[0]).all():
                lanes, clocks = self.run(_advance, shared, (lanes, clocks), steps)
            else:
                rows = self._blocks(np.flatnonzero(due), groups)
                moved = self.run(_advance, shared, take((lanes, clocks), rows), steps)
                lanes, clocks = updated((lanes, clocks), rows, moved)
            if certified and (waits := lanes.status == CANDIDATE).any():
                step, schedule = lanes.checked.step, shared[0].schedule
                paused = Clock(step, step, schedule.next_stop(step), clocks.costs_until)
                # Its block has stepped it since the last check, which only a check undoes.
                lanes = lanes._replace(current=select(waits, lanes.checked, lanes.current))
                lanes, clocks = certified(lanes), select(waits, paused, clocks)
        return lanes, take(clocks, np.lexsort((clocks.step, lanes.status == RUNNING))[-1])

    def _blocks(self, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """These lanes in whole blocks, each of one group. A group's last lane is the padding."""
        rows = rows[np.argsort(groups[rows], kind="stable")]
        _, firsts, counts = np.unique(groups[rows], return_index=True, return_counts=True)
        repeats = np.ones(len(rows), int)
        repeats[firsts + counts - 1] += -counts % self.vectors.lanes
        return rows.repeat(repeats)


def alone(vectors: Vectors, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which has no lanes, or None if it does not compile."""
    lane, holds = np.zeros(1, np.int32), "entries" if vectors.holds == "entries" else "rows"
    kernel = kernels.kernel_for(
        bound(as_lane, function), vectors._replace(holds=holds), args, lane, lambda *given: [given]
    )
    return kernel and take(kernel(args, lane, 1), (0, ...))


def as_lane(function: Callable[..., Any], args: Any, _: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], function(*args))


def _advance(shared: Any, own: tuple[Lanes, Clock]) -> tuple[Lanes, Clock]:
    (task, (cursor, until, reach)), (lanes, clocks) = shared, own
    if task.kernel.by_data:
        lanes = lanes._replace(inputs=lanes.inputs._replace(index=across_slots(lanes.inputs.index)))
    state = State(lanes, cursor, take(jax.tree.map(across_slots, clocks), 0))
    lanes, _, clock = advance(task, state, until, 0, reach)
    return lanes, take(clock, None)


@functools.partial(jax.jit, static_argnums=0)
def _in_xla(function: Callable[[Any, Any], Any], shared: Any, own: Any) -> Any:
    return each_lane(lambda lane: take(function(shared, take(lane, None)), 0), own)


def _each(clock: Clock, lanes: int) -> Clock:
    return Clock._make(np.full(lanes, value, np.int32) for value in clock)


def _short_runs(shared: Any, own: tuple[Lanes, Clock]) -> Iterator[Any]:
    """A check, and a step of each kind."""
    (task, (cursor, *_)), (lanes, clock) = shared, own
    lanes = away_from_zero(lanes)
    if lanes.monitor is not None:  # so that it is no candidate, which would end the run
        monitor = lanes.monitor._replace(tried=clock.step + 1, retry_below=lanes.monitor.curvature)
        lanes = lanes._replace(monitor=monitor)
    end = np.int32(clock.step[0] + 1)
    for costs_until in (clock.step + 1, clock.step)[: 1 + task.skips_cost]:
        yield (task, (cursor, end, end)), (lanes, clock._replace(costs_until=costs_until))


def _one_round(shared: Any, own: Any) -> Iterator[Any]:
    task, (position, _) = shared
    yield (task, (position, np.int32(1))), (*own[:2], np.ones(1, bool))
