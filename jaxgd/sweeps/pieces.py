"""Cuts a plan's lanes into pieces that fit in the devices' memory."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgd.core.tracing.jaxprs import effort
from jaxgd.descent.planning.plan import Plan
from jaxgd.descent.runtime.devices import Layout

_HOST_BYTES = 2**30


def piece_size(plan: Plan, layout: Layout) -> int:
    """The lanes in each piece: a multiple of the devices, and as few pieces as will fit."""
    lanes = len(plan.settings["seed"])
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 4 * _HOST_BYTES) // 4
    most = layout.width * max(1, limit // _bytes_per_lane(plan, layout.width))
    (count,) = layout.team.most(math.ceil(lanes / most))
    return layout.width * math.ceil(lanes / count / layout.width)


def cut(lanes: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """`size` lanes at a time. The last lane is repeated as padding, to share a compile."""
    for first in range(0, len(lanes), size):
        yield lanes[np.minimum(np.arange(first, first + size), len(lanes) - 1)]


def _bytes_per_lane(plan: Plan, devices: int) -> int:
    task, like = plan.task, plan.start.like

    def count(tree: Any) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))

    carried = 4 * (3 * count(like) + count(task.optimizer.init.result)) + 64
    entries = count((task.problem.cost.result, task.record and task.record.result))
    working = task.values
    working += effort(task.record.program).values if task.record else 0
    if task.batches and len(task.batches.seeds) > 1:
        shuffled = task.batches.epochs * task.batches.rows * (not task.batches.replace)
        seeds = min(devices, len(task.batches.seeds))  # each device shuffles for all of a piece
        working += 4 * shuffled * seeds
        working += count(task.problem.data) * task.batches.size // task.batches.rows
    width = jax.dtypes.canonicalize_dtype(float).itemsize
    return width * (carried + 2 * entries * len(plan.marks) + working)
