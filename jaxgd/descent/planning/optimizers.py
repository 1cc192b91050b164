"""Stages any optax optimizer, so that a new learning rate or a fresh closure does not recompile."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from jaxgd.core.checks.inputs import home_module, keywords, open_keywords
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.jaxprs import equations, propagate
from jaxgd.core.tracing.recipes import once
from jaxgd.core.tracing.staging import Program, Staged, stage
from jaxgd.core.vectors import coarsest_eps, shapes
from jaxgd.descent.planning.adapters import adapted, is_ready, widened
from jaxgd.descent.stepping.problem import Problem, Settings


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Optimizer:
    init: Staged  # (params, settings) -> state
    update: Staged  # (value, gradient, state, params, settings, problem, step) -> (updates, state)

    @property
    def reads_value(self) -> bool:
        return _reads(self.update.program, self.update.first_argument)

    @property
    def checks_finite(self) -> bool:
        """Whether it looks for NaN or infinity, as `optax.apply_if_finite` does to skip a step."""
        return _checks_finite(self.update.program) and not self.reads_value


def takes_rate(optimizer: Any) -> bool:
    return callable(optimizer) and "learning_rate" in open_keywords(optimizer, 0)


def needs_rate(optimizer: Any) -> bool:
    """Whether it is a function whose `learning_rate` has no default, or none that descends."""
    takers = keywords(optimizer, 0) if callable(optimizer) else {}
    if (taker := takers.get("learning_rate")) is None:
        return False
    # With no rate, optax leaves out the change of sign too. Only its L-BFGS makes up for that.
    climbs = home_module(optimizer).startswith("optax.") and "linesearch" not in takers
    return taker.default is taker.empty or (taker.default is None and climbs)


def stage_optimizer(
    optimizer: Any, names: Mapping[str, str], params: Any, settings: Settings, problem: Problem
) -> Optimizer:
    """`names` maps each keyword of an optimizer function to the setting that it is given."""
    make = functools.partial(_stage, optimizer, names, params, settings, problem)
    return once(make, ("optimizer", optimizer, dict(names)), (params, settings, problem), params)


@lenient()
def _stage(*args: Any) -> Optimizer:
    try:
        return _staged(*args, wide=False)
    except TypeError:  # optax's line searches cannot be traced in 16 bits
        if coarsest_eps(args[2]) < 1e-6:
            raise
    return _staged(*args, wide=True)


def _staged(
    optimizer: Any,
    names: Mapping[str, str],
    params: Any,
    settings: Settings,
    problem: Problem,
    wide: bool,
) -> Optimizer:
    def make(settings: Settings, project: Any = None) -> optax.GradientTransformationExtraArgs:
        made = optimizer
        if not is_ready(made):
            made = made(**{keyword: settings[name] for keyword, name in names.items()})
        if not is_ready(made):
            raise TypeError(
                f"The optimizer function returned {made!r:.60}: it must return an optax "
                "transformation, as optax.adam does."
            )
        return widened(adapted(made, project)) if wide else adapted(made, project)

    def update(value: Any, gradient: Any, state: Any, params: Any, *context: Any) -> Any:
        settings, problem, step = context
        extra = {"value": value, "grad": gradient}
        extra["value_fn"] = lambda params: problem.value(params, settings, step)
        made = make(settings, problem.project)
        updates, new = made.update(gradient, _with_keys(state, own), params, **extra)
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


@functools.lru_cache(maxsize=256)
def _reads(program: Program, position: int) -> bool:
    inputs = [i == position for i in range(len(program.jaxpr.invars))]
    return any(propagate(program.jaxpr, inputs, lambda _, operands: any(operands), False))


@functools.lru_cache(maxsize=256)
def _checks_finite(program: Program) -> bool:
    def is_check(eqn: Any) -> bool:
        name = eqn.primitive.name
        return name == "is_finite" or (name == "ne" and eqn.invars[0] is eqn.invars[1])

    return any(map(is_check, equations(program.jaxpr)))
