"""Gives every optax optimizer the calling convention that most of them share.

That is `update(gradient, state, params, value=, grad=, value_fn=)`, where `params` are the ones to
evaluate, and the ones at which the gradient was taken.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import DifferentiallyPrivateAggregateState, ScheduleFreeState

_USUAL = ("value", "grad", "value_fn")
# An optimizer's type does not say which extra arguments it takes, so they are tried in turn.
_EXTRAS = (_USUAL, (*_USUAL, "obj_fn", "grad_fn"), ("obj_fn",), ("grad_fn",), ("value",), ())


def averaging_state(state: Any, iterate: Any) -> dict[str, Any]:
    """The state of an optimizer that steps from `iterate`, and evaluates an average elsewhere."""
    return {"optimizer": state, "training_iterate": iterate}


def is_averaging(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() == averaging_state(None, None).keys()


class Adapted(optax.GradientTransformationExtraArgs):
    """A transformation that keeps to the convention already."""


def adapted(optimizer: Any, project: Callable[[Any], Any] | None = None) -> Any:
    """`project` is applied to a training iterate that is not the parameters themselves."""
    if isinstance(optimizer, Adapted):
        return optimizer

    def init(params: Any) -> Any:
        if _needs_pairing(optimizer, params):
            synced = optax.LookaheadParams.init_synced(params)
            return averaging_state(optimizer.init(synced), params)
        state = optimizer.init(params)
        if states_in(state, DifferentiallyPrivateAggregateState):
            raise TypeError(
                "This optimizer clips each row's gradient, and jaxgd computes only their mean, "
                "which would not be private. Use a hand-written loop with jax.vmap(jax.grad(...))."
            )
        return averaging_state(state, params) if states_in(state, ScheduleFreeState) else state

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if not is_averaging(state):
            gradient = updates.fast if states_in(state, optax.LookaheadState) else updates
            return _update(optimizer, gradient, state, params, extra)
        state, iterate = state["optimizer"], state["training_iterate"]
        value, gradient = _value_and_gradient(extra["value_fn"], iterate)
        extra |= {"value": value, "grad": gradient}
        lookahead = states_in(state, optax.LookaheadState)
        before = optax.LookaheadParams(iterate, params) if lookahead else iterate
        updates, state = _update(optimizer, gradient, state, before, extra)
        iterate = optax.apply_updates(iterate, updates.fast if lookahead else updates)
        iterate = iterate if project is None else project(iterate)
        if lookahead:
            return updates.slow, averaging_state(state, iterate)
        own = states_in(state, ScheduleFreeState)[0]
        average = optax.contrib.schedule_free_eval_params(own, iterate)
        return optax.tree.sub(average, params), averaging_state(state, iterate)

    return Adapted(init, update)


def first_update(optimizer: Any, params: Any) -> Any:
    """Its own first state and update, on stand-ins for the cost and the gradient."""

    def value_fn(params: Any) -> Any:
        return optax.tree.sum(optax.tree.real(params))

    params = _wide(params)
    own = optax.LookaheadParams.init_synced(params) if _needs_pairing(optimizer, params) else params
    state = optimizer.init(own)
    gradient = own.fast if states_in(state, optax.LookaheadState) else params
    extra = {"value": value_fn(params), "grad": gradient, "value_fn": value_fn}
    return state, _update(optimizer, gradient, state, own, extra)


def states_in(state: Any, kind: type) -> list[Any]:
    """The parts of an optimizer's state that are of this class."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _needs_pairing(optimizer: Any, params: Any) -> bool:
    """Whether it is a lookahead optimizer, and `params` are not yet a fast and a slow copy."""
    if isinstance(params, optax.LookaheadParams):
        return False
    try:
        state = jax.eval_shape(
            lambda params: optimizer.init(optax.LookaheadParams.init_synced(params)), params
        )
    except Exception:  # it has masks or labels shaped like the parameters, so it takes no pair
        return False
    return bool(states_in(state, optax.LookaheadState))


def _update(optimizer: Any, gradient: Any, state: Any, params: Any, extra: dict[str, Any]) -> Any:
    def grad_fn(params: Any, _: Any) -> Any:
        return _value_and_gradient(extra["value_fn"], params)[1]

    offered, errors = {**extra, "obj_fn": extra.get("value_fn"), "grad_fn": grad_fn}, []
    for names in _EXTRAS:
        try:
            return optimizer.update(gradient, state, params, **{n: offered.get(n) for n in names})
        except (TypeError, ValueError) as error:
            errors.append(error)
    unexpected = "unexpected keyword argument"
    raise next((error for error in errors if unexpected not in str(error)), errors[0])


def widened(optimizer: Any) -> Any:
    """An adapted optimizer that works in float32 where the parameters have 16 bits."""

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        def value_fn(own: Any) -> Any:
            return _wide(extra["value_fn"](optax.tree.cast_like(own, params)))

        known = _wide({"value": extra["value"], "grad": updates})
        return optimizer.update(known["grad"], state, _wide(params), value_fn=value_fn, **known)

    return Adapted(lambda params: optimizer.init(_wide(params)), update)


def _wide(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, "f")), tree)


def _value_and_gradient(function: Callable[[Any], jax.Array], params: Any) -> tuple[jax.Array, Any]:
    """The value, and the ascent direction, of which JAX's gradient is the complex conjugate."""
    value, gradient = jax.value_and_grad(function)(params)
    return value, optax.tree.conj(gradient)
