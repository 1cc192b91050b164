"""Lanes that are in memory together. Those that end leave their batch, which then shrinks."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import take, updated
from jaxgd.loop.ending.outcome import LARGE_FIELDS, Outcome
from jaxgd.loop.state import Lanes, State
from jaxgd.loop.task import Plan
from jaxgd.results.report import StepEntries
from jaxgd.runtime.hardware.devices import Layout
from jaxgd.runtime.hardware.processes import fetch
from jaxgd.runtime.hardware.threads import side_by_side
from jaxgd.runtime.lanes.chunks import chunks
from jaxgd.runtime.lanes.executor import Batch, Executor
from jaxgd.runtime.lanes.sizes import cut, first_batch, smaller_batch, threads_for
from jaxgd.verdicts.status import Status


class Pool:
    def __init__(self, plan: Plan, layout: Layout, group: int, rows: np.ndarray, most: int) -> None:
        """`rows` are of the plan's lanes. Only a saved pool exceeds the `most` that fit."""
        self.plan, self.layout, self.group, self.rows, self.most = plan, layout, group, rows, most
        self.size, self.lanes = len(rows), plan.lanes[rows]
        largest = first_batch(plan, layout, self.size)
        self.largest = min(most, layout.width * math.ceil(largest / layout.width))
        self.live: list[Batch] = []
        self.parked: Any = None  # every lane, on the host, once any has left its batch
        self.begun = False

    @functools.cached_property
    def executor(self) -> Executor:
        return Executor(self.plan, self.rows, self.layout)

    def begin(self) -> None:
        if not self.begun:
            state, first = self.executor.begin(), self.plan.first_step
            self.live = [Batch(np.arange(self.size), state, first, first, np.ones(self.size, bool))]
            self.begun = True
            if self.largest < self.size:  # neighbours in a grid end together, so part them
                self._split(0, self.largest, np.random.default_rng(0).permutation(self.size))

    def restore(self, live: list[Batch], parked: Any) -> None:
        self.live, self.parked, self.begun = live, jax.tree.map(np.array, parked), True
        width = self.layout.width
        for i in reversed(range(len(live))):  # on the same devices, none of this does anything
            if (size := len(live[i].rows)) % width or size > self.largest:
                self._split(i, min(self.largest, width * math.ceil(size / width)))
        for i in reversed(range(len(self.live))):
            self._shrink(i)

    def run(self, until: int) -> Iterator[None]:
        """Takes every running lane to step `until`, and yields after each chunk."""
        self.begin()
        while due := [i for i, batch in enumerate(self.live) if batch.is_due(until)]:
            due = due if self.layout.on_one_cpu and self.size <= self.most else due[:1]
            batches = [self.live[i] for i in due]
            fewest = [self._smaller(len(batch.rows)) for batch in batches]
            for moved in chunks(self.executor, batches, until, fewest):
                for i, batch in reversed([*zip(due, moved, strict=True)]):
                    self.live[i] = batch
                    self._shrink(i)  # if it does, this was the last chunk
                yield
            if self.size > self.most:
                self.offload()

    @property
    def real(self) -> int:
        """How many of its rows are not padding."""
        return int(np.searchsorted(self.rows, self.rows[-1])) + 1

    @property
    def step(self) -> int:
        """Where its running lanes are, or else where the last of them ended."""
        if running := [batch.step for batch in self.live if batch.running.any()]:
            return min(running)
        if not self.begun:
            return self.plan.first_step
        return int(fetch(self.gathered().checked.step).max())

    def is_due(self, until: int) -> bool:
        return not self.begun or any(batch.is_due(until) for batch in self.live)

    @property
    def share_done(self) -> float:
        first, last = self.plan.first_step, self.plan.last_step
        left = sum((last - batch.step) * int(batch.running.sum()) for batch in self.live)
        return self.begun - left / max(1, self.size * (last - first))

    def prune(self, losers: np.ndarray) -> None:
        """Stops the running lanes among those that the mask selects."""
        for i, batch in reversed([*enumerate(self.live)]):
            stops = batch.running & losers.take(batch.rows, mode="clip")
            status = np.where(stops, np.int32(Status.PRUNED), fetch(batch.state.lanes.status))
            self.live[i] = Batch.of(batch.rows, batch.state.with_status(status))
            self._shrink(i)

    def offload(self) -> None:
        """Frees the devices for other lanes."""
        self.live = [batch._replace(state=fetch(batch.state)) for batch in self.live]

    def entries_at(self, step: int) -> StepEntries | None:
        """What the history has for `step`, which the lanes have just come to."""
        slots = np.flatnonzero(self.plan.task.schedule.recorded == step)
        if not (self.begun and slots.size):
            return None

        def read(lanes: Lanes) -> Any:
            now, columns = lanes.current or lanes.checked, _columns(lanes.history, int(slots[0]))
            return fetch((now.step, columns, lanes.inputs.settings.get("learning_rate")))

        found = read(self.parked or self.live[0].state.lanes)
        for batch in self.live if self.parked else ():
            real = batch.rows < self.size
            found = updated(found, batch.rows[real], take(read(batch.state.lanes), real))
        rows = np.flatnonzero(found[0][: self.real] >= step)
        return StepEntries(self.lanes[rows], *take(found[1:], rows)) if rows.size else None

    def gathered(self, halt: Status | None = None) -> Lanes:
        """Every lane as of its last check, or as if it had ended here with the verdict `halt`."""
        states = (b.state if halt is None else self.executor.halted(b, halt) for b in self.live)
        if self.parked is None:
            return next(states).lanes
        for batch, state in zip(self.live, states, strict=True):
            self._park(batch.rows, state)
        return self.parked

    def conclude(
        self,
        lanes: Lanes,
        rows: np.ndarray,
        evaluate: bool,
        last: int | None = None,
        whole: bool = False,
    ) -> tuple[Outcome, Any]:
        """The outcome and the final values of these `rows` of the `gathered` lanes.

        With `last`, they are judged as if the budget had ended there. `whole` is as for `Executor`.
        """
        executor = self.executor if last is None else self.executor.ending_at(last)
        if evaluate and self.plan.task.criteria.drifts:  # so the start is judged by today's cost
            first = fetch(executor.begin().lanes.checked.trend.first)
            checked = lanes.checked._replace(trend=lanes.checked.trend._replace(first=first))
            lanes = lanes._replace(checked=checked)
        if self.plan.task.on_host:  # its kernels take any number of lanes
            some = lanes if len(rows) == self.size else take(lanes._replace(history=None), rows)
            return executor.conclude(some, evaluate, whole)
        if self.parked is None:
            ending = executor.conclude(lanes, evaluate, whole)
            return ending if len(rows) == self.size else take(_on_host(ending, whole), rows)
        lanes, parts = lanes._replace(history=None), list(cut(rows, self.largest))

        def conclude(part: np.ndarray) -> Any:
            return _on_host(executor.conclude(take(lanes, part), evaluate, whole), whole)

        with side_by_side(min(threads_for(self.plan.task, self.layout), len(parts))) as spread:
            endings = [*spread(conclude, parts)]
        return jax.tree.map(lambda *all: np.concatenate(all)[: len(rows)], *endings)

    def _smaller(self, size: int) -> int:
        return smaller_batch(self.plan, self.layout.width, size)

    def _shrink(self, i: int) -> None:
        """Replaces a batch by the smallest that holds its running lanes."""
        batch, width = self.live[i], self.layout.width
        size, running = len(batch.rows), int(batch.running.sum())
        while 0 < running <= self._smaller(size):
            size = self._smaller(size)
        if size < len(batch.rows) or (not running and self.parked is not None):
            # Lanes that converge also end at different steps, so going singly pays sooner.
            most = tuning().unbatched_lanes * width * (1 + self.plan.task.criteria.converges)
            self._split(i, width if size <= most else size)

    def _split(self, i: int, size: int, order: np.ndarray | None = None) -> None:
        """Replaces a batch by as many of `size` as its running lanes need. Others fill them up."""
        batch, state = self.live[i], fetch(self.live[i].state)
        self._park(batch.rows, state)
        order = np.argsort(~batch.running, kind="stable") if order is None else order
        places = np.arange(size * math.ceil(batch.running.sum() / size))
        taken, spare = order[np.minimum(places, len(order) - 1)], places >= len(order)
        rows = np.where(spare, self.size, batch.rows[taken])
        status = np.where(spare, np.int32(Status.PRUNED), state.lanes.status[taken])
        lanes = take(state.lanes, taken)._replace(status=status)
        parts = [slice(first, first + size) for first in places[::size]]
        self.live[i : i + 1] = [Batch.of(rows[p], State(take(lanes, p), *state[1:])) for p in parts]

    def _park(self, rows: np.ndarray, state: State) -> None:
        some = fetch(state.lanes._replace(current=None))
        if self.parked is None:  # then this is the first batch, which has every lane in order
            self.parked = jax.tree.map(np.array, some)
            return
        real = rows < self.size
        for whole, part in zip(*map(jax.tree.leaves, (self.parked, some)), strict=True):
            whole[rows[real]] = part[real]


def _columns(history: dict[str, Any], slot: int) -> dict[str, Any]:
    """On a device, the rest of the history stays there."""
    on_device = isinstance(history["cost"], jax.Array)
    return _columns_on_device(history, slot) if on_device else take(history, (slice(None), slot))


_columns_on_device = jax.jit(lambda history, slot: take(history, (slice(None), slot)))


def _on_host(ending: tuple[Outcome, Any], whole: bool) -> tuple[Outcome, Any]:
    """Without the large fields that were left on the devices."""
    outcome, final = ending
    return ending if whole else (dataclasses.replace(outcome, **dict.fromkeys(LARGE_FIELDS)), final)
