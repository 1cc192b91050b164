"""The fused kernel that a task runs on, if any. Pallas is imported only when one is traced."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxgd.core.jaxprs import effort
from jaxgd.core.staging import Staged
from jaxgd.descent.problem import Problem

WHOLE_LOOP, ONE_PASS, MANY_LANES = "whole_loop", "one_pass", "many_lanes"
FEWEST_LANES = 16  # for `many_lanes`, which takes as long for one as for 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Kernel:
    name: str = field(metadata={"static": True})
    form: Any = field(default=None, metadata={"static": True})  # the cost's, as a linear model
    halves: Any = None  # X, as the tensor cores take it

    def suits(self, lanes: int) -> bool:
        """A sweep's batch shrinks as its lanes finish."""
        return self.name != MANY_LANES or lanes >= FEWEST_LANES

    def values(self, unfused: int) -> int:
        """How many numbers a lane keeps in memory, where XLA would keep `unfused`."""
        if self.name != MANY_LANES:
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
        from jaxgd.kernels import many_lanes, one_pass

        form = self.kernel.form
        row, X = form.row if self.with_value else form.row.lossless, form.matrix(self.cost, *args)
        if self.kernel.name == ONE_PASS:
            sums = functools.partial(one_pass.sums, row, X)
        else:
            sums = functools.partial(many_lanes.sums, row, len(X), self.kernel.halves)
        return form(self.cost, sums, *args)
