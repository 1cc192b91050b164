"""Swaps a cost that is proven quadratic for its d×d reduction, where that saves time."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxgd.analytic.quadratics import refusal
from jaxgd.analytic.reduction import NoMinimumError, Reduction, reduce
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.staging import Staged, stage
from jaxgd.core.vectors import flatten, size
from jaxgd.descent.planning.starts import Start
from jaxgd.descent.stepping.problem import Problem
from jaxgd.linalg.factorisations.spectrum import decompose

_OVERHEAD = 5e6  # the operations that the host's share of one reduction is worth
_MOST_ENTRIES = 2**27
_WELL_CONDITIONED = 1e3


@lenient()
def reduced(
    problem: Problem, start: Start, settings: dict[str, Any], varied: Collection[str], steps: int
) -> tuple[Problem, dict[str, Any]] | None:
    """The reduced problem and its lanes' settings. `varied` names the cost's own settings."""
    like, lanes = start.like, len(settings["seed"])
    if problem.cost.result[1] or refusal(problem.cost, like):
        return None
    firsts, variants = np.zeros(1, int), np.zeros(lanes, np.int32)
    if varied:
        table = np.stack([settings[name] for name in varied], 1)
        _, firsts, variants = np.unique(table, axis=0, return_index=True, return_inverse=True)
    d, work = size(like), effort(problem.cost.program).operations
    saved = lanes * steps * (3 * work - 6 * d * d)
    spent = len(firsts) * (_OVERHEAD + 2 * (d + 4) * work + 4 * d**3)
    if saved < spent or len(firsts) * d * d > _MOST_ENTRIES:
        return None

    def reduce_lane(i: int) -> Any:
        own, first = {name: values[i] for name, values in settings.items()}, start.of_lanes(i)
        params = jax.jit(Start.single)(first, own) if first.needs else first.params
        reduction = reduce(problem.cost, params, problem.data, own, np.int32(0))
        return _as_squares(reduction, flatten(params, np), cost_dtype)

    cost_dtype, reductions = problem.cost.result[0].dtype, []
    for lane in firsts.tolist():
        try:
            reductions.append(reduce_lane(lane))
        except NoMinimumError:
            return None
        if reductions[-1] is None:
            return None
    # The Hessians are kept only if every reduction has one.
    data = tuple(map(np.stack, zip(*reductions, strict=False)))
    settings = {**settings, "variant": variants.astype(np.int32).ravel()}
    arguments = like, data, {name: values[0] for name, values in settings.items()}, np.int32(0)
    leaves, structure = jax.tree.flatten(arguments)
    cost = _staged(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
    return dataclasses.replace(problem, cost=cost, data=data), settings


def _as_squares(reduction: Reduction, start: np.ndarray, cost_dtype: Any) -> Any:
    """The terms of `minimum + ‖(w - center) root + offset‖² / 2`, or None if they lose digits.

    A sum of squares has the square root of the rounding error of `eᵀHe`, and is never negative.
    Where the Hessian is well conditioned, it and the slope at the center come last.
    """
    hessian, center, minimum, rank = reduction
    spectrum, dtype = decompose(hessian, 0.0), start.dtype
    values = np.where(np.arange(len(center)) < len(center) - rank, 0, spectrum.values.clip(0))
    scale = spectrum.scale * (hessian.diagonal() != 0)
    root = scale[:, None] * spectrum.vectors * np.sqrt(values)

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
    return stage(
        _reduced_cost, *structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in leaves)
    )


def _reduced_cost(params: Any, data: Any, settings: Any, step: Any) -> tuple[jax.Array, Any]:
    # With one variant the index is constant, so all lanes share one matrix product.
    variant = settings["variant"] if len(data[0]) > 1 else 0
    minimum, center, *terms = (part[variant] for part in data)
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
