"""Decides how many lanes go in a pool, and how many in each of its batches."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tuning import cores, tuning
from jaxgd.loop.task import Plan, Task
from jaxgd.runtime.hardware.devices import Layout


def cut(lanes: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """`size` lanes at a time. The last lane is repeated as padding, to share a compile."""
    for first in range(0, len(lanes), size):
        yield lanes[np.minimum(np.arange(first, first + size), len(lanes) - 1)]


def pool_size(plan: Plan, layout: Layout) -> int:
    """A multiple of the devices, for as few pools as will fit in their memory."""
    if (lanes := plan.inputs.lanes) <= layout.width:
        return layout.width
    each, limits = _bytes_per_lane(plan, layout.width), tuning()
    most = max(1, _pool_bytes() // each)
    if plan.task.on_host:  # each chunk copies the lanes, which must take a small share of its time
        most = min(most, max(limits.simd_pool_lanes, limits.simd_pool_bytes // each))
    (count,) = layout.processes.most(math.ceil(lanes / most / layout.width))
    return layout.width * math.ceil(lanes / count / layout.width)


def fit_together(pools: Iterable[tuple[Plan, Layout, int]]) -> bool:
    """Whether pools of so many lanes can all stay on their devices."""
    each = (n // layout.width * _bytes_per_lane(plan, layout.width) for plan, layout, n in pools)
    return sum(each) <= _pool_bytes()


def _pool_bytes() -> int:
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**32)
    return tuning().pool_bytes or memory // 4


def _bytes_per_lane(plan: Plan, devices: int) -> int:
    task, record = plan.task, plan.task.objective.record
    states = task.solver.state_shapes, plan.start.model_state_like
    carried = 4 * (3 * _count(plan.start.like) + _count(states)) + 64
    entries = 1 + _count((task.objective.metrics, record and record.result))
    history, working = entries * len(task.schedule.recorded), task.data.lane_values(devices)
    working += task.values + (effort(record.program).values if record else 0)
    return jax.dtypes.canonicalize_dtype(float).itemsize * (carried + 2 * history + working)


def threads_for(task: Task, layout: Layout) -> int:
    """How many batches can run at once. Code outside XLA may not be safe on two threads."""
    return cores() if layout.on_one_cpu and not task.calls_out else 1


def first_batch(plan: Plan, layout: Layout, lanes: int) -> int:
    """The size of each of a pool's first batches."""
    task, limits = plan.task, tuning()
    most = lanes * plan.likely_steps * task.operations // limits.thread_operations
    if lanes == 1 or most < 2 or not layout.on_one_cpu or task.on_host:
        return lanes
    shared = _count((task.data.step_shapes(), task.objective.step_cost.constants))
    # A vmapped batch spares its lanes overheads and reads, but pushes them out of the cache.
    if task.is_heavy and most >= 8 * lanes:  # which then outweighs the host's share of a batch
        return 1
    if shared > limits.cache_values and not task.is_heavy:
        return lanes  # each batch would read the data anew, and XLA shares out the products itself
    threads, vector = threads_for(task, layout), limits.vector_lanes
    held = max(limits.fewest_split_lanes, limits.batch_values // max(1, task.values))
    size = math.ceil(lanes / min(threads * math.ceil(lanes / held / threads), most))
    if size > 2 * vector:  # a ragged last vector costs more than its padding
        size = vector * math.ceil(size / vector)
    return min(size, lanes)


def smaller_batch(plan: Plan, width: int, size: int) -> int:
    """The next size down, or zero if it would not pay for its compile."""
    if (each := size // width) <= 1 or plan.task.on_host:
        return 0
    smaller = 2 ** ((each - 1).bit_length() - 1)
    smaller //= 2 if smaller > 0.75 * each else 1
    haste = max(1, tuning().shrink_steps / max(1, plan.last_step - plan.first_step))
    pays = (each - smaller) * plan.task.operations >= tuning().shrink_operations * haste
    return smaller * width * pays


def _count(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
