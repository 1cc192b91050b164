"""Stages and checks the user's functions: the cost, the records, the score and the constraints."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.checks.inputs import n_rows, refuse_altered_numbers, stage_cost
from jaxgd.core.keys import bits_as_keys
from jaxgd.core.linear import Linear, named_like
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.digests import digest
from jaxgd.core.tracing.recipes import once
from jaxgd.core.tracing.staging import Staged, stage
from jaxgd.core.vectors import alike, real_dtype, shapes
from jaxgd.problem.call import Call, pick, record_role
from jaxgd.problem.constraints import read_bounds
from jaxgd.problem.model_state import is_pair, split_result
from jaxgd.problem.objective import NEXT_STATE, Named, Objective
from jaxgd.problem.options import check_numbers
from jaxgd.problem.start import Start
from jaxgd.problem.whole_cost import on_all_rows

# Far from the small numbers that a start function's own `split` of the seed's key folds in.
SHUFFLE, _NOISE = 2**31 - 1, 2**31 - 2


def derived_key(seed: jax.Array, purpose: int, index: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), index)


def stage_objective(call: Call, start: Start, settings: Any, whole: Any, batch: Any) -> Objective:
    """Without the score and the records. `batch` is like a step's data, unless it is None."""
    like = start.like
    project = call.options.project and _projection(call.options.project, like)
    if call.options.bounds is not None:
        project = read_bounds(call.options.bounds, like)
    on = functools.partial(stage_user_cost, call, start, settings)
    batch_cost = None if batch is None else on(batch)
    if batch_cost is None:
        cost, piece_values = on(whole), 0
    else:
        rest = shapes(settings, drop=1), np.int32(0), cost_named(call, start)
        cost, piece_values = on_all_rows(call, on, batch_cost, (like, whole, *rest))
    l1 = _l1_weights(call, like)
    return Objective(cost, batch_cost, project, l1, call.asks("cost", "step"), piece_values)


def with_observers(
    objective: Objective, call: Call, start: Start, settings: Any, opt_state: Any
) -> Objective:
    """With the score and the records, which may read an optimizer's state of these shapes."""
    roles = call.observers
    observed = {name: settings[name] for role in roles for name in call.route(role).values()}
    names = frozenset(name for name in Named._fields for role in roles if call.asks(role, name))
    objective = dataclasses.replace(objective, observed=tuple(observed), observed_names=names)
    named = objective.for_observers(shapes(np.int32(0)), shapes(opt_state), start.model_state_like)
    arguments = start.like, shapes(observed, drop=1), named
    score, record = _score(call, *arguments), _record(call, objective.metrics, *arguments)
    return dataclasses.replace(objective, score=score, record=record)


def cost_named(call: Call, start: Start) -> Named:
    """The shapes of what the cost gets by name."""
    step = shapes(np.int32(0)) if call.asks("cost", "step") else None
    return Named(step, None, start.model_state_like)


def asked(call: Call, role: str, named: Named) -> dict[str, Any]:
    """The keywords that the function in this role asks for."""
    names = Named._fields if role != "cost" else ("step", "model_state")
    own = {name: getattr(named, name) for name in names if call.asks(role, name)}
    return {name: bits_as_keys(value) for name, value in own.items()}


def stage_user_cost(call: Call, start: Start, settings: Any, data: Any) -> Staged:
    """`data` is the call's, or like a batch."""
    rows = n_rows(call.cost, call.data) if call.takes("n_rows") else 0
    if rows and call.stream is not None:
        staged, doubled = (_stage_cost(call, start, settings, data, n) for n in (rows, 2 * rows))
        if digest(staged, {}) != digest(doubled, {}):
            raise ValueError(
                "The cost depends on n_rows, and a stream has no row count: bind one, as in "
                "functools.partial(cost, n_rows=50_000)."
            )
    return _stage_cost(call, start, settings, data, rows)


