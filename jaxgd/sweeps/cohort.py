"""Lanes that run together. Those that finish leave the batch, and the rest are dealt out anew."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.descent.checkpoints import records
from jaxgd.descent.checkpoints.folder import Record
from jaxgd.descent.planning.plan import Plan
from jaxgd.descent.runtime.driver import Chunk, Driver
from jaxgd.descent.runtime.hosts import fetch
from jaxgd.descent.runtime.threads import side_by_side
from jaxgd.descent.status import RUNNING, Status, healthy
from jaxgd.descent.stepping.loop import State
from jaxgd.descent.stepping.outcome import Outcome
from jaxgd.sweeps.cores import share
from jaxgd.sweeps.pieces import cut

# A smaller batch is a new compile, so it has to save at least this many operations in each step.
_WORTH_A_COMPILE = {"cpu": 2e5, "gpu": 2e8}
_SHORT_RUN = 5000  # steps; in a shorter run, each has to save that much more
_SINGLY_UP_TO = 8  # on a CPU, a batch this small is slower than its lanes one after another


class Batch(NamedTuple):
    rows: np.ndarray  # which of the cohort's lanes; one past the last is padding, which never runs
    chunk: Chunk


class Cohort:
    """One piece of a plan, from its first step to its verdicts."""

    def __init__(
        self, plan: Plan, driver: Driver, lanes: np.ndarray, most: int, saved: Record | None = None
    ) -> None:
        """The devices have room for `most` lanes. Only a saved cohort can have more."""
        task, settings = driver.task, {name: v[lanes] for name, v in plan.settings.items()}
        if task.batches and len(task.batches.seeds) > len(lanes):
            batches = dataclasses.replace(task.batches, seeds=driver.layout.put(settings["seed"]))
            driver = dataclasses.replace(driver, task=dataclasses.replace(task, batches=batches))
            settings["stream"] = np.arange(len(lanes), dtype=np.int32)
        largest, in_turns = share(plan, driver, len(lanes))
        driver = dataclasses.replace(driver, in_turns=in_turns)
        width = driver.layout.width
        self.largest = min(most, width * math.ceil(largest / width))  # of the batches
        self.plan, self.driver, self.size, self.most = plan, driver, len(lanes), most
        self.parked: Any = None  # all lanes and their history, on the host, once any has left
        beginning = plan.start.of_lanes(lanes), settings, plan.place
        if saved is None:
            self.live = [Batch(np.arange(len(lanes)), driver.begin(*beginning))]
            if self.largest < self.size:  # neighbours in a grid end together, so part them
                self._deal(0, self.largest, np.random.default_rng(0).permutation(self.size))
        else:
            self._restore(saved, driver.blank(*beginning))

    def run(self, until: int, report: Callable[[float], None]) -> None:
        """Takes every running lane to step `until`, and reports the share of work that is done."""
        while due := [i for i, batch in enumerate(self.live) if batch.chunk.is_due(until)]:
            due = due if self.driver.layout.on_one_cpu and self.size <= self.most else due[:1]
            rows, chunks = zip(*(self.live[i] for i in due), strict=True)
            for moved in self.driver.rounds(chunks, until, [self._smaller(len(r)) for r in rows]):
                for i, batch in reversed([*zip(due, map(Batch, rows, moved), strict=True)]):
                    self.live[i] = batch
                    self._shrink(i)  # if it does, this was the last round
                report(self._share_done())
            if self.size > self.most:
                self.offload()

    def _share_done(self) -> float:
        first, last = self.plan.first_step, self.plan.last_step
        left = sum((last - chunk.step) * int(chunk.running.sum()) for _, chunk in self.live)
        return 1 - left / max(1, self.size * (last - first))

    def _smaller(self, size: int) -> int:
        """The next batch size down, or zero if that would not pay."""
        if self.driver.in_turns:
            return 0
        width = self.driver.layout.width
        each = size // width
        smaller = 2 ** ((each - 1).bit_length() - 1) if each > 1 else 0
        smaller //= 2 if smaller > 0.75 * each else 1
        worth = _WORTH_A_COMPILE.get(jax.default_backend(), 2e8)
        worth *= max(1, _SHORT_RUN / max(1, self.plan.last_step - self.plan.first_step))
        return smaller * width if (each - smaller) * self.driver.task.operations >= worth else 0

    def _shrink(self, i: int) -> None:
        """Replaces a batch by the smallest that holds its running lanes."""
        rows, chunk = self.live[i]
        size, running, width = len(rows), int(chunk.running.sum()), self.driver.layout.width
        while 0 < running <= self._smaller(size):
            size = self._smaller(size)
        if size < len(rows) or (not running and self.parked is not None):
            # Lanes that converge also end at different steps, so going singly pays sooner.
            most = _SINGLY_UP_TO * width * (2 if self.driver.task.converges else 1)
            singly = size <= most and jax.default_backend() == "cpu"
            self._deal(i, width if singly else size)

    def _deal(self, i: int, size: int, order: np.ndarray | None = None) -> None:
        """Replaces a batch by as many of `size` as its running lanes need. Others fill them up."""
        rows, chunk = self.live[i]
        state = fetch(chunk.state)
        self._park(rows, state)
        order = np.argsort(~chunk.running, kind="stable") if order is None else order
        places = np.arange(size * math.ceil(chunk.running.sum() / size))
        taken, spare = order[np.minimum(places, len(order) - 1)], places >= len(order)
        rows, status = np.where(spare, self.size, rows[taken]), state.lanes.status[taken]
        status = np.where(spare, np.int32(Status.PRUNED), status)
        self.live[i : i + 1] = [
            Batch(rows[part], Chunk.of(_take(state, taken[part]).with_status(status[part])))
            for part in places.reshape(-1, size)
        ]

    def _park(self, rows: np.ndarray, state: State) -> None:
        some = fetch((state.lanes, state.history))
        if self.parked is None:  # then this is the first batch, which has every lane in order
            self.parked = jax.tree.map(np.array, some)
            return
        real = rows < self.size
        for whole, part in zip(*map(jax.tree.leaves, (self.parked, some)), strict=True):
            whole[rows[real]] = part[real]

    def conclude(
        self, halt: bool = False, evaluate: bool = True
    ) -> tuple[Outcome, dict[str, np.ndarray]]:
        """Every lane as of its last check, or with `halt` as if it had ended here."""
        states = (self.driver.halted(chunk) if halt else chunk.state for _, chunk in self.live)
        if self.parked is None:
            state = next(states)
            return self.driver.finish(state.lanes, evaluate, self.plan.end), fetch(state.history)
        for (rows, _), state in zip(self.live, states, strict=True):
            self._park(rows, state)
        return self._finish(np.arange(self.size), evaluate), self.parked[1]

    def standings(self) -> tuple[np.ndarray, np.ndarray]:
        """For each lane: its score or else its cost, and whether it is running or healthy."""
        values, sound = np.zeros(self.size), np.zeros(self.size, bool)
        if self.parked is None:
            rows, lanes = np.arange(self.size), self.live[0].chunk.state.lanes
            outcome = self.driver.finish(lanes, True, self.plan.end)
        else:
            for batch in self.live:
                self._park(batch.rows, batch.chunk.state)
            rows = np.flatnonzero(_sound(self.parked[0].status))  # the others need no score
            if not rows.size:
                return values, sound
            outcome = self._finish(rows, evaluate=True)
        values[rows] = outcome.cost if outcome.score is None else outcome.score
        sound[rows] = _sound(outcome.status)
        return values, sound

    def _finish(self, rows: np.ndarray, evaluate: bool) -> Outcome:
        """The outcome of some parked lanes."""

        def finish(part: np.ndarray) -> Outcome:
            return self.driver.finish(_rows(self.parked[0], part), evaluate, self.plan.end)

        parts = list(cut(rows, self.largest))
        with side_by_side(min(self.driver.threads, len(parts))) as spread:
            outcomes = list(spread(finish, parts))
        return jax.tree.map(lambda *all: np.concatenate(all)[: len(rows)], *outcomes)

    def prune(self, losers: np.ndarray) -> None:
        """Stops the running lanes among those that the mask selects."""
        for i in reversed(range(len(self.live))):
            rows, chunk = self.live[i]
            stops = chunk.running & losers.take(rows, mode="clip")
            status = np.where(stops, np.int32(Status.PRUNED), fetch(chunk.state.lanes.status))
            self.live[i] = Batch(rows, Chunk.of(chunk.state.with_status(status)))
            self._shrink(i)

    def offload(self) -> None:
        """Frees the devices for other lanes."""
        self.live = [Batch(rows, c._replace(state=fetch(c.state))) for rows, c in self.live]

    def saved(self) -> Record:
        live = [{"rows": rows, "state": records.of_loop(fetch(c.state))} for rows, c in self.live]
        return {"live": live, "parked": self.parked and records.of_loop(self.parked)}

    def _restore(self, saved: Record, blank: State) -> None:
        if saved["parked"]:
            parked = records.as_loop(saved["parked"], (blank.lanes, blank.history))
            self.parked = jax.tree.map(np.array, parked)
        self.live = [
            Batch(batch["rows"], Chunk.of(records.as_loop(batch["state"], blank)))
            for batch in saved["live"]
        ]
        width = self.driver.layout.width
        for i in reversed(range(len(self.live))):  # on the same devices, none of this does anything
            size = len(self.live[i].rows)
            if size % width or size > self.largest:
                self._deal(i, min(self.largest, width * math.ceil(size / width)))
        for i in reversed(range(len(self.live))):
            self._shrink(i)


def _sound(status: np.ndarray) -> np.ndarray:
    return (status == RUNNING) | healthy(status)


def _rows(tree: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _take(state: State, rows: np.ndarray) -> State:
    return state._make((*_rows(state[:3], rows), state.window, state.clock))
