"""Decides where each GPU kernel runs. Pallas is imported only when one is traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.pytrees import pytree
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tuning import tuning
from jaxgd.fastpaths.analysis.linear_form import Row, Sums
from jaxgd.fastpaths.analysis.linear_kernel import DeviceOf, LinearKernel, form_of, takes_a_kernel
from jaxgd.fastpaths.gpu.trial import if_it_agrees
from jaxgd.loop.schedule import EVERY_STEP_UNTIL
from jaxgd.loop.task import Kernel, Plan

_PASS_COLUMNS, _MANY_COLUMNS = range(2, 2049), range(1, 129)  # that each kernel can hold


@pytree
class WholeLoop(Kernel):
    def repeater(self) -> Callable[..., Any]:
        return _repeat_in_one_launch


def _repeat_in_one_launch(kept: int, inputs: Any, move: Any, lanes: Any, *rest: Any) -> Any:
    from jaxgd.fastpaths.gpu.whole_loop import repeat

    (costs, step, _), end = rest, jnp.maximum(*rest[1:])
    lanes, noted = repeat(move, lanes, inputs, step, end, EVERY_STEP_UNTIL)
    if noted is not None:
        slots, early = jnp.arange(EVERY_STEP_UNTIL)[None], costs[:, :EVERY_STEP_UNTIL]
        early = jnp.where((step <= slots) & (slots < jnp.minimum(end, kept)), noted, early)
        costs = costs.at[:, :EVERY_STEP_UNTIL].set(early)
    return end, lanes, costs


@pytree
class OnePass(LinearKernel):
    def sums(self, row: Row, X: Any, *rest: Any) -> Sums:
        from jaxgd.fastpaths.gpu.one_pass import sums

        return sums(row, X, *rest)


@pytree
class ManyLanes(LinearKernel):
    halves: Any  # X, as the tensor cores take it

    def for_batch(self, lanes: int) -> Kernel | None:
        return self if lanes >= tuning().many_lanes_fewest else None

    def sums(self, row: Row, X: Any, *rest: Any) -> Sums:
        from jaxgd.fastpaths.gpu.many_lanes import sums

        return sums(row, len(X), self.halves, *rest)


def whole_loop(plan: Plan, device_of: DeviceOf) -> Plan | None:
    small = effort(plan.task.objective.cost.program).operations <= tuning().whole_loop_operations
    if small and plan.inputs.lanes <= tuning().whole_loop_lanes and _can_run(plan, device_of):
        return if_it_agrees(plan.on_path("whole_loop", kernel=WholeLoop()))


def one_pass(plan: Plan, device_of: DeviceOf) -> Plan | None:
    if plan.inputs.lanes == 1 and (found := _linear_model(plan, device_of, _PASS_COLUMNS)):
        form, X = found
        if X.size >= tuning().one_pass_entries:
            return if_it_agrees(plan.on_path("one_pass", kernel=OnePass(form)))


def many_lanes(plan: Plan, device_of: DeviceOf) -> Plan | None:
    lanes, cache, limits = plan.inputs.lanes, plan.call.cache, tuning()
    found = lanes >= limits.many_lanes_fewest and _linear_model(plan, device_of, _MANY_COLUMNS)
    if not found or len(X := found[1]) * lanes < limits.many_lanes_predictions:
        return None
    from jaxgd.fastpaths.gpu.many_lanes import halve

    if id(X) not in cache:
        cache[id(X)] = halve(X), X
    if halves := cache[id(X)][0]:
        return if_it_agrees(plan.on_path("many_lanes", kernel=ManyLanes(found[0], halves)))


def _linear_model(plan: Plan, device_of: DeviceOf, columns: range) -> tuple[Any, Any] | None:
    if not (_can_run(plan, device_of) and (form := form_of(plan))):
        return None
    X = form.matrix(plan.task.objective.cost, plan.start.like, plan.task.data.arrays)
    suits = len(X) >= tuning().kernel_rows and X.shape[1] in columns and X.dtype == np.float32
    return (form, X) if suits else None


def _can_run(plan: Plan, device_of: DeviceOf) -> bool:
    hopper = tuning().hopper
    if hopper is None:
        hopper = jax.default_backend() == "gpu" and is_hopper(device_of(plan))
    return hopper and takes_a_kernel(plan.task)


def is_hopper(device: Any) -> bool:
    """And in 32 bits."""
    narrow = jax.dtypes.canonicalize_dtype(float) == np.float32
    return narrow and getattr(device, "compute_capability", None) == "9.0"
