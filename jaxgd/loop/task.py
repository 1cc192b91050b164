"""Everything that the lanes of one compiled loop share, and the plan that gives it its lanes."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import compiled, compiling_with, is_traced, xp
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tracing.jaxprs import calls_out, effort
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import shapes
from jaxgd.loop.schedule import Schedule
from jaxgd.problem.call import Call
from jaxgd.problem.data.base import Data, Inputs
from jaxgd.problem.objective import BoundCost, Named, Objective
from jaxgd.problem.start import Start
from jaxgd.solvers.base import Method, Solver
from jaxgd.verdicts.status import Criteria

# Of a run to convergence, for judging what is worth its overhead.
_USUAL_STEPS, _USUAL_SECOND_ORDER_STEPS = 1000, 8


class Kernel:
    """A faster way to evaluate the cost or to repeat the step. Each is a pytree dataclass."""

    def repeater(self) -> Callable[..., Any] | None:
        """A stand-in for `stepping.repeat`, without its first two arguments."""

    def for_batch(self, lanes: int) -> "Kernel | None":
        """A sweep's batch shrinks as its lanes finish."""
        return self

    def fused(self, cost: Staged, with_value: bool) -> Callable[..., Any] | None:
        """A stand-in for `cost`."""

    def whole_loop(self, inputs: Any) -> Any:
        """Under a transformation, a stand-in for `derivatives.whole_loop`."""
        raise NotImplementedError

    def values(self, unfused: int) -> int:
        """How many numbers a lane keeps in memory, where XLA would keep `unfused`."""
        return unfused


class HostKernel(Kernel):
    """It compiles the loop's functions itself, and runs them on NumPy arrays."""

    def advance(self, task: "Task", state: Any, until: Any, certified: Any) -> Any:
        """As `advance`. `certified`, if there is one, decides the candidates among some lanes."""
        raise NotImplementedError

    def run(self, function: Callable[[Any, Any], Any], shared: Any, own: Any) -> Any:
        """As `over_lanes`."""
        raise NotImplementedError

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """For `compiling_with`."""


@pytree
class Task:
    objective: Objective
    data: Data
    solver: Solver
    schedule: Schedule
    criteria: Criteria
    block_operations: float = static()  # these as in `Tuning`
    parallel_certificate_values: float = static()
    unbatched: tuple[float, float] = static()  # and its `unbatched_operations` and reuse
    kernel: Kernel | None = None

    @property
    def skips_cost(self) -> bool:
        """Whether most steps can do without the cost's value."""
        return not (self.criteria.noisy or self.solver.needs_value)

    @property
    def operations(self) -> int:
        """Roughly, in one step of one lane."""
        return 3 * effort(self.objective.step_cost.program).operations + self.solver.operations

    @property
    def is_heavy(self) -> bool:
        """Whether XLA steps its lanes sooner one after another than vmapped."""
        shared = jax.tree.leaves((self.data.step_shapes(), self.objective.step_cost.constants))
        fewest, reuse = self.unbatched
        least = max(fewest, reuse * sum(leaf.size for leaf in shared))
        return self.kernel is None and self.operations >= least

    @property
    def values(self) -> int:
        """Roughly how many numbers the cost keeps in memory, for one lane."""
        values = effort(self.objective.step_cost.program).values
        if self.on_host:
            return 0  # each thread works in memory of its own
        if self.kernel is None or self.criteria.converges or self.objective.step_cost.result[1]:
            return values  # the certificate and the metrics are XLA's
        return self.kernel.values(values)

    @property
    def on_host(self) -> HostKernel | None:
        return self.kernel if isinstance(self.kernel, HostKernel) else None

    def compiling(self) -> Any:
        return compiling_with(self.on_host and self.on_host.call)

    @property
    def jaxprs(self) -> list[Any]:
        """Of the user's functions."""
        own = dataclasses.replace(self.objective, cost=self.objective.step_cost), self.solver
        leaves = jax.tree.leaves(own, is_leaf=lambda node: isinstance(node, Staged))
        return [leaf.program.jaxpr for leaf in leaves if isinstance(leaf, Staged)]

    @property
    def calls_out(self) -> bool:
        return any(map(calls_out, self.jaxprs))

    @property
    def for_certificates(self) -> tuple[Objective, Data, Any, Any, Any]:
        """All that they need. Without the solver, one compiled certificate serves any."""
        limits = self.criteria.tol, self.schedule.last, np.int32(self.criteria.stall_steps)
        return self.objective, self.data, *limits

    def cost(self, lane: Inputs, step: Any = 0, model_state: Any = None) -> BoundCost:
        """On all the rows."""
        whole, named = self.data.whole(lane.index), self._named(step, model_state)
        return self.objective.on_all(whole, lane.settings, step, named)

    def cost_at(
        self, lane: Inputs, cursor: Any, step: Any, model_state: Any, with_value: bool = True
    ) -> BoundCost:
        """As this step sees it."""
        fused = self.kernel and self.kernel.fused(self.objective.step_cost, with_value)
        batch, named = self.data.at(lane.index, cursor, step), self._named(step, model_state)
        return self.objective.on_batch(batch, lane.settings, step, named, fused)

    def comparable_cost(self, params: Any, model_state: Any, lane: Inputs) -> jax.Array:
        """The cost on the same rows, with the same key and `step`, whenever it is asked for."""
        last = self.schedule.last
        if not (self.data.is_sampled and self.criteria.skips_bad_batches):
            return self.cost(lane, last, model_state).value(params)
        rest = lane.settings, last, self._named(last, model_state)
        costs = self.data.map_batches(
            lambda batch: self.objective.on_batch(batch, *rest).value(params), lane.index
        )
        return jnp.mean(costs, where=jnp.isfinite(costs))

    def _named(self, step: Any, model_state: Any) -> Named:
        """In the steps that try a run's stability after its end, `step` stays at the last."""
        held = xp.minimum(step, self.schedule.last) if self.objective.takes_step else None
        return Named(held, None, model_state)


