"""Runs the loop's functions on a batch of lanes: compiled whole, or partly in NumPy."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxgd.core.backend import bound
from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import size, take, updated
from jaxgd.loop.advance import advance, advance_and_certify
from jaxgd.loop.certification import certified, certified_by_kernel
from jaxgd.loop.ending.instability import ROUNDS, review
from jaxgd.loop.ending.outcome import LARGE_FIELDS, Outcome, conclude
from jaxgd.loop.state import Lanes, State, begin
from jaxgd.loop.task import Plan, Task, over_lanes
from jaxgd.problem.data.base import Data
from jaxgd.runtime.hardware.devices import BY_LANE, WHOLE, Layout
from jaxgd.runtime.hardware.processes import fetch
from jaxgd.runtime.lanes.sizes import cut
from jaxgd.verdicts.status import CANDIDATE, RUNNING, Status

# Every device keeps the same clock, so that lanes can move between devices after any chunk.
_STATE: Any = State._make((BY_LANE, WHOLE, WHOLE))
_CERTIFIED_AT_ONCE = 256  # by XLA, beside a SIMD kernel


class Batch(NamedTuple):
    """The lanes of one compiled call, and what the host knows of them."""

    rows: np.ndarray  # in their pool; one past the last is padding, which never runs
    state: State
    step: int
    stop: int
    running: np.ndarray  # a mask

    @classmethod
    def of(cls, rows: np.ndarray, state: State) -> "Batch":
        status, step, stop = fetch((state.lanes.status, state.clock.step, state.clock.stop))
        return cls(rows, state, int(step), int(stop), status == RUNNING)

    def is_due(self, until: int, fewest: int = 0) -> bool:
        return (self.step < until or self.step == self.stop) and self.running.sum() > fewest


class Executor:
    """For one pool. It chooses by sizes alone, so that a run repeats bit for bit."""

    def __init__(self, plan: Plan, rows: np.ndarray, layout: Layout) -> None:
        self.plan, self.layout = plan, layout
        data, inputs = plan.task.data.for_lanes(take(plan.inputs, rows))
        self.beginning = plan.start.of_lanes(rows), inputs, plan.position(plan.first_step)
        self.task = layout.keep(dataclasses.replace(plan.task, data=data), plan.call.cache)
        limits, parameters, kernel = tuning(), size(plan.start.like), bool(plan.task.on_host)
        costly = layout.mesh is None and plan.task.operations >= limits.host_operations
        costly &= len(rows) * parameters <= limits.host_parameters
        self.on_host, few = costly or kernel, kernel and len(rows) <= limits.host_certificate_lanes
        self.certifies_on_host = (
            costly or few
        ) and parameters <= limits.host_certificate_parameters
        self.certifies_in_kernel = kernel and parameters <= limits.simd_matrix_size
        schedule = plan.task.schedule
        few_stops = schedule.every_step or len(schedule.recorded) <= limits.host_stops
        self.checks_on_host = self.on_host and few_stops
        # For a number of lanes, how many steps last filled a chunk. Fewer lanes are no slower.
        self.paces: dict[int, int] = {}

    def begin(self) -> State:
        specs = WHOLE, BY_LANE if self.plan.start.by_lane else WHOLE, BY_LANE, WHOLE
        return self._call(begin, specs, _STATE, self.task, *self.beginning)

    def with_data(self, data: Data) -> None:
        """For a stream's next window."""
        placed = data if self.task.on_host else self.layout.keep(data, {})
        self.task = dataclasses.replace(self.task, data=placed)

    def ending_at(self, step: int) -> "Executor":
        """A copy that concludes as if the budget had ended at `step`."""
        other = copy.copy(self)
        other.plan = self.plan.ending_at(step)
        schedule = self.layout.keep(other.plan.task.schedule, {})
        other.task = dataclasses.replace(self.task, schedule=schedule)
        return other

    def advance(self, batch: Batch, until: int, fewest: int) -> Batch:
        """It may stop sooner, for a certificate."""
        state = self._advance(self.task, batch.state, until, fewest)
        moved = Batch.of(batch.rows, state)
        lanes = self._decided(state.lanes)  # whose status that has fetched
        return moved if lanes is state.lanes else Batch.of(batch.rows, state._replace(lanes=lanes))

    def halted(self, batch: Batch, verdict: Status) -> State:
        """Ends the lanes that are still running where they are, as if their budget had run out."""
        if not batch.running.any():
            return batch.state
        state, step, schedule = batch.state, np.int32(batch.step), self.task.schedule
        checks = self.layout.put(np.full(len(schedule.checks), step))
        here = dataclasses.replace(self.task, schedule=dataclasses.replace(schedule, checks=checks))
        state = self._advance(here, state._replace(clock=state.clock._replace(stop=step)), step, 0)
        status = fetch(state.lanes.status)
        return state.with_status(np.where(status < 0, np.int32(verdict), status))

    def conclude(self, lanes: Lanes, evaluate: bool, whole: bool) -> tuple[Outcome, dict[str, Any]]:
        """With the final values. Unless it is wanted `whole`, large fields stay where they are."""
        lanes = lanes._replace(current=None, history=None)
        function = bound(conclude, evaluate=evaluate)
        outcome, *rest = self._call(function, (WHOLE, BY_LANE), BY_LANE, self.task, lanes)
        large = {name: getattr(outcome, name) for name in LARGE_FIELDS if not whole}
        small, final, suspect = fetch((dataclasses.replace(outcome, **dict.fromkeys(large)), *rest))
        if suspect.any():
            suspects = self.layout.put((lanes.checked, lanes.inputs, suspect), BY_LANE)
            shared = self.task, self.layout.put((self.plan.position(self.plan.last_step), ROUNDS))
            program = _program(review, self.layout, (WHOLE, BY_LANE), BY_LANE)
            program = functools.partial(over_lanes, review) if self.task.on_host else program
            small = small.diverging(fetch(program(shared, suspects)[0]))
        return dataclasses.replace(small, **large), final

    def _advance(self, task: Task, state: State, until: Any, fewest: int) -> State:
        # A device goes on whatever becomes of its own lanes, to keep time with the others.
        limits = np.int32(until), np.int32(-1 if self.layout.spread else fewest)
        if kernel := task.on_host:
            # Where a run is halted, a candidate is not certified.
            with task.compiling():
                return kernel.advance(
                    task, state, until, self._decided if task is self.task else None
                )
        if self.checks_on_host:
            return advance(task, state, *limits)
        in_loop = self.layout.spread or tuning().certify_in_loop
        function = advance_and_certify if in_loop else advance
        if self.layout.mesh is not None:
            state = State(*map(self.layout.put, state, _STATE))
        program = _program(function, self.layout, (WHOLE, _STATE, WHOLE, WHOLE), _STATE)
        return program(task, state, *limits)

    def _decided(self, lanes: Lanes) -> Lanes:
        # Most minima need no probes, and the rest compiles sooner without them.
        for probes in (self.certifies_on_host, True) if self.task.criteria.converges else ():
            if not (fetch(lanes.status) == CANDIDATE).any():
                break
            lanes = self._certified(lanes, probes)
        return lanes

    def _certified(self, lanes: Lanes, probes: bool) -> Lanes:
        checked = lanes.checked._replace(state=None, compensation=None, trend=None)
        bare = lanes._replace(current=None, checked=checked, history=None)
        task, function = self.task.for_certificates, bound(certified, probes=probes)
        program = _program(function, self.layout, WHOLE, WHOLE)
        if self.certifies_on_host:
            found = function(task, fetch(bare))
        elif not self.task.on_host:
            found = program(task, self.layout.put(bare))
            found = fetch(found) if self.on_host else found
        elif self.certifies_in_kernel and not probes:
            found = self._in_kernel(bare)
        else:
            found, waiting = (bare.status, bare.monitor), np.flatnonzero(bare.status == CANDIDATE)
            for rows in cut(waiting, min(len(bare.status), _CERTIFIED_AT_ONCE)):
                some = take(bare, rows)
                some.status[1:][rows[1:] == rows[:-1]] = RUNNING  # the padding needs nothing
                real = np.unique(rows)
                found = updated(found, real, take(fetch(program(task, some)), slice(len(real))))
        return lanes._replace(status=found[0], monitor=found[1])

    def _in_kernel(self, lanes: Lanes) -> Any:
        rows, shared = np.flatnonzero(lanes.status == CANDIDATE), (self.task, None)
        if 2 * len(rows) > len(lanes.status):  # the others stay as they are
            return over_lanes(certified_by_kernel, shared, lanes)
        found = over_lanes(certified_by_kernel, shared, take(lanes, rows))
        return updated((lanes.status, lanes.monitor), rows, found)

    def _call(self, function: Callable[..., Any], specs: Any, result: Any, *args: Any) -> Any:
        """The first argument is on the devices already."""
        if self.on_host:
            with self.task.compiling():
                return function(args[0], *fetch(args[1:]))
        placed = map(self.layout.put, args[1:], specs[1:])
        return _program(function, self.layout, specs, result)(args[0], *placed)


@functools.cache
def _program(function: Callable[..., Any], layout: Layout, specs: Any, result: Any) -> Any:
    """`specs` and `result` say which of the arguments and results have a lane axis."""
    if layout.mesh is None:
        return jax.jit(function)
    if not layout.spread:
        return jax.jit(function, out_shardings=NamedSharding(layout.mesh, WHOLE))
    # Under a plain jit, the devices would agree on the loop's condition at every step.
    return jax.jit(
        jax.shard_map(function, mesh=layout.mesh, in_specs=specs, out_specs=result, check_vma=False)
    )