def _stage_cost(call: Call, start: Start, settings: Any, data: Any, rows: int) -> Staged:
    has_aux, like = bool(call.options.has_aux), start.like

    def cost(params: Any, data: Any, settings: Any, step: Any, named: Named) -> tuple[Any, Any]:
        filled = pick(call.route("cost"), settings) | asked(call, "cost", named)
        if call.takes("key"):
            filled["key"] = derived_key(settings["seed"], _NOISE, step)
        if rows:
            filled["n_rows"] = rows
        result = call.cost(params, *data, **filled)
        if named.model_state is not None:
            value, metrics, state = split_result(result, has_aux, named.model_state)
            return value, _named(metrics) | {NEXT_STATE: state}
        if not has_aux:
            return result, {}
        if not is_pair(result):
            raise TypeError("With has_aux=True, the cost must return a pair: (cost, metrics).")
        return result[0], _named(result[1])

    named = cost_named(call, start)
    arguments = like, data, shapes(settings, drop=1), np.int32(0), named
    code = "cost", call.cost, dict(call.route("cost")), rows, has_aux
    seen = like, data, named.model_state
    staged = once(lambda: stage_cost(cost, *arguments), code, arguments, seen)
    refuse_altered_numbers(call.cost, staged, *arguments[:3], *shapes(arguments[3:]))
    return staged


def _named(tree: Any) -> dict[str, jax.Array]:
    """A pytree of metrics as one flat dict."""
    named = {
        jax.tree_util.keystr(path, simple=True, separator=".") or "aux": jnp.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    if taken := named.keys() & {"step", "cost", NEXT_STATE}:
        raise ValueError(f"The history has its own {taken.pop()!r}: give the metric another name.")
    return named


def _keywords(call: Call, role: str, settings: Any, named: Named) -> dict[str, Any]:
    return pick(call.route(role), settings) | asked(call, role, named)


def _record(call: Call, metrics: Mapping[str, Any], *arguments: Any) -> Staged | None:
    if not (record := call.options.record):
        return None

    def values(params: Any, settings: Any, named: Named) -> dict[str, jax.Array]:
        own = {name: _keywords(call, record_role(name), settings, named) for name in record}
        return _named({name: f(params, **own[name]) for name, f in record.items()})

    staged = stage(values, *arguments)
    refuse_altered_numbers(dict(record), staged, *arguments)
    if both := staged.result.keys() & metrics.keys():
        raise ValueError(
            f"{both.pop()!r} names both a metric of the cost and a record: rename one."
        )
    return staged


def _score(call: Call, *arguments: Any) -> Staged | None:
    if (score := call.options.score) is None:
        return None

    def value(params: Any, settings: Any, named: Named) -> jax.Array:
        result = jnp.asarray(score(params, **_keywords(call, "score", settings, named)))
        with lenient():
            return result * 1.0

    staged = stage(value, *arguments)
    refuse_altered_numbers(score, staged, *arguments)
    if staged.result.shape:
        raise ValueError(f"score must return a scalar, not shape {staged.result.shape}.")
    return staged


def _projection(project: Callable[[Any], Any], like: Any) -> Staged:
    def checked(params: Any) -> Any:
        projected = named_like(project(params), params)
        if not alike(*(jax.tree.map(jnp.shape, tree) for tree in (projected, params))):
            raise ValueError("project must return parameters shaped like those that it is given.")
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), projected, params)

    staged = stage(checked, like)
    refuse_altered_numbers(project, staged, like)
    return staged


def _l1_weights(call: Call, like: Any) -> Any:
    """The weight of each leaf in the L1 penalty. One number for all spares an intercept."""
    l1, dtype = 1.0 if "l1" in call.swept else call.options.l1, real_dtype(like)
    if l1 is None:
        return None
    if isinstance(like, Linear) and not isinstance(l1, Linear):
        l1 = dataclasses.replace(like, coef=l1, intercept=None if like.intercept is None else 0.0)
    for weight in jax.tree.leaves(l1):
        check_numbers("l1", weight, zero=True)
    weights = jax.tree.broadcast(named_like(l1, like), like)
    return jax.tree.map(lambda weight: jnp.asarray(weight, dtype), weights)
