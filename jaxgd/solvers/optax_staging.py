"""Stages any optax optimizer, so that a new learning rate or a fresh closure does not recompile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxgd.core.keys import is_key
from jaxgd.core.precision import lenient
from jaxgd.core.pytrees import pytree
from jaxgd.core.tracing.jaxprs import effort, equations, propagate
from jaxgd.core.tracing.staging import Program, Staged, stage
from jaxgd.core.vectors import coarsest_eps, flatten, norm, shapes, unflatten
from jaxgd.problem.objective import NEXT_STATE, BoundCost, Settings
from jaxgd.solvers.base import Solver, Update
from jaxgd.solvers.optax_adapters import adapted, averaging_state, is_averaging, states_in, widened

_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_PROBE = 1e-3  # the share of the parameters' length by which a step finds the active constraints


@pytree
class OptaxSolver(Solver):
    first: Staged  # (params, settings) -> state
    update: Staged  # (value, gradient, state, params, cost) -> (change, state)

    def init(self, params: Any, settings: Settings) -> Any:
        return self.first(params, settings)

    def step(self, cost: BoundCost, params: Any, state: Any) -> Update:
        value, gradient, aux = cost.evaluate(params)
        change, state = self.update(value, gradient, state, params, cost)
        rate = cost.settings.get("learning_rate")
        return Update(change, state, value, rate, model_state=aux.get(NEXT_STATE))

    def held(self, state: Any, last: Any) -> Any:
        def is_schedule(node: Any) -> bool:
            return type(node).__name__.endswith("ScheduleState")  # not all of optax's are public

        def hold(node: Any, old: Any) -> Any:
            return old._replace(count=(old.count - 1).clip(0)) if is_schedule(node) else node

        return jax.tree.map(hold, state, last, is_leaf=is_schedule)

    def continued(self, state: Any, params: Any) -> Any:
        # A folder that holds no training iterate has it in the place of the parameters.
        lacks = is_averaging(self.state_shapes) and not is_averaging(state)
        return averaging_state(state, params) if lacks else state

    def readers(self, params: Any) -> list[tuple[Staged, Any]]:
        return [(self.update, (0, params, self.state_shapes, params))]

    @property
    def needs_value(self) -> bool:
        return _reads(self.update.program, self.update.first_argument)

    @property
    def skips_non_finite(self) -> bool:
        return _checks_finite(self.update.program) and not self.needs_value

    @property
    def has_line_search(self) -> bool:
        return _searches(self.state_shapes)

    @property
    def operations(self) -> int:
        return effort(self.update.program).operations

    @property
    def state_shapes(self) -> Any:
        return self.first.result


@lenient()
def staged(
    make: Callable[[Settings], Any], params: Any, cost: BoundCost, to_minimum: bool | None
) -> OptaxSolver:
    """`make` gives the optax transformation for a lane's settings.

    Under constraints, a run `to_minimum` steps on the active face, as any line search does. None
    says that the optimizer has no need to.
    """
    rest = params, cost, None if cost.project is None else to_minimum
    try:
        return _staged(lambda own, project: adapted(make(own), project), *rest)
    except TypeError:  # optax's line searches cannot be traced in 16 bits
        if coarsest_eps(params) < 1e-6:
            raise
    return _staged(lambda own, project: widened(adapted(make(own), project)), *rest)


def _staged(
    make: Callable[[Settings, Any], Any], params: Any, cost: BoundCost, to_minimum: bool | None
) -> OptaxSolver:
    own = None  # the state as the optimizer makes it, of which only the dtypes are read

    def first(params: Any, settings: Settings) -> Any:
        nonlocal own
        own = make(settings, None).init(params)
        return _without_keys(own)

    def update(value: Any, gradient: Any, state: Any, params: Any, cost: BoundCost) -> Any:
        value_fn, kept = cost.value, lambda change: change
        if to_minimum or (to_minimum is not None and _searches(own)):
            gradient, value_fn, kept = _on_face(cost, params, gradient, _searches(own))
        extra = {"value": value, "grad": gradient, "value_fn": value_fn}
        made = make(cost.settings, cost.project)
        change, new = made.update(gradient, _with_keys(state, own), params, **extra)
        # A float32 setting would otherwise widen a bfloat16 state from one step to the next.
        return kept(change), jax.tree.map(_cast_like, _without_keys(new), state)

    params, value, cost = shapes((params, cost.function.result[0], cost))
    init = stage(first, params, cost.settings)
    return OptaxSolver(init, stage(update, value, params, shapes(init.result), params, cost))


def _searches(state: Any) -> bool:
    return any(states_in(state, kind) for kind in _SEARCHES)


def _on_face(cost: BoundCost, params: Any, gradient: Any, searches: bool) -> tuple[Any, Any, Any]:
    """The projected gradient, the cost for a line search, and what keeps a change on the face.

    A preconditioned gradient can point straight out of the set far from any minimum. A
    preconditioned projected gradient cannot.
    """
    w, gradient = flatten(params), flatten(gradient)
    rate = _PROBE * jax.numpy.where(w.any(), norm(w), 1) / jax.numpy.maximum(norm(gradient), 1e-30)
    slope, free = cost.projected(w, gradient, params, rate)
    project: Any = cost.project

    def kept(change: Any) -> Any:
        return unflatten(free(flatten(change)) - rate * (slope - free(slope)), params)

    def value(trial: Any) -> Any:
        return cost.value(project(optax.tree.add(params, kept(optax.tree.sub(trial, params)))))

    if searches:
        return unflatten(slope, params), value, kept
    return unflatten(slope, params), cost.value, lambda change: change


def _without_keys(state: Any) -> Any:
    """A random key as its bits, so that a state can go to the host and into a checkpoint."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, state)


def _with_keys(state: Any, like: Any) -> Any:
    def wrap(leaf: Any, own: Any) -> Any:
        return jax.random.wrap_key_data(leaf, dtype=own.dtype) if is_key(own) else leaf

    return jax.tree.map(wrap, state, like)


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
