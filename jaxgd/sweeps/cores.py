"""Decides how a CPU's cores share a piece's lanes. The limits are where timings cross over."""

import math
from typing import NamedTuple

import jax

from jaxgd.core.tracing.jaxprs import effort
from jaxgd.descent.planning.plan import Plan
from jaxgd.descent.runtime.driver import Driver
from jaxgd.descent.stepping.task import Task

_WORTH_A_BATCH = 2 * 10**8  # operations in a whole run, which then outweigh the host's share
_BATCHES_A_THREAD = 4  # of lanes that take turns, so that no thread idles when some lanes end
_LANES_A_SHUFFLE = 8  # each batch shuffles the rows for every seed
_LANES_A_READ = 8  # of data that are too large for the cache
_BATCH_VALUES = 2**21  # a vmapped batch that makes more leaves the cache
_FEWEST_HELD = 128  # lanes, below which it gains less by that than it loses
_VECTOR = 8  # lanes
_IN_CACHE = 2**18  # numbers


class Sharing(NamedTuple):
    size: int  # the lanes in each of the first batches
    in_turns: bool  # a batch runs its lanes one after another


def share(plan: Plan, driver: Driver, lanes: int) -> Sharing:
    task, threads = driver.task, driver.threads
    most = lanes * plan.likely_steps * task.operations // _WORTH_A_BATCH
    if not driver.layout.on_one_cpu or most < 2:
        return Sharing(lanes, False)
    in_turns = _is_faster_alone(task, lanes / threads)
    if in_turns:
        shuffles = len(task.batches.seeds) if task.batches and not task.batches.replace else 0
        count = lanes // (_LANES_A_SHUFFLE * shuffles) if shuffles else lanes
        count = threads * min(max(1, count // threads), _BATCHES_A_THREAD)
    elif _shared(task) <= _IN_CACHE:
        held = max(_FEWEST_HELD, _BATCH_VALUES // max(1, task.values))
        count = threads * math.ceil(lanes / held / threads)
    else:  # each batch reads the data anew, and without tiles XLA shares out the products itself
        count = max(1, min(threads, lanes // _LANES_A_READ)) if task.kernel else 1
    size = math.ceil(lanes / min(count, most))
    if not in_turns and size > 2 * _VECTOR:  # a ragged last vector costs more than its padding
        size = _VECTOR * math.ceil(size / _VECTOR)
    return Sharing(min(size, lanes), in_turns)


def _is_faster_alone(task: Task, lanes: float) -> bool:
    """A vmapped batch spares its `lanes` overheads and reads, but pushes them out of the cache."""
    operations, shared = effort(task.step_cost.program).operations, _shared(task)
    if operations >= max(5e4, 20 * shared):  # as in a network, where products fill a core already
        return True
    return shared <= _IN_CACHE and lanes <= min(16, math.sqrt(operations) / 20)


def _shared(task: Task) -> int:
    """How many numbers every lane reads in a step."""
    data = sum(leaf.size for leaf in jax.tree.leaves(task.problem.data))
    data = data * task.batches.size // task.batches.rows if task.batches else data
    return data + sum(constant.size for constant in task.problem.cost.constants)
