"""Everything that the lanes of one compiled loop share."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.core.tracing.jaxprs import calls_out, effort
from jaxgd.core.tracing.staging import Staged
from jaxgd.descent.fastpaths.kernel import Kernel
from jaxgd.descent.planning.optimizers import Optimizer
from jaxgd.descent.stepping.batches import Batches, Window, gathered
from jaxgd.descent.stepping.problem import Problem, Settings


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    problem: Problem  # on all the data
    optimizer: Optimizer
    batch_cost: Staged | None  # the same cost, staged for a batch
    batches: Batches | None
    record: Staged | None  # (params, observed settings) -> {name: value}
    score: Staged | None  # (params, observed settings) -> scalar
    checks: Any  # the steps at which verdicts are given
    marks: Any  # the steps that the history keeps
    last: Any  # the step at which the budget ends
    patience: Any  # None without early stopping
    tol: Any  # None for a run of fixed length
    noisy: bool = field(metadata={"static": True})  # the cost differs from step to step
    every_step: bool = field(metadata={"static": True})  # early steps write the history as they go
    compensated: bool = field(metadata={"static": True})  # updates carry their rounding onward
    adaptive: bool = field(metadata={"static": True})  # an unstable learning rate is halved
    # Plain descent on a quadratic, which is stable just below a rate of 2 / the largest curvature.
    has_exact_limit: bool = field(metadata={"static": True})
    observed: tuple[str, ...] = field(metadata={"static": True})  # for the score and the records
    kernel: Kernel | None = None

    @property
    def converges(self) -> bool:
        return self.tol is not None

    @property
    def skips_cost(self) -> bool:
        """Whether most steps can do without the cost's value."""
        return not (self.noisy or self.optimizer.reads_value)

    @property
    def skips_bad_batches(self) -> bool:
        """Whether the optimizer may carry the run past a step whose cost is not finite."""
        return self.noisy and self.optimizer.checks_finite

    @property
    def step_cost(self) -> Staged:
        return self.batch_cost or self.problem.cost

    @property
    def operations(self) -> int:
        """Roughly, in one step of one lane."""
        cost, update = self.step_cost.program, self.optimizer.update.program
        return 3 * effort(cost).operations + effort(update).operations

    @property
    def values(self) -> int:
        """Roughly how many numbers the cost keeps in memory, for one lane."""
        values = effort(self.step_cost.program).values
        if self.kernel is None or self.converges or self.problem.cost.result[1]:
            return values  # the certificate and the metrics are XLA's
        return self.kernel.values(values)

    @property
    def calls_out(self) -> bool:
        leaves = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Staged))
        return any(calls_out(leaf.program.jaxpr) for leaf in leaves if isinstance(leaf, Staged))

    def observe(self, function: Staged | None, params: Any, settings: Settings) -> Any:
        """The score or the records, if there are any."""
        return function and function(params, {name: settings[name] for name in self.observed})

    def comparable_cost(self, params: Any, settings: Settings) -> jax.Array:
        """The cost on the same rows and with the same key, whenever it is asked for."""
        if self.batches is None or not self.skips_bad_batches:
            return self.problem.value(params, settings, self.last)
        count, size = max(1, self.batches.rows // self.batches.size), self.batches.size
        rows = (jnp.arange(count * size) % self.batches.rows).reshape(count, size)

        def cost(rows: jax.Array) -> jax.Array:
            batch = jax.tree.map(lambda leaf: gathered(leaf, rows), self.problem.data)
            problem = dataclasses.replace(self.problem, cost=self.batch_cost, data=batch)
            return problem.value(params, settings, self.last)

        costs = jax.lax.map(cost, rows)
        return jnp.mean(costs, where=jnp.isfinite(costs))

    def at(self, step: jax.Array, window: Window | None, settings: Settings) -> Problem:
        """The problem as this step sees it."""
        if self.batches is None:
            return self.problem
        batch = self.batches.take(self.problem.data, window, settings, step)
        return dataclasses.replace(self.problem, cost=self.batch_cost, data=batch)

    def fused(self, problem: Problem, with_value: bool = True) -> Problem:
        """The problem for `evaluate` alone, which a kernel may do faster."""
        return self.kernel.evaluating(problem, with_value) if self.kernel else problem


def each(function: Callable[..., Any], *lanes: Any) -> Any:
    """`function` on every lane. A lone lane is not vmapped, so that its branches stay branches."""
    if len(jax.tree.leaves(lanes)[0]) > 1:
        return jax.vmap(function)(*lanes)
    result = function(*jax.tree.map(lambda leaf: leaf[0], lanes))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)
