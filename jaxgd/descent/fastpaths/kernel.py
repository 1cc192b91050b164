"""The fused kernel that a task runs on, if any. Pallas is imported only when one is traced."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.staging import Staged
from jaxgd.descent.stepping.problem import Problem

WHOLE_LOOP, ONE_PASS, MANY_LANES = "whole_loop", "one_pass", "many_lanes"
ROW_TILES = "row_tiles"
FEWEST_LANES = 16  # for `many_lanes`, which takes as long for one as for 64
_TILE_ENTRIES, _TILE_PREDICTIONS, _FEWEST_TILES = 2**20, 2**16, 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Kernel:
    name: str = field(metadata={"static": True})
    form: Any = field(default=None, metadata={"static": True})  # the cost's, as a linear model
    halves: Any = None  # X, as the tensor cores take it
    rows: int = field(default=0, metadata={"static": True})  # in a tile of `row_tiles`

    def for_batch(self, lanes: int) -> "Kernel | None":
        """A sweep's batch shrinks as its lanes finish."""
        if self.name == ROW_TILES:
            n, d = self.form.shape
            rows = max(16, min(_TILE_ENTRIES // d, _TILE_PREDICTIONS // lanes))
            return dataclasses.replace(self, rows=rows) if n >= _FEWEST_TILES * rows else None
        return self if self.name != MANY_LANES or lanes >= FEWEST_LANES else None

    def values(self, unfused: int) -> int:
        """How many numbers a lane keeps in memory, where XLA would keep `unfused`."""
        if self.name not in (MANY_LANES, ROW_TILES):
            return unfused
        return effort(self.form.before).values + effort(self.form.after).values

    def evaluating(self, problem: Problem, with_value: bool) -> Problem:
        """The problem with the kernel in its cost, which is then good for one derivative."""
        if self.name == WHOLE_LOOP:
            return problem
        cost: Any = _FusedCost(self, problem.cost, with_value)
        return dataclasses.replace(problem, cost=cost)


@dataclass(frozen=True)
class _FusedCost:
    kernel: Kernel
    cost: Staged
    with_value: bool

    @property
    def result(self) -> Any:
        return self.cost.result

    def __call__(self, *args: Any) -> Any:
        form = self.kernel.form
        row, X = form.row if self.with_value else form.row.lossless, form.matrix(self.cost, *args)
        if self.kernel.name == ROW_TILES:
            from jaxgd.kernels import row_tiles

            sums = functools.partial(row_tiles.sums, row, self.kernel.rows, X)
        elif self.kernel.name == ONE_PASS:
            from jaxgd.kernels import one_pass

            sums = functools.partial(one_pass.sums, row, X)
        else:
            from jaxgd.kernels import many_lanes

            sums = functools.partial(many_lanes.sums, row, len(X), self.kernel.halves)
        return form(self.cost, sums, *args)