def over_lanes(function: Callable[[Any, Any], Any], shared: tuple[Any, Any], own: Any) -> Any:
    """`function(shared, own)`, compiled. `shared` begins with a task, and `own` has a lane axis."""
    if shared[0].on_host and not is_traced((shared, own)):
        return shared[0].on_host.run(function, shared, own)
    return _called(function, shared, own)


_called = compiled(lambda function, *args: function(*args), 1)


def cost_to_stage_on(
    objective: Objective, data: Data, inputs: Inputs, named: Named | None = None
) -> BoundCost:
    settings = shapes(inputs.settings, drop=1)
    return objective.on_batch(data.step_shapes(), settings, np.int32(0), named)


@dataclass(frozen=True)
class Plan:
    """A task and the lanes that share it, on the host."""

    task: Task
    start: Start
    inputs: Inputs
    lanes: np.ndarray  # their numbers in the run
    call: Call
    method: Method
    solver_name: str
    traced: bool  # the call is inside a JAX transformation
    fast_paths: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        return "+".join(self.fast_paths) or "loop"

    @property
    def first_step(self) -> int:
        return self.call.first_step

    @property
    def last_step(self) -> int:
        return int(self.task.schedule.last)

    @property
    def likely_steps(self) -> int:
        length = self.last_step - self.first_step
        usual = _USUAL_SECOND_ORDER_STEPS if self.task.solver.is_second_order else _USUAL_STEPS
        return min(length, usual) if self.task.criteria.converges else length

    def position(self, step: int) -> tuple[Any, Any]:
        """A step, and its place in the data."""
        return np.int32(step), self.task.data.position(step)

    @property
    def ends(self) -> tuple[Any, Any]:
        return self.position(self.first_step), self.position(self.last_step)

    def ending_at(self, step: int) -> "Plan":
        """As if its budget had ended there."""
        schedule = dataclasses.replace(self.task.schedule, last=np.int32(step))
        return dataclasses.replace(self, task=dataclasses.replace(self.task, schedule=schedule))

    def on_path(self, name: str, **parts: Any) -> "Plan":
        """With a fast path, which replaces these parts of the task."""
        task = dataclasses.replace(self.task, **parts)
        return dataclasses.replace(self, task=task, fast_paths=(*self.fast_paths, name))
