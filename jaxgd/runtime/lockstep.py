"""Keeps a run's pools at the same step, as a stream and a callback need."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxgd.loop.task import Plan
from jaxgd.problem.call import Call
from jaxgd.problem.data.base import NEVER
from jaxgd.problem.settings.grid import Grid
from jaxgd.results.fit import RunError
from jaxgd.results.report import Report, is_truth_value, report_of
from jaxgd.runtime.feed import Feed
from jaxgd.runtime.hardware.processes import Processes
from jaxgd.runtime.lanes.pool import Pool
from jaxgd.runtime.lanes.sizes import fit_together


@dataclasses.dataclass
class Lockstep:
    feed: Feed | None
    callback: Callable[[Report], Any] | None
    grid: Grid
    processes: Processes
    stopped: bool = False  # by the callback
    fault: RunError | None = None
    reported: int = -1  # the last step that the callback has had

    @property
    def goes_on(self) -> bool:
        return not self.stopped and self.fault is None

    def run(self, goals: dict[Pool, int], arrived: Callable[[Pool], None]) -> Iterator[Pool]:
        """Takes each pool to its goal, and then tells `arrived`. Yields after each chunk."""
        crowded = not fit_together((pool.plan, pool.layout, pool.size) for pool in goals)
        going, self.reported = list(goals), -1
        while self.goes_on:
            for pool in [pool for pool in going if not pool.is_due(goals[pool])]:
                going.remove(pool)
                arrived(pool)
            if not going:
                return
            step = min(pool.step for pool in going)
            reach = self._reach(step, going)
            if self.fault is not None:
                return
            until = min(reach, *(self._next_report(pool) for pool in going))
            moving = [pool for pool in going if pool.step <= until]
            for pool in moving:
                pool.begin()
                if self.feed:
                    pool.executor.with_data(self.feed.current(reach, pool.plan.last_step))
                if crowded and len(going) > 1:
                    pool.offload()
            for pool in moving:
                # The last chunk is held back, so that no save comes before its step's report.
                for _ in pool.run(min(until, goals[pool])):
                    if pool.is_due(min(until, goals[pool])):
                        yield pool
                if crowded and len(going) > 1:
                    pool.offload()
            self._report(until, [pool for pool in moving if goals[pool] >= until])
            if self.goes_on:
                yield moving[-1]

    def show_recent(self, pool: Pool) -> None:
        """Gives a pool the batches on which its lanes are to be judged."""
        if self.feed:
            pool.executor.with_data(self.feed.recent(pool.step, pool.plan.first_step))

    def _reach(self, step: int, pools: Sequence[Pool]) -> int:
        if self.feed is None:
            return int(NEVER)
        reach, fault = self.feed.reach(step), self.feed.fault(step)
        if not any(pool.plan.last_step > step for pool in pools):
            fault = None
        self._agree(False, fault)
        return -int(self.processes.most(-reach)[0])

    def _next_report(self, pool: Pool) -> int:
        if self.callback is None:
            return int(NEVER)
        recorded = pool.plan.task.schedule.recorded
        is_pending = not pool.begun or any(batch.is_due(batch.step) for batch in pool.live)
        after = max(pool.step - is_pending, self.reported)
        return int(recorded[np.searchsorted(recorded, after, "right")])

    def _report(self, step: int, pools: Sequence[Pool]) -> None:
        if self.callback is None or step <= self.reported:
            return
        answer: Any = None
        self.reported, fault = step, None
        if not (parts := [part for pool in pools if (part := pool.entries_at(step))]):
            return
        report = report_of(step, parts, self.grid)
        try:
            answer = self.callback(report)
        except Exception as error:
            fault = RunError.of(f"The callback, at step {step:,},", error)
        is_flag = is_truth_value(answer)
        if is_flag and np.size(answer) != 1:
            fault = RunError(
                f"The callback returned {np.size(answer)} truth values at step {step:,}, and it "
                "ends all the lanes or none. Reduce them with .all() or .any()."
            )
        self._agree(fault is None and is_flag and bool(answer), fault)

    def _agree(self, stops: bool, fault: RunError | None) -> None:
        stopped, failed = self.processes.most(stops, fault is not None)
        self.stopped = bool(stopped) and not failed
        if failed:
            self.fault = fault or RunError("Another process failed, and its error gives the cause.")


@contextlib.contextmanager
def in_lockstep(
    call: Call, plans: Sequence[Plan], grid: Grid, processes: Processes
) -> Iterator[Lockstep | None]:
    """None for a call that has neither a stream nor a callback."""
    source, callback = call.stream, call.options.callback
    if source is None or not plans:
        yield callback and Lockstep(None, callback, grid, processes)
        return
    firsts, lasts = ({getattr(p, end) for p in plans} for end in ("first_step", "last_step"))
    if not source.can_seek and (firsts != {source.first_step} or (call.pauses and len(lasts) > 1)):
        raise ValueError(
            "These lanes begin or are pruned at different steps, so one pass over an iterable is "
            "not enough. Give jaxgd.stream a function of the step."
        )
    with contextlib.closing(Feed(source, min(firsts), max(lasts))) as feed:
        yield Lockstep(feed, callback, grid, processes)
