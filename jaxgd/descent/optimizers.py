"""Stages any optax optimizer, so that a new learning rate or a fresh closure does not recompile."""

import functools
import types
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from jaxgd.core.inputs import keywords
from jaxgd.core.jaxprs import propagate
from jaxgd.core.precision import matmul_precision
from jaxgd.core.staging import Program, Staged, stage
from jaxgd.core.vectors import shapes
from jaxgd.descent.problem import Problem, Settings


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Optimizer:
    init: Staged  # (params, settings) -> state
    update: Staged  # (value, gradient, state, params, settings, problem, step) -> (updates, state)

    @property
    def reads_value(self) -> bool:
        return _reads(self.update.program, self.update.first_argument)


def is_ready(optimizer: Any) -> bool:
    return isinstance(optimizer, optax.GradientTransformation)


def needs_rate(optimizer: Any) -> bool:
    """Whether it is a function whose `learning_rate` has no default."""
    taker = keywords(optimizer, 0).get("learning_rate") if callable(optimizer) else None
    return taker is not None and taker.default is taker.empty


def stage_optimizer(
    optimizer: Any, names: Mapping[str, str], params: Any, settings: Settings, problem: Problem
) -> Optimizer:
    """`names` maps each keyword of an optimizer function to the setting that it is given."""
    leaves, structure = jax.tree.flatten((params, settings, problem))
    arguments = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    try:
        recipe = _recipe(optimizer), tuple(names.items()), arguments
    except _OpaqueError:
        return _stage(optimizer, names, params, settings, problem)
    # Tracing L-BFGS takes as long as thousands of its steps, so optax's own code is traced once.
    known = _remembered((recipe, jax.dtypes.canonicalize_dtype(float), matmul_precision()))
    if not known:
        known.append(_stage(optimizer, names, params, settings, problem))
    return known[0]


@functools.lru_cache(maxsize=256)
def _remembered(key: Hashable) -> list[Optimizer]:
    return []


def _stage(
    optimizer: Any, names: Mapping[str, str], params: Any, settings: Settings, problem: Problem
) -> Optimizer:
    def make(settings: Settings) -> optax.GradientTransformationExtraArgs:
        made = optimizer
        if not is_ready(made):
            made = made(**{keyword: settings[name] for keyword, name in names.items()})
        if not is_ready(made):
            raise TypeError(
                f"The optimizer function returned {made!r:.60}: it must return an optax "
                "transformation, as optax.adam does."
            )
        return optax.with_extra_args_support(made)

    def update(value: Any, gradient: Any, state: Any, params: Any, *context: Any) -> Any:
        settings, problem, step = context
        extra = {"value": value, "grad": gradient}
        extra["value_fn"] = lambda params: problem.value(params, settings, step)
        updates, new = make(settings).update(gradient, _with_keys(state, own), params, **extra)
        # A float32 setting would otherwise widen a bfloat16 state from one step to the next.
        return updates, jax.tree.map(_cast_like, _without_keys(new), state)

    params, settings = shapes(params), shapes(settings)
    own = None  # the state as the optimizer makes it, of which only the dtypes are read

    def first(params: Any, settings: Settings) -> Any:
        nonlocal own
        own = make(settings).init(params)
        return _without_keys(own)

    init = stage(first, params, settings)
    value, state, step = shapes((problem.cost.result[0], init.result, np.int32(0)))
    return Optimizer(
        init, stage(update, value, params, state, params, settings, shapes(problem), step)
    )


def _without_keys(state: Any) -> Any:
    """A random key as its bits, so that a state can go to the host and into a checkpoint."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _with_keys(state: Any, like: Any) -> Any:
    def wrap(leaf: Any, own: Any) -> Any:
        return jax.random.wrap_key_data(leaf, dtype=own.dtype) if _is_key(own) else leaf

    return jax.tree.map(wrap, state, like)


def _is_key(leaf: Any) -> bool:
    return jax.numpy.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _cast_like(new: Any, old: jax.Array) -> jax.Array:
    new = jax.numpy.asarray(new)
    return new if new.dtype == old.dtype else new.astype(old.dtype)


class _OpaqueError(Exception):
    """The object may hold state that its identity does not show."""


def _recipe(value: Any, depth: int = 0) -> Hashable:
    """A key for something made only of optax's own functions and immutable values."""
    inner: Callable[[Any], Hashable] = functools.partial(_recipe, depth=depth + 1)
    if depth > 24:
        raise _OpaqueError
    if value is None or isinstance(value, bool | int | float | str | np.dtype):
        return type(value), value
    if isinstance(value, tuple | list):
        return type(value), *map(inner, value)
    if isinstance(value, functools.partial):
        return inner((value.func, value.args, tuple(value.keywords.items())))
    if isinstance(value, types.FunctionType) and value.__globals__["__name__"].startswith("optax."):
        try:
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError as error:
            raise _OpaqueError from error
        return value.__code__, inner(closure)
    raise _OpaqueError


@functools.lru_cache(maxsize=256)
def _reads(program: Program, position: int) -> bool:
    inputs = [i == position for i in range(len(program.jaxpr.invars))]
    return any(propagate(program.jaxpr, inputs, lambda _, operands: any(operands), False))
