"""Stages and checks the user's functions: the cost, the records, the score and the constraints."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.closures import refuse_ruined_constants
from jaxgd.core.inputs import stage_cost
from jaxgd.core.linear import Linear
from jaxgd.core.recipes import once
from jaxgd.core.staging import Staged, stage
from jaxgd.core.vectors import real_dtype, shapes
from jaxgd.descent.batches import noise_key
from jaxgd.descent.call import Call, pick
from jaxgd.descent.options import check_numbers


def stage_user_cost(call: Call, like: Any, data: Any, settings: Any, rows: int) -> Staged:
    def cost(params: Any, data: Any, settings: Any, step: jax.Array) -> tuple[Any, Any]:
        filled = pick(call.routes.cost, settings)
        if call.takes("key"):
            filled["key"] = noise_key(settings["seed"], step)
        if call.takes("n_rows") and rows:
            filled["n_rows"] = rows
        result = call.cost(params, *data, **filled)
        if not call.options.has_aux:
            return result, {}
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("With has_aux=True, the cost must return a pair: (cost, metrics).")
        return result[0], _named(result[1])

    arguments = like, data, shapes(settings, drop=1), np.int32(0)
    code = "cost", call.cost, dict(call.routes.cost), rows, bool(call.options.has_aux)
    staged = once(lambda: stage_cost(cost, *arguments), code, arguments, (like, data))
    refuse_ruined_constants(call.cost, staged)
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


def stage_record(record: Any, like: Any, metrics: Mapping[str, Any]) -> Staged | None:
    if not record:
        return None
    staged = stage(lambda params: _named({name: f(params) for name, f in record.items()}), like)
    if both := staged.result.keys() & metrics.keys():
        raise ValueError(
            f"{both.pop()!r} names both a metric of the cost and a record: rename one."
        )
    return staged


def stage_score(score: Callable[[Any], Any], like: Any) -> Staged:
    staged = stage(lambda params: jnp.asarray(score(params)) * 1.0, like)
    refuse_ruined_constants(score, staged)
    if staged.result.shape:
        raise ValueError(f"score must return a scalar, not shape {staged.result.shape}.")
    return staged


def stage_projection(project: Callable[[Any], Any], like: Any) -> Staged:
    def checked(params: Any) -> Any:
        projected = project(params)
        if jax.tree.map(jnp.shape, projected) != jax.tree.map(jnp.shape, params):
            raise ValueError("project must return parameters shaped like those that it is given.")
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), projected, params)

    return stage(checked, like)


def l1_weights(call: Call, like: Any) -> Any:
    """The weight of each leaf in the L1 penalty. One number for all spares an intercept."""
    l1, dtype = 1.0 if "l1" in call.swept else call.options.l1, real_dtype(like)
    if l1 is None:
        return None
    if isinstance(like, Linear) and not isinstance(l1, Linear):
        l1 = dataclasses.replace(like, coef=l1, intercept=None if like.intercept is None else 0.0)
    for weight in jax.tree.leaves(l1):
        check_numbers("l1", weight, zero=True)
    return jax.tree.map(lambda weight: jnp.asarray(weight, dtype), jax.tree.broadcast(l1, like))
