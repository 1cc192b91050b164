"""The one host driver. `minimize` is a run of one lane."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from jaxgd.core.vectors import take
from jaxgd.loop.schedule import step_at
from jaxgd.loop.task import Plan
from jaxgd.problem.settings.grid import Grid
from jaxgd.results import ranking
from jaxgd.results.parts import Part, part_of
from jaxgd.runtime.hardware.devices import Layout
from jaxgd.runtime.hardware.processes import fetch, prefetch
from jaxgd.runtime.lanes import pruning
from jaxgd.runtime.lanes.pool import Pool
from jaxgd.runtime.lanes.sizes import cut, pool_size
from jaxgd.runtime.lockstep import Lockstep
from jaxgd.verdicts.status import Status


@dataclasses.dataclass
class Run:
    """It holds the work so far whenever it yields, and wherever Ctrl-C stops it."""

    plans: list[Plan]
    layouts: list[Layout]  # one for each
    grid: Grid
    finish: Callable[[Plan, Part], Part]  # the caller's last word on some lanes
    ended: list[Part]
    lockstep: Lockstep | None = None  # or else the pools run one after another
    pools: list[Pool] = dataclasses.field(default_factory=list)  # of the other lanes
    rung: int = 0  # of pruning

    def __iter__(self) -> Iterator[tuple[float, str]]:
        """Runs to the end. After each chunk, it yields the share that is done and a few words."""
        taken = self.taken()
        for i, plan in enumerate(self.plans):
            left = np.flatnonzero(~taken[plan.lanes])
            self.pools += [self.pool(i, rows) for rows in cut(left, self.sizes[i])]
        count = len(self.pools)
        for pool in self._chunks():
            done = count - len(self.pools) + sum(pool.share_done for pool in self.pools)
            step = max((batch.step for batch in pool.live), default=0)
            number = count - len(self.pools) + self.pools.index(pool) + 1
            part = f" in part {number} of {count}" * (count > 1 and not self.lockstep)
            yield done / count, f"step {step:,}{part}"

    @property
    def is_finished(self) -> bool:
        """Once the iteration has ended. A callback or a stream can end it early."""
        return not self.lockstep or self.lockstep.goes_on

    @property
    def is_stopped(self) -> bool:
        return bool(self.lockstep and self.lockstep.stopped)

    def parts(self, evaluate: bool = True) -> list[Part]:
        """The result if the run stopped here. A sweep's pools that have not begun are left out."""
        if not self.pools:
            return self.ended
        ended, every = self._mask(self.ended), not self.grid.shape or not self.is_finished
        going = [p for p in self.pools if (p.begun or every) and not ended[p.lanes[0]]]
        halt = Status.COMPLETED if self.is_stopped else Status.MAX_STEPS
        return [*self.ended, *(self._part(pool, halt, evaluate) for pool in going)]

    def _chunks(self) -> Iterator[Pool]:
        for share in self.plans[0].call.pauses[self.rung :] if self.pools else ():
            standings = np.zeros(self.grid.lanes), np.zeros(self.grid.lanes, bool)
            yield from self._advance(share, functools.partial(self._note, standings))
            if not self.is_finished:
                return
            self.rung += 1
            setting = ranking.setting_numbers(self.grid)
            pruning.prune(self.pools, self.rung, setting, *standings)
        yield from self._advance(1, self._end)

    def _advance(self, share: float, arrived: Callable[[Pool], None]) -> Iterator[Pool]:
        """Takes each pool through this share of its steps, and then tells `arrived`."""
        goals = {p: step_at(share, p.plan.first_step, p.plan.last_step) for p in self.pools}
        if self.lockstep:
            yield from self.lockstep.run(goals, arrived)
        while goals and not self.lockstep:
            pool = next(iter(goals))
            yield from (pool for _ in pool.run(goals.pop(pool)))
            arrived(pool)

    def _note(self, standings: tuple[np.ndarray, np.ndarray], pool: Pool) -> None:
        if self.lockstep:
            self.lockstep.show_recent(pool)
        pool.offload()  # in one transfer, after which pruning has all that it needs on the host
        pruning.note_standings(pool, *standings)

    def _end(self, pool: Pool) -> None:
        self.ended.append(self._part(pool, halt=None, evaluate=True))
        self.pools.remove(pool)

    def pool(self, group: int, rows: np.ndarray) -> Pool:
        return Pool(self.plans[group], self.layouts[group], group, rows, self.sizes[group])

    def taken(self) -> np.ndarray:
        """A mask of the lanes that have ended or have a pool."""
        return self._mask([*self.ended, *self.pools])

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [*map(pool_size, self.plans, self.layouts)]

    def _mask(self, some: list[Part] | list[Part | Pool]) -> np.ndarray:
        mask = np.zeros(self.grid.lanes, bool)
        for each in some:
            mask[each.lanes] = True
        return mask

    def _part(self, pool: Pool, halt: Status | None, evaluate: bool) -> Part:
        pool.begin()
        lanes, real = pool.gathered(halt), pool.real
        if self.lockstep and evaluate:
            self.lockstep.show_recent(pool)
        last = pool.step if halt == Status.COMPLETED else None
        prefetch(lanes.history)  # so that it comes with the outcome
        # The parameters of a single run stay on their device.
        whole = bool(self.grid.shape) or pool.layout.mesh is not None or pool.parked is not None
        outcome, final = pool.conclude(lanes, np.arange(real), evaluate, last, whole)
        buffers = take(fetch(lanes.history), slice(real))
        part = part_of(pool.plan, pool.lanes[:real], outcome, buffers, final)
        return self.finish(pool.plan, part)
