"""Gives a plan a fused kernel, where one can do the work and was measured to be faster."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgd.core.precision import matmul_precision
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.staging import Program
from jaxgd.core.vectors import shapes
from jaxgd.descent.fastpaths.kernel import (
    FEWEST_LANES,
    MANY_LANES,
    ONE_PASS,
    ROW_TILES,
    WHOLE_LOOP,
    Kernel,
)
from jaxgd.descent.planning.call import Call
from jaxgd.descent.planning.plan import Plan
from jaxgd.descent.planning.starts import Start
from jaxgd.descent.runtime.devices import Layout
from jaxgd.descent.stepping import loop
from jaxgd.descent.stepping.task import Task

# Where each kernel overtakes XLA on an H100, and the most that it can hold.
_WHOLE_LOOP_OPERATIONS, _WHOLE_LOOP_LANES = 10**6, 2048
_ONE_PASS_ENTRIES, _ONE_PASS_COLUMNS = 2**23, range(2, 2049)
_MANY_LANES_PREDICTIONS, _MANY_LANES_COLUMNS = 2**21, range(1, 129)
_FEWEST_ROWS = 512


def fused(call: Call, plan: Plan, layout: Layout, halved: dict[int, Any]) -> Plan:
    """The plan with the first kernel that suits it and lowers, or else as it is.

    `halved` keeps each matrix that was prepared for the tensor cores, for the call's other plans.
    """
    task = plan.task
    if not call.options.fast or task.noisy or task.optimizer.reads_value or task.calls_out:
        return plan
    if not _on_one_hopper(layout, task, plan.start):
        return _tiled(plan) if layout.on_one_cpu else plan
    start = shapes(plan.start.of_lanes(slice(1)))
    settings = shapes({name: values[:1] for name, values in plan.settings.items()})
    for kernel in _candidates(task, plan.start.like, len(plan.settings["seed"]), halved):
        chosen = dataclasses.replace(task, kernel=kernel)
        leaves, structure = jax.tree.flatten((shapes(chosen), start, settings))
        if _lowers(structure, tuple(leaves), matmul_precision()):
            return dataclasses.replace(plan, task=chosen)
    return plan


def _tiled(plan: Plan) -> Plan:
    task, lanes = plan.task, len(plan.settings["seed"])
    cost, data = task.problem.cost, task.problem.data
    matrices = [x.shape for x in jax.tree.leaves((data, cost.constants)) if x.ndim == 2]
    if any(_tiles_pay(shape, lanes) for shape in matrices):  # or else spare the proof
        form = _form_of(task, plan.start.like)
        if form and _tiles_pay(form.shape, lanes):
            kernel = Kernel(ROW_TILES, form)
            return dataclasses.replace(plan, task=dataclasses.replace(task, kernel=kernel))
    return plan


def _tiles_pay(shape: tuple[int, ...], lanes: int) -> bool:
    """Whether X or the predictions outgrow the cache, and the products do not outweigh that."""
    n, d = shape
    return n >= _FEWEST_ROWS and min(d, lanes) <= 128 and (n * d >= 2**24 or n * lanes >= 2**21)


def _on_one_hopper(layout: Layout, *inputs: Any) -> bool:
    """And in 32 bits, under a JAX that has what the kernels need."""
    if jax.default_backend() != "gpu" or jax.__version_info__ < (0, 11):
        return False
    arrays = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.Array)]
    pinned = {device for array in arrays if array.committed for device in array.devices()}
    devices = set(layout.mesh.devices.flat) if layout.mesh else pinned
    device, *others = devices or jax.device_put(0).devices()
    narrow = jax.dtypes.canonicalize_dtype(float) == np.float32
    return narrow and not others and getattr(device, "compute_capability", None) == "9.0"


def _candidates(task: Task, like: Any, lanes: int, halved: dict[int, Any]) -> Iterator[Kernel]:
    cost, data = task.problem.cost, task.problem.data
    if effort(cost.program).operations <= _WHOLE_LOOP_OPERATIONS and lanes <= _WHOLE_LOOP_LANES:
        yield Kernel(WHOLE_LOOP)
    if not (form := _form_of(task, like)):
        return
    X = form.matrix(cost, like, data)
    n, d = X.shape
    if n < _FEWEST_ROWS or X.dtype != np.float32:
        return
    if lanes == 1 and n * d >= _ONE_PASS_ENTRIES and d in _ONE_PASS_COLUMNS:
        yield Kernel(ONE_PASS, form)
    if lanes >= FEWEST_LANES and n * lanes >= _MANY_LANES_PREDICTIONS and d in _MANY_LANES_COLUMNS:
        from jaxgd.kernels.many_lanes import halve

        if id(X) not in halved:
            halved[id(X)] = halve(X)
        if halved[id(X)]:
            yield Kernel(MANY_LANES, form, halved[id(X)])


def _form_of(task: Task, like: Any) -> Any:
    cost = task.problem.cost
    counts = (len(jax.tree.leaves(tree)) for tree in (like, task.problem.data))
    return _form(cost.program, cost.first_argument, *counts)


@functools.lru_cache(maxsize=256)
def _form(program: Program, first: int, parameters: int, data: int) -> Any:
    from jaxgd.kernels.graphs import UnsupportedError
    from jaxgd.kernels.linear_form import recognise

    try:
        return recognise(program, range(first, first + parameters), first + parameters + data)
    except UnsupportedError:
        return None


@functools.lru_cache(maxsize=256)
def _lowers(structure: Any, leaves: tuple[Any, ...], _precision: Any) -> bool:
    try:
        _lower(*structure.unflatten(leaves))
    except Exception:  # Mosaic GPU has no one error for what it cannot do
        return False
    return True


def _lower(task: Task, start: Start, settings: Any) -> Any:
    """Lowers a task's steps for CUDA, which takes no GPU."""

    def steps(task: Task, start: Start, settings: Any, place: Any) -> Any:
        state = loop.begin(task, start, settings, place)
        return loop.travel(task, state, task.last)

    traced = jax.jit(steps).trace(task, start, settings, np.zeros(3, np.int32))
    return traced.lower(lowering_platforms=("cuda",))
