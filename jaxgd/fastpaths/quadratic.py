"""Swaps a cost that is proven quadratic for its d×d reduction, where that saves time."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxgd.analytic.quadratics import refusal
from jaxgd.analytic.reduction import NoMinimumError, Reduction, reduce
from jaxgd.core.backend import compiling_with
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.staging import Staged, stage
from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import flatten, shapes, size, take
from jaxgd.fastpaths.analysis.linear_kernel import DeviceOf
from jaxgd.fastpaths.simd.choice import vectors_for
from jaxgd.fastpaths.simd.running import alone
from jaxgd.linalg.factorisations.spectrum import decompose
from jaxgd.loop.task import Plan, cost_to_stage_on
from jaxgd.problem.data.base import Data, PerLane
from jaxgd.problem.each import entries_in, index_name
from jaxgd.problem.start import Start

_MOST_ENTRIES = 2**27
_WELL_CONDITIONED = 1e3


def choose(plan: Plan, device_of: DeviceOf) -> Plan | None:
    task, like, inputs = plan.task, plan.start.like, plan.inputs
    cost, varied = task.objective.cost, [*plan.call.route("cost").values()]
    varied += [index_name(entries.axis) for entries in entries_in(task.data.arrays)]
    if task.criteria.noisy or inputs.index is not None or cost.result[1] or refusal(cost, like):
        return None
    firsts, index = [0], np.zeros(1)
    if varied:  # each distinct cost has a reduction of its own
        table = np.stack([inputs.settings[name] for name in varied], 1)
        firsts, index = np.unique(table, axis=0, return_index=True, return_inverse=True)[1:]
    d, work = size(like), effort(cost.program).operations
    gradients = plan.likely_steps * (1 + task.solver.matrix_size)
    saved = inputs.lanes * gradients * (3 * work - 6 * d * d)
    spent = len(firsts) * (tuning().reduction_operations + 2 * (d + 4) * work + 4 * d**3)
    if saved < spent or len(firsts) * d * d > _MOST_ENTRIES:
        return None
    # XLA shares out the products of a large reduction among the cores.
    vectors = vectors_for(plan, device_of) if d * work < 16 * tuning().simd_operations else None
    reductions = []
    for lane in firsts:
        with compiling_with(vectors and functools.partial(alone, vectors)):
            reductions.append(_reduced(plan, int(lane)))
        if reductions[-1] is None:
            return None

    data = Data(reductions[0])  # so that all lanes share one matrix product
    if len(reductions) > 1:  # the Hessians are kept only if every reduction has one
        data = PerLane(tuple(map(np.stack, zip(*reductions, strict=False))))
        inputs = inputs._replace(index=index.astype(np.int32).ravel())
    arguments = like, data.step_shapes(), shapes(inputs.settings, drop=1), shapes(np.int32(0))
    leaves, structure = jax.tree.flatten(arguments)
    objective = dataclasses.replace(task.objective, cost=_staged(structure, tuple(leaves)))
    solver = task.solver
    if not solver.is_second_order:  # it holds the trace of any line search
        solver = plan.method.stage(like, cost_to_stage_on(objective, data, inputs))
    plan = plan.on_path("quadratic", objective=objective, data=data, solver=solver)
    return dataclasses.replace(plan, inputs=inputs)


@lenient()
def _reduced(plan: Plan, lane: int) -> Any:
    cost, start = plan.task.cost(take(plan.inputs, lane)), plan.start.of_lanes(lane)
    params = (
        jax.jit(Start.single)(start, cost.settings)
        if isinstance(start.params, Staged)
        else start.params
    )
    try:
        reduction = reduce(cost.function, params, cost.data, cost.settings, cost.step)
    except NoMinimumError:
        return None
    return _as_squares(reduction, flatten(params, np), cost.function.result[0].dtype)


def _as_squares(reduction: Reduction, start: np.ndarray, cost_dtype: Any) -> Any:
    """The terms of `minimum + ‖(w - center) root + offset‖² / 2`, or None if they lose digits.

    A sum of squares has the square root of the rounding error of `eᵀHe`, and is never negative.
    Where the Hessian is well conditioned, it and the slope at the center come last.
    """
    hessian, center, minimum, rank = reduction
    spectrum, dtype = decompose(hessian, 0.0), start.dtype
    values = np.where(np.arange(len(center)) < len(center) - rank, 0, spectrum.values.clip(0))
    scale = spectrum.scale * (hessian.diagonal() != 0)
    root = spectrum._replace(scale=scale, kept=values > 0).root.T

    # Descent removes the error along the sharpest eigenvectors first. At each such stage, the
    # rounding error of these terms goes with the distance to the center, and that of the user's
    # own cost with the size of the parameters.
    parts = (start - center) * scale @ spectrum.vectors
    distance, gap = np.sqrt(np.cumsum(parts**2)), np.cumsum(values * parts**2) / 2
    size = np.linalg.norm(
        (center * scale)[:, None] + np.cumsum(spectrum.vectors * parts, 1), axis=0
    )
    eps, cost = np.finfo(dtype).eps, abs(minimum + gap) + abs(minimum + gap[-1]) * (minimum < 0)
    error = abs(minimum) + np.sqrt(2 * gap * values[-1]) * distance
    if ((error > eps ** (-1 / 3) * cost) & (distance > 8 * size))[
        : -1 if minimum < 0 else None
    ].any():
        return None
    rounded = center.astype(dtype)
    offset = (rounded - center) @ root
    terms = np.array(minimum, cost_dtype), rounded, root.astype(dtype), offset.astype(dtype)
    if values[0] * _WELL_CONDITIONED <= values[-1]:
        return terms
    return *terms, hessian.astype(dtype), (root @ offset).astype(dtype)


@functools.lru_cache(maxsize=64)
def _staged(structure: Any, leaves: tuple[Any, ...]) -> Staged:
    return stage(_reduced_cost, *structure.unflatten(leaves))


def _reduced_cost(params: Any, data: Any, settings: Any, step: Any) -> tuple[jax.Array, Any]:
    minimum, center, *terms = data
    excess = _half_square if len(terms) == 2 else _with_one_product
    return minimum + excess(flatten(params) - center, *terms).astype(minimum.dtype), {}


def _half_square(error: jax.Array, root: jax.Array, offset: jax.Array, *_: jax.Array) -> jax.Array:
    residual = error @ root + offset
    return (residual * residual).sum() / 2


_with_one_product = jax.custom_jvp(_half_square)


@_with_one_product.defjvp
def _with_one_product_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The gradient through the root takes two products, and through the Hessian one."""
    error, _, _, hessian, slope = primals
    gradient = error @ hessian + slope
    return _half_square(*primals), (gradient * tangents[0]).sum()
