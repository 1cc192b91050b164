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
from jaxgd.runtime.hardware.processes import fetch
from jaxgd.runtime.lanes import pruning
from jaxgd.runtime.lanes.pool import Pool
from jaxgd.runtime.lanes.sizes import cut, pool_size


@dataclasses.dataclass
class Run:
    """It holds the work so far whenever it yields, and wherever Ctrl-C stops it."""

    plans: list[Plan]
    layouts: list[Layout]  # one for each
    grid: Grid
    finish: Callable[[Plan, Part], Part]  # the caller's last word on some lanes
    ended: list[Part]
    pools: list[Pool] = dataclasses.field(default_factory=list)  # of the other lanes
    rung: int = 0  # of pruning

    def __iter__(self) -> Iterator[tuple[float, str]]:
        """Runs to the end. After each chunk, it yields the share that is done and a few words."""
        taken = self.taken()
        for i, plan in enumerate(self.plans):
            left = np.flatnonzero(~taken[plan.lanes])
            self.pools += [self.pool(i, rows) for rows in cut(left, self.sizes[i])]
        done = np.zeros(len(self.pools))

        def advance(i: int, pool: Pool, share: float) -> Iterator[tuple[float, str]]:
            for _ in pool.run(step_at(share, pool.plan.first_step, pool.plan.last_step)):
                done[i], step = pool.share_done, max((b.step for b in pool.live), default=0)
                part = f" in part {i + 1} of {len(done)}" * (len(done) > 1)
                yield done.mean(), f"step {step:,}{part}"

        for share in self.plans[0].call.pauses[self.rung :] if self.pools else ():
            standings = np.zeros(self.grid.lanes), np.zeros(self.grid.lanes, bool)
            for i, pool in enumerate(self.pools):
                yield from advance(i, pool, share)
                pruning.note_standings(pool, *standings)
                if len(self.pools) > 1:
                    pool.offload()
            self.rung += 1
            setting = ranking.setting_numbers(self.grid)
            pruning.prune(self.pools, self.rung, setting, *standings)
        for i in range(len(done)):
            yield from advance(i, self.pools[0], 1)
            self.ended.append(self._part(self.pools[0], halt=False, evaluate=True))
            del self.pools[0]

    def parts(self, evaluate: bool = True) -> list[Part]:
        """The result if the run stopped here. A sweep's pools that have not begun are left out."""
        if not self.pools:
            return self.ended
        ended, single = self._mask(self.ended), not self.grid.shape
        going = [p for p in self.pools if (p.begun or single) and not ended[p.lanes[0]]]
        return [*self.ended, *(self._part(pool, True, evaluate) for pool in going)]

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

    def _part(self, pool: Pool, halt: bool, evaluate: bool) -> Part:
        pool.begin()
        lanes, real = pool.gathered(halt), np.searchsorted(pool.rows, pool.rows[-1]) + 1
        outcome, final = pool.conclude(lanes, np.arange(real), evaluate)
        if self.grid.shape or pool.layout.mesh is not None:  # or else it stays on its device
            outcome = fetch(outcome)
        buffers = take(fetch(lanes.history), slice(real))
        part = part_of(pool.plan, pool.lanes[:real], outcome, buffers, final)
        return self.finish(pool.plan, part)
