"""Digests that are the same in any process, and however the arrays are sharded."""

import hashlib
import re
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxgd.core.arrays import is_table, numeric_columns
from jaxgd.core.tracing.reach import is_installed, is_plain, reachable
from jaxgd.core.tracing.recipes import nested_code
from jaxgd.core.tracing.staging import Staged, structure
from jaxgd.core.vectors import scramble

_PLACEMENT = re.compile(r"name|.*(sharding|mesh|layout).*")  # parameters that change no value
_CALLBACKS = ("pure_callback", "io_callback")
_SMALL = 2**16  # NumPy sums this many entries sooner than XLA compiles


def digest(tree: Any, sums: dict[int, tuple[Any, str]]) -> str:
    """Of arrays, staged functions and plain values. `sums` saves reading an array twice."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Staged):
            numbers = digest((leaf.constants, leaf.literals), sums)
            return _stable(structure(leaf.program.jaxpr)), numbers
        if not hasattr(leaf, "shape"):
            return leaf
        if id(leaf) not in sums:
            sums[id(leaf)] = leaf, f"{leaf.dtype} {leaf.shape} {_checksum(leaf)}"
        return sums[id(leaf)][1]

    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, Staged))
    described = [(jax.tree_util.keystr(path), describe(leaf)) for path, leaf in pairs]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def _stable(key: Any) -> Any:
    """A key of `structure`, without addresses, devices or anything else that a process owns."""
    first = key[0] if isinstance(key, tuple) and key else None
    if isinstance(first, Primitive) and first.name in _CALLBACKS:
        parameters = dict(key[1])
        if parameters["result_avals"]:  # or else it only reports
            return _stable(key[1:]), _python(parameters["callback"])
    if isinstance(key, tuple):
        return [_stable(item) for item in key if not _is_incidental(item)]
    if isinstance(key, frozenset):
        return sorted(repr(_stable(item)) for item in key)
    if isinstance(key, ShapedArray):
        return str(key.dtype), key.shape
    if isinstance(key, Primitive | bytes | int):
        return str(key)
    return re.sub(r"0x[0-9a-f]+", "", repr(key))


def _python(callback: Any) -> list[Any]:
    """The code that a callback runs and the values that it can read, which no trace shows."""

    def describe(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
            return value.shape, hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
        if is_table(value):
            return [(name, describe(column)) for name, column in numeric_columns(value)]
        if isinstance(value, types.FunctionType) and not is_installed(value):
            codes = nested_code(value.__code__)
            return [(c.co_code, c.co_names, [*filter(is_plain, c.co_consts)]) for c in codes]
        return repr(value) if is_plain(value) else getattr(value, "__name__", type(value).__name__)

    return [describe(value) for _, value in reachable(callback, "")]


def _is_incidental(item: Any) -> bool:
    named = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
    return named and (item[1] is None or bool(_PLACEMENT.fullmatch(item[0])))


def _checksum(array: Any) -> list[int]:
    """Computed where the array lies, so that sharded data are not gathered."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and (array.size > _SMALL or not array.is_fully_replicated):
        return np.asarray(_sums_on_devices(array, jnp)).tolist()
    return _sums(np.asarray(array, order="C"), np).tolist()


def _sums(array: Any, xp: Any) -> Any:
    """Two sums of the entries' bits, each scrambled with its place. Shards add up in any order."""
    array = array.astype(np.uint8) if array.dtype == bool else array
    bits = array[..., None].view(f"u{min(4, array.dtype.itemsize)}").astype(np.uint32)
    place = xp.zeros((1,) * bits.ndim, np.uint32)
    for axis, length in enumerate(bits.shape):
        index = xp.arange(length, dtype=np.uint32).reshape(-1, *[1] * (bits.ndim - 1 - axis))
        place = place * np.uint32(length) + index
    once = scramble(bits + scramble(place))
    return xp.stack([once.sum(dtype=np.uint32), scramble(once ^ place).sum(dtype=np.uint32)])


_sums_on_devices = jax.jit(_sums, static_argnums=1)
