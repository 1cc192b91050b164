"""Recognises what Flax and Equinox keep beside a model's parameters, which is not to be trained."""

import sys
from typing import Any

import jax

_LINEN_STATE = ("batch_stats", "cache", "intermediates")


def refuse_model_state(start: Any) -> None:
    for path, node in jax.tree.leaves_with_path(start, is_leaf=lambda node: bool(_remedy(node))):
        if remedy := _remedy(node):
            own = next((f"[{n!r}]" for n in _LINEN_STATE if type(node) is dict and n in node), "")
            raise ValueError(
                f"start{jax.tree_util.keystr(path)}{own} is the model's state and not a parameter, "
                f"and every leaf of the start is trained. {remedy}, and pass the rest as "
                "model_state=, or close over it to keep it fixed."
            )


def _remedy(node: Any) -> str | None:
    """How to split a model, if `node` is state. A library that is not imported has made none."""
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox.nn")
    if nnx and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param):
        return "Start from the parameters of nnx.split(model, nnx.Param, ...)"
    if equinox and isinstance(node, equinox.State | equinox.StateIndex) and _has_arrays(node):
        return "Start from the model of eqx.nn.make_with_state"
    is_mapping = type(node) is dict or type(node).__name__ == "FrozenDict"
    if is_mapping and "params" in node and any(name in node for name in _LINEN_STATE):
        return 'Start from variables["params"]'
    return None


def _has_arrays(node: Any) -> bool:
    return any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(node))
