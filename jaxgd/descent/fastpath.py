"""Swaps a cost that is proven quadratic for its d×d reduction, where that saves time."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxgd.analytic.quadratics import refusal
from jaxgd.analytic.reduction import NoMinimumError, reduce
from jaxgd.core.jaxprs import effort
from jaxgd.core.staging import Staged, stage
from jaxgd.core.vectors import flatten, real_dtype, size
from jaxgd.descent.problem import Problem
from jaxgd.descent.starts import Start

_OVERHEAD = 5e6  # the operations that the host's share of one reduction is worth
_MOST_ENTRIES = 2**27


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
    saved = lanes * steps * (3 * work - 4 * d * d)
    spent = len(firsts) * (_OVERHEAD + 2 * (d + 4) * work + 4 * d**3)
    if saved < spent or len(firsts) * d * d > _MOST_ENTRIES:
        return None

    def reduce_lane(i: int) -> Any:
        own, first = {name: values[i] for name, values in settings.items()}, start.of_lanes(i)
        params = jax.jit(Start.single)(first, own) if first.needs else first.params
        return reduce(problem.cost, params, problem.data, own, np.int32(0))

    try:
        hessians, centers, minima, _ = zip(*map(reduce_lane, firsts.tolist()), strict=True)
    except NoMinimumError:
        return None
    dtype, cost_dtype = real_dtype(like), problem.cost.result[0].dtype
    data = np.array(hessians, dtype), np.array(centers, dtype), np.array(minima, cost_dtype)
    settings = {**settings, "variant": variants.astype(np.int32).ravel()}
    arguments = like, data, {name: values[0] for name, values in settings.items()}, np.int32(0)
    leaves, structure = jax.tree.flatten(arguments)
    cost = _staged(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
    return dataclasses.replace(problem, cost=cost, data=data), settings


@functools.lru_cache(maxsize=64)
def _staged(structure: Any, leaves: tuple[Any, ...]) -> Staged:
    return stage(
        _reduced_cost, *structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in leaves)
    )


def _reduced_cost(params: Any, data: Any, settings: Any, step: Any) -> tuple[jax.Array, Any]:
    # With one variant the index is constant, so all lanes share one matrix product.
    variant = settings["variant"] if len(data[0]) > 1 else 0
    hessian, center, minimum = (part[variant] for part in data)
    return minimum + _half_form(flatten(params) - center, hessian).astype(minimum.dtype), {}


@jax.custom_jvp
def _half_form(error: jax.Array, hessian: jax.Array) -> jax.Array:
    return (error @ hessian * error).sum() / 2


@_half_form.defjvp
def _half_form_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The Hessian is symmetric and constant, so one product serves value and gradient."""
    error, hessian = primals
    gradient = error @ hessian
    return (gradient * error).sum() / 2, (gradient * tangents[0]).sum()
