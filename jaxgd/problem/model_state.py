"""State that travels beside the parameters, and that the cost updates in place of the optimizer."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.keys import KeyBits, is_key, keys_as_bits
from jaxgd.core.precision import narrow


def as_model_state(state: Any) -> Any:
    """With every leaf an array, and every key as its bits. Integers stay integers."""

    def convert(path: Any, leaf: Any) -> Any:
        name = f"model_state{jax.tree_util.keystr(path)}"
        if isinstance(leaf, jax.Array):
            return leaf.astype(leaf.dtype) if leaf.weak_type else leaf
        if not isinstance(leaf, np.ndarray | np.generic | numbers.Number):
            raise TypeError(
                f"{name} is {leaf!r:.60}, but every leaf of the model state must be a number or an "
                "array. For a state of each lane's own, pass a function of a key and the axes."
            )
        return narrow(np.array(leaf), name)

    return jax.tree.map_with_path(convert, keys_as_bits(state))


def split_result(result: Any, has_aux: bool, like: Any) -> tuple[Any, Any, Any]:
    """A stateful cost's value, metrics and next state. `like` is the state that it was given."""
    form = "(cost, (model_state, metrics))" if has_aux else "(cost, model_state)"
    if not is_pair(result) or (has_aux and not is_pair(result[1])):
        raise TypeError(f"With model_state{' and has_aux' * has_aux}, the cost must return {form}.")
    state, metrics = result[1] if has_aux else (result[1], {})
    state = keys_as_bits(state)
    if jax.tree.structure(state) != jax.tree.structure(like):
        given, found = _leaf_names(like), _leaf_names(state)
        odd = [f"it has no {name}" for name in given if name not in found]
        odd += [f"it also has {name}" for name in found if name not in given]
        raise TypeError(
            f"The cost must return {form}, with a state of the structure that it was given, but "
            f"{odd[0] if odd else 'its containers differ'}."
            + " To return metrics too, pass has_aux=True."
            * (not has_aux and is_pair(state))
        )
    return result[0], metrics, jax.tree.map_with_path(_conformed, state, like)


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _leaf_names(tree: Any) -> list[str]:
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, KeyBits))
    return [f"model_state{jax.tree_util.keystr(path)}" for path, _ in pairs]


def _conformed(path: Any, new: Any, old: Any) -> jax.Array:
    is_number = type(new) in (int, float)  # which has no dtype of its own
    new = jnp.asarray(new)
    kinds = [jnp.issubdtype(x.dtype, jnp.floating) for x in (new, old)]
    casts = all(kinds) or (is_number and kinds[1] >= kinds[0] and not is_key(old))
    if new.shape != old.shape or not (casts or new.dtype == old.dtype):
        raise TypeError(
            f"model_state{jax.tree_util.keystr(path)} goes into the cost as {old.dtype}"
            f"{list(old.shape)} and comes out as {new.dtype}{list(new.shape)}. Start it with the "
            "shape and dtype that it is to keep, as 0.0 in place of 0."
        )
    return new.astype(old.dtype)
