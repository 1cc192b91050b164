"""Lanes that run together on the device. Those that finish leave the batch."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.core.jaxprs import effort
from jaxgd.descent import driver
from jaxgd.descent.loop import State
from jaxgd.descent.outcome import Outcome
from jaxgd.descent.plan import Plan
from jaxgd.descent.status import RUNNING, Status

_HOST_BYTES = 2**30
# A smaller batch is a new compile, so it has to save at least this many operations in each step.
_WORTH_A_COMPILE = {"cpu": 2e5, "gpu": 2e8}
_SINGLY_UP_TO = 8  # on a CPU, a batch this small is slower than its lanes one after another


def pieces(plan: Plan) -> Iterator[np.ndarray]:
    """The plan's lanes, in pieces that fit in memory. The last is padded to share a compile."""
    lanes = len(plan.settings["seed"])
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 4 * _HOST_BYTES) // 4
    count = math.ceil(lanes / max(1, limit // _bytes_per_lane(plan)))
    size = math.ceil(lanes / count)
    for first in range(0, lanes, size):
        yield np.minimum(np.arange(first, first + size), lanes - 1)


def _bytes_per_lane(plan: Plan) -> int:
    task, like = plan.task, plan.start.like

    def count(tree: Any) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))

    carried = 4 * (3 * count(like) + count(task.optimizer.init.result)) + 64
    entries = count((task.problem.cost.result, task.record and task.record.result))
    working = effort((task.batch_cost or task.problem.cost).program).values
    working += effort(task.record.program).values if task.record else 0
    if task.batches and len(task.batches.seeds) > 1:
        working += 4 * task.batches.epochs * task.batches.rows * (not task.batches.replace)
        working += count(task.problem.data) * task.batches.size // task.batches.rows
    width = jax.dtypes.canonicalize_dtype(float).itemsize
    return width * (carried + 2 * entries * len(plan.marks) + working)


class Batch(NamedTuple):
    rows: np.ndarray  # which of the cohort's lanes
    state: State
    step: int


class Cohort:
    """One piece of a plan, from its first step to its verdicts."""

    def __init__(self, plan: Plan, lanes: np.ndarray) -> None:
        task, settings = plan.task, {name: v[lanes] for name, v in plan.settings.items()}
        if task.batches and len(task.batches.seeds) > len(lanes):
            batches = dataclasses.replace(task.batches, seeds=settings["seed"])
            task = dataclasses.replace(task, batches=batches)
            settings["stream"] = np.arange(len(lanes), dtype=np.int32)
        self.plan, self.task = plan, jax.device_put(task)
        state = driver.begin(self.task, plan.start.of_lanes(lanes), settings, plan.place)
        self.live = [Batch(np.arange(len(lanes)), state, plan.first_step)]
        self.parked: Any = None  # all lanes and their history, on the host, once any has left
        self.size = len(lanes)

    def run(self, until: int, report: Callable[[float], None]) -> None:
        """Takes every running lane to step `until`, and reports the share of work that is done."""
        while due := [i for i, batch in enumerate(self.live) if self._is_due(batch, until)]:
            i = due[0]
            rows, state, step = self.live[i]
            smaller = self._smaller(len(rows))
            for state, step, running in driver.chunks(self.task, state, step, until, smaller):  # noqa: B020
                self.live[i] = Batch(rows, state, step)
                report(self._share_done(i, int(running.sum())))
            self._shrink(i)

    def _is_due(self, batch: Batch, until: int) -> bool:
        unchecked = batch.step < until or batch.step == int(batch.state.clock.stop)
        return unchecked and bool(_running(batch).any())

    def _share_done(self, current: int, running: int) -> float:
        left = sum(
            (self.plan.last_step - batch.step) * (running if i == current else len(batch.rows))
            for i, batch in enumerate(self.live)
        )
        return 1 - left / max(1, self.size * (self.plan.last_step - self.plan.first_step))

    def _smaller(self, size: int) -> int:
        """The next batch size down, or zero if that would not pay."""
        smaller = 2 ** ((size - 1).bit_length() - 1) if size > 1 else 0
        smaller //= 2 if smaller > 0.75 * size else 1
        worth = _WORTH_A_COMPILE.get(jax.default_backend(), 2e8)
        return smaller if (size - smaller) * self.task.operations >= worth else 0

    def _shrink(self, i: int) -> None:
        """Replaces a batch by the smallest that holds its running lanes."""
        rows, state, step = batch = self.live[i]
        running = _running(batch)
        size = len(rows)
        while 0 < running.sum() <= self._smaller(size):
            size = self._smaller(size)
        if size == len(rows) and (running.any() or size == self.size):
            return
        self.parked = self.snapshot()
        order = np.argsort(~running, kind="stable")
        singly = size <= _SINGLY_UP_TO and jax.default_backend() == "cpu"
        parts = order[: running.sum(), None] if singly or not running.any() else [order[:size]]
        self.live[i : i + 1] = [Batch(rows[part], _take(state, part), step) for part in parts]

    def snapshot(self) -> Any:
        """Every lane as of its last check, and the history."""
        if self.parked is None:
            return self.live[0].state.lanes, self.live[0].state.history
        whole = self.parked = jax.tree.map(_writable, self.parked)
        for rows, state, _ in self.live:
            for all_lanes, some in zip(
                *map(jax.tree.leaves, (whole, (state.lanes, state.history))), strict=True
            ):
                all_lanes[rows] = some
        return whole

    def conclude(self) -> tuple[Outcome, dict[str, np.ndarray]]:
        lanes, history = self.snapshot()
        return jax.device_get((driver.finish(self.task, lanes), history))

    def prune(self, losers: np.ndarray) -> None:
        """Stops the running lanes among those that the mask selects."""
        for i in reversed(range(len(self.live))):
            rows, state, step = batch = self.live[i]
            status = np.where(losers[rows] & _running(batch), Status.PRUNED, state.lanes.status)
            lanes = state.lanes._replace(status=status.astype(np.int32))
            self.live[i] = Batch(rows, state._replace(lanes=lanes), step)
            self._shrink(i)

    def offload(self) -> None:
        """Frees the device for another cohort."""
        self.live = [batch._replace(state=jax.device_get(batch.state)) for batch in self.live]

    def halt(self) -> None:
        self.live = [
            batch._replace(state=driver.halted(self.task, batch.state)) for batch in self.live
        ]


def _running(batch: Batch) -> np.ndarray:
    return np.asarray(batch.state.lanes.status) == RUNNING


def _writable(leaf: Any) -> np.ndarray:
    return np.require(leaf, requirements="W")


def _take(state: State, rows: np.ndarray) -> State:
    lanes, now, history = jax.tree.map(lambda leaf: np.asarray(leaf)[rows], state[:3])
    return State(lanes, now, history, state.window, state.clock)
