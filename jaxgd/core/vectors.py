"""Sees a pytree of parameters as one real vector."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import Array, namespace, xp

_VALUES_AT_ONCE = 2**27


def real_dtype(tree: Any) -> np.dtype:
    """The real dtype that holds every leaf, and is at least float32."""
    wide = any(jnp.finfo(leaf.dtype).bits == 64 for leaf in jax.tree.leaves(tree))
    return np.dtype(np.float64 if wide else np.float32)


def coarsest_eps(tree: Any) -> float:
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(tree))


def rounding_units(tree: Any) -> Array:
    """The rounding unit of each entry of `flatten(tree)`."""
    leaves, dtype = jax.tree.leaves(tree), real_dtype(tree)
    full = namespace(*leaves).full
    return xp.concatenate([full(size(leaf), coarsest_eps(leaf), dtype) for leaf in leaves])


def is_complex(leaf: Any) -> bool:
    return leaf.dtype.kind == "c"


def size(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * (1 + is_complex(leaf)) for leaf in jax.tree.leaves(tree))


def flatten(tree: Any, xp: Any = jnp) -> Any:
    """The leaves end to end. A complex leaf gives its real part, then its imaginary part."""
    dtype = real_dtype(tree)
    parts = [
        xp.ravel(xp.asarray(part)).astype(dtype)
        for leaf in jax.tree.leaves(tree)
        for part in ((leaf.real, leaf.imag) if is_complex(leaf) else (leaf,))
    ]
    return xp.concatenate(parts)


def unflatten(vector: Any, like: Any) -> Any:
    """Undoes `flatten`, to the shapes and dtypes of `like`. Leading axes of `vector` are kept."""
    leaves, structure = jax.tree.flatten(like)
    rebuilt, at = [], 0
    for leaf in leaves:
        n = math.prod(leaf.shape)
        part = vector[..., at : at + n]
        if is_complex(leaf):
            part = part + 1j * vector[..., at + n : at + 2 * n]
        rebuilt.append(part.reshape((*vector.shape[:-1], *leaf.shape)).astype(leaf.dtype))
        at += size(leaf)
    return structure.unflatten(rebuilt)


def norm(vectors: Array) -> Array:
    """The Euclidean norm along the last axis, safe where the squares would over- or underflow."""
    if isinstance(vectors, np.ndarray) and len(vectors) > 16 > vectors.shape[-1]:
        vectors = np.asfortranarray(vectors)  # NumPy is slow to reduce along a short last axis
    largest = abs(vectors).max(-1, keepdims=True)
    unit = vectors / xp.where(largest > 0, largest, 1)
    return largest[..., 0] * xp.sqrt((unit * unit).sum(-1))


def ratio(numerator: Array, denominator: Array) -> Array:
    """Zero over zero is zero."""
    return xp.where(numerator == 0, 0, numerator / denominator)


def tree_norm(tree: Any, axes: int = 0) -> Array:
    """The norm for each entry of the leading `axes`, leaf by leaf so that nothing is copied."""
    dtype, leaves = real_dtype(tree), (abs(leaf) for leaf in jax.tree.leaves(tree) if leaf.size)
    norms = [norm(leaf.reshape(*leaf.shape[:axes], -1).astype(dtype)) for leaf in leaves]
    return norms[0] if len(norms) == 1 else norm(xp.stack(norms, -1))


def alike(first: Any, second: Any) -> bool:
    """Whether two pytrees have the same structure and leaves. A node's own `==` may not tell."""
    return jax.tree.flatten(first) == jax.tree.flatten(second)


def shapes(tree: Any, drop: int = 0) -> Any:
    """The tree's shapes and dtypes, without `drop` leading axes."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[drop:], leaf.dtype), tree)


def with_rows(data: Any, rows: int) -> Any:
    """The shapes of so many rows."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), data)


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def updated(tree: Any, rows: np.ndarray, some: Any) -> Any:
    """A copy on the host, with `some` in these rows."""

    def update(whole: np.ndarray, part: np.ndarray) -> np.ndarray:
        whole = whole.copy()
        whole[rows] = part
        return whole

    return jax.tree.map(update, tree, some)


def each_lane(function: Callable[..., Any], *lanes: Any) -> Any:
    """`vmap`. A lone lane is not vmapped, so that its branches stay branches."""
    if len(jax.tree.leaves(lanes)[0]) > 1:
        return jax.vmap(function)(*lanes)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(*take(lanes, 0)))


def map_rows(function: Callable[[Any], Any], rows: Any, values_each: int) -> Any:
    """`function` on every row, as many at a time as keep the values in memory bounded."""
    at_once = max(1, _VALUES_AT_ONCE // max(1, values_each))
    if at_once >= len(jax.tree.leaves(rows)[0]):
        return each_lane(function, rows)
    return jax.lax.map(function, rows, batch_size=at_once)


def random_like(v: Array, number: Any) -> Array:
    """One of a fixed series of vectors, with entries of either sign and a size from 1/2 to 3/2.

    A hash of the index compiles many times faster than JAX's generator.
    """
    offset = xp.asarray(number + 1).astype(np.uint32) * np.uint32(0x9E3779B9)
    bits = namespace(v).arange(v.size, dtype=np.uint32) + offset
    signed = scramble(bits).astype(np.int32).astype(v.dtype) / 2.0**31
    return signed + xp.where(signed < 0, -0.5, 0.5).astype(v.dtype)


def scramble(bits: Any) -> Any:
    """MurmurHash3's last step, in which each bit moves all the others."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
