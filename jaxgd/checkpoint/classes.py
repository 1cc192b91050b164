"""Gives stored pytrees the classes of the user's own model."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.checkpoint import records
from jaxgd.checkpoint.records import Record
from jaxgd.core.keys import KeyBits, is_key
from jaxgd.results.parts import Part


def as_part_like(record: Record, like: Any) -> Part:
    """Each stored node of a class becomes the node of `like` with the same fields and shapes."""
    known = {}
    for tree in _variants(like):
        for node in _nodes(tree):
            known.setdefault(_outline(records.of_tree(node), 0), jax.tree.structure(node))
    # An optimizer's state has trees of the parameters' classes, with leaves of any shape.
    used = {}

    def restored(node: Record, required: str | None) -> Any:
        structure = known.get(_outline(node, 1)) if required else used.get(_outline(node, None))
        if structure is not None:
            used[_outline(node, None)] = structure
            return structure.unflatten(jax.tree.leaves(records.as_tree(node)))
        if required and records.named_tuple(node).__module__ != node["module"]:
            shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(records.as_tree(node))]
            raise ValueError(
                f"The stored {required} has a {node['name']} with arrays of shapes "
                f"{shapes!r:.200}, and `like` has none. Pass what the run began with: the start, "
                "or a tuple of it and the model state. For a sweep over sizes, list one of each."
            )

    part, fields = records.as_part(record), {}
    for name, required in (("params", "start"), ("model_state", "model state"), ("state", None)):
        fields[name] = records.as_tree(
            record["outcome"][name], lambda n, r=required: restored(n, r)
        )
    return part._replace(outcome=dataclasses.replace(part.outcome, **fields))


def _variants(like: Any) -> Iterator[Any]:
    """As a run may have had it: whole, or filtered to its arrays or to its floats."""

    def is_float(leaf: Any) -> bool:
        return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)

    def blank(leaf: Any) -> Any:
        if not is_key(leaf):
            return jax.ShapeDtypeStruct(getattr(leaf, "shape", ()), np.float32)
        return KeyBits(jax.eval_shape(jax.random.key_data, leaf), str(jax.random.key_impl(leaf)))

    for kept in (lambda _: True, lambda leaf: hasattr(leaf, "dtype"), is_float):
        yield jax.tree.map(lambda leaf, kept=kept: blank(leaf) if kept(leaf) else None, like)


def _nodes(tree: Any) -> Iterator[Any]:
    if tree is not None and not jax.tree_util.all_leaves([tree]):
        yield tree
        for child in jax.tree.leaves(tree, is_leaf=lambda node: node is not tree):
            yield from _nodes(child)


def _outline(node: Any, lane_axes: int | None) -> Hashable:
    """Of a stored tree. It has the leaves' shapes, unless `lane_axes` is None."""
    if not isinstance(node, dict):
        return node if node is None else () if lane_axes is None else node.shape[lane_axes:]
    about = node["kind"], node.get("name"), *node.get("fields", node.get("keys", ()))
    return about, *(_outline(item, lane_axes) for item in node["items"])
