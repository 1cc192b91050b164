"""Cuts the loop into chunks, short enough for progress, Ctrl-C and checkpoints.

How long a chunk is depends on the clock on the wall. Nothing that is computed does.
"""

import functools
import time
from collections.abc import Iterator, Sequence

from jaxgd.core.tuning import tuning
from jaxgd.runtime.hardware.threads import side_by_side
from jaxgd.runtime.lanes.executor import Batch, Executor
from jaxgd.runtime.lanes.sizes import threads_for


def chunks(
    executor: Executor, batches: Sequence[Batch], until: int, fewest: Sequence[int]
) -> Iterator[list[Batch]]:
    """Runs batches side by side to step `until`, or until one has only its `fewest` lanes left."""
    limits, task, layout = tuning(), executor.plan.task, executor.layout
    threads = min(threads_for(task, layout), len(batches)) if len(batches) > 1 else 1
    lanes = sum(len(batch.rows) for batch in batches)
    work = lanes * (task.operations + limits.step_operations)
    reach = limits.first_chunk_operations * threads * layout.width / work
    if not task.on_host:  # XLA's overheads can far outweigh the operations
        reach = min(reach, limits.first_chunk_steps)
    known = [steps for many, steps in executor.paces.items() if many >= lanes]
    length = max(known, default=int(reach))
    with side_by_side(threads) as spread:
        while steps := [batch.step for batch in batches if batch.is_due(until)]:
            length = min(max(length, limits.chunk_steps[0]), limits.chunk_steps[1])
            began, before = time.perf_counter(), min(steps)
            # A batch that pauses for a certificate goes on, rather than wait for the others.
            deadline = began + limits.chunk_seconds * (len(steps) > 1)
            run = functools.partial(_chunk, executor, min(until, before + length), deadline)
            batches = list(spread(run, batches, fewest))
            (seconds,) = layout.processes.most(time.perf_counter() - began)
            taken = min((b.step for b in batches if b.running.any()), default=before) - before
            # Halving at most keeps a chunk that compiles from shrinking the next.
            length = max(length // 2, int(taken / seconds * limits.chunk_seconds))
            executor.paces[lanes] = length
            yield batches
            if any(b.running.sum() <= few for b, few in zip(batches, fewest, strict=True)):
                return


def _chunk(executor: Executor, goal: int, deadline: float, batch: Batch, fewest: int) -> Batch:
    if executor.layout.spread:  # only the host can count the running lanes, so it looks often
        checks = executor.plan.task.schedule.checks
        goal = min(goal, int(checks[checks >= batch.stop][0] if fewest else 2 * batch.step + 256))
    while batch.is_due(goal, fewest):
        batch = executor.advance(batch, goal, fewest)
        if time.perf_counter() >= deadline:
            break
    return batch
