"""Decides whether a plan gets a SIMD kernel, and what its slots hold.

Only sizes decide, and never the number of cores, so that a result does not depend on that.
"""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxgd.core.tracing.jaxprs import calls_out, equations, length
from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import real_dtype, size
from jaxgd.fastpaths.analysis.linear_kernel import DeviceOf
from jaxgd.fastpaths.simd.codegen.targets import on_this_machine
from jaxgd.fastpaths.simd.compiler import Vectors
from jaxgd.fastpaths.simd.running import Simd
from jaxgd.loop.task import Plan

_MOST_IN_XLA = 64  # lanes in a call


def choose(plan: Plan, device_of: DeviceOf) -> Plan | None:
    vectors = vectors_for(plan, device_of)
    if not vectors or plan.task.solver.matrix_size > tuning().simd_matrix_size:
        return None
    ways, by_data = _ways(plan, vectors.width)
    for holds in [tuning().simd_slots] if tuning().simd_slots else ways:
        in_xla = min(plan.inputs.lanes, _MOST_IN_XLA)
        kernel = Simd(vectors._replace(holds=holds), in_xla, by_data and holds == "lanes")
        if kernel.takes(faster := plan.on_path("simd", kernel=kernel)):
            return faster


def vectors_for(plan: Plan, device_of: DeviceOf) -> Vectors | None:
    """None where no kernel can run."""
    task, limits = plan.task, tuning()
    if not limits.simd_bytes or getattr(device_of(plan), "platform", None) != "cpu":
        return None
    if length(task.objective.step_cost.program.jaxpr) > limits.simd_equations:
        return None
    if any(map(_needs_xla, task.jaxprs)):
        return None
    if not jax.config.jax_disable_jit and (target := on_this_machine(limits.simd_target)):  # pyright: ignore
        return Vectors(target, target.vector_bytes // real_dtype(plan.start.like).itemsize, "rows")


@functools.lru_cache(maxsize=512)
def _needs_xla(jaxpr: Any) -> bool:
    """A user's function may depend on the signs that LAPACK gives to eigenvectors."""
    return calls_out(jaxpr) or any(e.primitive.name in ("eigh", "svd") for e in equations(jaxpr))


def lone_vectors(plan: Plan, device: Any) -> Vectors | None:
    """For a plan of one lane, if a kernel suits it."""
    vectors = vectors_for(plan, lambda _: device)
    return vectors if vectors and _ways(plan, vectors.width)[0] else None


def _ways(plan: Plan, width: int) -> tuple[list[str], bool]:
    """What the slots could hold, the quickest first, and whether to group lanes by their data."""
    task, limits, lanes = plan.task, tuning(), plan.inputs.lanes
    batch = jax.tree.leaves(task.data.step_shapes())
    arrays = [leaf.shape for leaf in (*batch, *task.objective.step_cost.constants)]
    rows = max((shape[0] for shape in arrays if shape), default=1)
    entries, operations = sum(map(math.prod, arrays)), task.operations
    if lanes == 1:  # XLA shares out large products among the cores
        gradient = operations - task.solver.operations
        is_large = gradient >= max(limits.simd_row_operations * rows, limits.simd_operations)
        is_large |= size(plan.start.like) >= limits.simd_lone_parameters
        return [] if is_large else ["rows", "entries"], False

    # Lanes whose data differ have to gather them, unless each block's lanes have the same.
    counts = np.bincount(plan.inputs.index) if plan.inputs.index is not None else np.array([lanes])
    padded = int((counts + -counts % width).sum())
    gathering = lanes * (1 + limits.gather_operations * entries / operations)
    if len(counts) > 1 and min(padded, gathering) > 2 * lanes:
        return ["entries"], False
    fills = rows >= limits.simd_rows * width and entries <= limits.simd_entries
    crowded = size(plan.start.like) * width > limits.simd_parameters
    by_rows = crowded or lanes < (3 * width if fills else width // 2)
    ways = ["rows", "lanes", "entries"] if by_rows else ["lanes", "rows", "entries"]
    return ways, len(counts) > 1 and padded < gathering
