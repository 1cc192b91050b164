"""Takes rows from the data, wherever they lie: on a device, or in a memory-mapped file."""

import dataclasses
import hashlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgd.core.backend import Array, bound, is_traced
from jaxgd.core.precision import narrow
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tuning import tuning
from jaxgd.problem.each import is_entries

_SAMPLE = 256  # rows
_files: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_handles = itertools.count()


@pytree
class Mapped:
    """An array that stays in its file. Compiled code has its handle, so any file serves."""

    handle: Array
    like: jax.ShapeDtypeStruct = static()

    @property
    def file(self) -> np.ndarray:
        return _files[int(self.handle)]

    def read(self, rows: Array) -> Array:
        if not is_traced((self, rows)):
            return _read(self.like.dtype, self.handle, rows)
        result = jax.ShapeDtypeStruct(rows.shape + self.like.shape[1:], self.like.dtype)
        read = bound(_read, self.like.dtype)
        return jax.pure_callback(read, result, self.handle, rows, vmap_method="broadcast_all")

    def digest(self) -> str:
        total = hashlib.sha256(f"{self.file.dtype} {self.file.shape}".encode())
        for block in blocks(self.file):
            total.update(block.tobytes())
        return total.hexdigest()


def _read(dtype: np.dtype, handle: Array, rows: Array) -> np.ndarray:
    file = np.asarray(_files[int(np.asarray(handle).flat[0])])
    return file[np.asarray(rows)].astype(dtype, copy=False)


def blocks(array: Any) -> Iterator[np.ndarray]:
    size = max(1, len(array) * tuning().block_bytes // max(1, array.nbytes))
    return (np.asarray(array[first : first + size]) for first in range(0, len(array), size))


def mapped(argument: Any, name: str) -> Any:
    """With `Mapped` for each large memory map, whose values are checked as any data's are."""

    def convert(path: Any, leaf: Any) -> Any:
        if not _is_large_file(leaf):
            return leaf
        dtype = narrow(_sample(leaf, _SAMPLE), name + jax.tree_util.keystr(path)).dtype
        _files[handle := next(_handles)] = leaf
        return Mapped(np.int32(handle), jax.ShapeDtypeStruct(leaf.shape, dtype))

    def is_leaf(node: Any) -> bool:
        return isinstance(node, list) and not any(map(_is_large_file, node[:64]))

    found = any(map(_is_large_file, jax.tree.leaves(argument, is_leaf=is_leaf)))
    return jax.tree.map_with_path(convert, argument, is_leaf=is_leaf) if found else argument


def _is_large_file(leaf: Any) -> bool:
    is_file = isinstance(leaf, np.memmap) and leaf.dtype.kind in "biufc"
    return is_file and leaf.nbytes > tuning().mapped_bytes and len(leaf) > 2


def _sample(file: np.ndarray, size: int) -> np.ndarray:
    """Evenly spaced rows. Where they could overflow, the first two are the columns' extremes."""
    rows = np.array(file[np.linspace(0, len(file) - 1, size).astype(int)])
    rows = rows.astype(rows.dtype.newbyteorder("="))
    if rows.dtype.kind in "iuf" and rows.dtype != jax.dtypes.canonicalize_dtype(rows.dtype):
        for block in blocks(file):
            rows[0] = np.fmin(rows[0], np.fmin.reduce(block))
            rows[1] = np.fmax(rows[1], np.fmax.reduce(block))
    return rows


def is_mapped(node: Any) -> bool:
    return isinstance(node, Mapped)


def has_files(data: Any) -> bool:
    return any(map(is_mapped, jax.tree.leaves(data, is_leaf=is_mapped)))


def map_files(function: Any, data: Any) -> Any:
    """`data`, with `function` of each `Mapped` in its place."""
    return jax.tree.map(lambda x: function(x) if is_mapped(x) else x, data, is_leaf=is_mapped)


def rows_of(data: Any, rows: Array) -> Any:
    def gather(leaf: Any) -> Any:
        if is_entries(leaf):
            return dataclasses.replace(leaf, rows=rows)
        if is_mapped(leaf):
            return leaf.read(rows)
        mesh = jax.typeof(leaf).sharding.mesh  # explicit sharding must be told where it goes
        whole = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None
        return leaf.at[rows].get(mode="promise_in_bounds", out_sharding=whole)

    return jax.tree.map(gather, data, is_leaf=lambda node: is_entries(node) or is_mapped(node))
