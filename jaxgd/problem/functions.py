"""Stages and checks the user's functions: the cost, the records, the score and the constraints."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.checks.inputs import n_rows, refuse_altered_numbers, stage_cost
from jaxgd.core.linear import Linear, named_like
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.recipes import once
from jaxgd.core.tracing.staging import Staged, stage
from jaxgd.core.vectors import alike, real_dtype, shapes
from jaxgd.problem.call import Call, pick, record_role
from jaxgd.problem.constraints import read_bounds
from jaxgd.problem.objective import Objective
from jaxgd.problem.options import check_numbers

# Far from the small numbers that a start function's own `split` of the seed's key folds in.
SHUFFLE, _NOISE = 2**31 - 1, 2**31 - 2


def derived_key(seed: jax.Array, purpose: int, index: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), index)


def stage_objective(call: Call, like: Any, data: Any, settings: Any, batch: Any) -> Objective:
    """`like` has the parameters' shapes, and `batch` those of a minibatch, if steps take one."""
    project = call.options.project and _projection(call.options.project, like)
    if call.options.bounds is not None:
        project = read_bounds(call.options.bounds, like)
    cost = stage_user_cost(call, like, data, settings)
    batch_cost = batch and stage_user_cost(call, like, batch, settings)
    roles = ("score", *map(record_role, call.options.record or ()))
    observed = {name: settings[name] for role in roles for name in call.route(role).values()}
    arguments = like, shapes(observed, drop=1)
    score, record = _score(call, *arguments), _record(call, cost.result[1], *arguments)
    l1 = _l1_weights(call, like)
    return Objective(cost, batch_cost, project, l1, score, record, tuple(observed))


def stage_user_cost(call: Call, like: Any, data: Any, settings: Any) -> Staged:
    """`data` is the call's, or the shapes of a batch."""
    rows = n_rows(call.cost, call.data) if call.takes("n_rows") else 0

    def cost(params: Any, data: Any, settings: Any, step: jax.Array) -> tuple[Any, Any]:
        filled = pick(call.route("cost"), settings)
        if call.takes("key"):
            filled["key"] = derived_key(settings["seed"], _NOISE, step)
        if rows:
            filled["n_rows"] = rows
        result = call.cost(params, *data, **filled)
        if not call.options.has_aux:
            return result, {}
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("With has_aux=True, the cost must return a pair: (cost, metrics).")
        return result[0], _named(result[1])

    arguments = like, data, shapes(settings, drop=1), np.int32(0)
    code = "cost", call.cost, dict(call.route("cost")), rows, bool(call.options.has_aux)
    staged = once(lambda: stage_cost(cost, *arguments), code, arguments, (like, data))
    refuse_altered_numbers(call.cost, staged, *arguments[:3], shapes(arguments[3]))
    return staged


def _named(tree: Any) -> dict[str, jax.Array]:
    """A pytree of metrics as one flat dict."""
    named = {
        jax.tree_util.keystr(path, simple=True, separator=".") or "aux": jnp.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    if taken := named.keys() & {"step", "cost"}:
        raise ValueError(f"The history has its own {taken.pop()!r}: give the metric another name.")
    return named


def _record(call: Call, metrics: Mapping[str, Any], *arguments: Any) -> Staged | None:
    if not (record := call.options.record):
        return None

    def values(params: Any, settings: Any) -> dict[str, jax.Array]:
        own = {name: pick(call.route(record_role(name)), settings) for name in record}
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

    def value(params: Any, settings: Any) -> jax.Array:
        result = jnp.asarray(score(params, **pick(call.route("score"), settings)))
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
