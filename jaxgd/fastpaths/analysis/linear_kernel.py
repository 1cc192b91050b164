"""What the kernels for linear models share."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.staging import Program, Staged
from jaxgd.fastpaths.analysis.linear_form import LinearForm, Row, Sums, recognise
from jaxgd.loop.task import Kernel, Plan, Task
from jaxgd.problem.each import entries_in

DeviceOf = Callable[[Plan], Any]
"""The one device that a plan would run on, or None if there are several."""


@pytree
class LinearKernel(Kernel):
    form: LinearForm = static()

    def sums(self, row: Row, X: Any, *rest: Any) -> Sums:
        """Over the rows, as `LinearForm` asks for them."""
        raise NotImplementedError

    def fused(self, cost: Staged, with_value: bool) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            row = self.form.row if with_value else self.form.row.lossless
            sums = functools.partial(self.sums, row, self.form.matrix(cost, *args))
            return self.form(cost, sums, *args)

        return call

    def values(self, unfused: int) -> int:
        return effort(self.form.before).values + effort(self.form.after).values


def takes_a_kernel(task: Task) -> bool:
    return task.skips_cost and not task.calls_out


def form_of(plan: Plan) -> LinearForm | None:
    """The cost as a linear model's, on a matrix that all lanes share."""
    if plan.inputs.index is not None or entries_in(plan.task.data.arrays):
        return None
    cost, trees = plan.task.objective.cost, (plan.start.like, plan.task.data.arrays)
    return _form(cost.program, cost.first_argument, *(len(jax.tree.leaves(t)) for t in trees))


@functools.lru_cache(maxsize=256)
def _form(program: Program, first: int, parameters: int, data: int) -> LinearForm | None:
    try:
        return recognise(program, range(first, first + parameters), first + parameters + data)
    except UnsupportedError:
        return None
