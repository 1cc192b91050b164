"""Gives the arrays that a function closes over the same precision check as its arguments.

A trace holds only their 32-bit copies, so each doubtful copy is matched with its source. An array
that the function first shifts or scales in NumPy leaves no such copy, and may be fine.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgd.core.arrays import numeric_columns
from jaxgd.core.precision import blurred_columns, narrow, refuse_blurred
from jaxgd.core.tracing.reach import is_plain, reachable
from jaxgd.core.tracing.staging import Staged

_LARGE = 1024  # a column of one smaller value is too common to be doubted


@np.errstate(over="ignore", invalid="ignore")
def refuse_ruined_constants(function: Any, staged: Staged) -> None:
    if jax.dtypes.canonicalize_dtype(float) == np.float64:
        return
    arrays = [c for c in staged.constants if isinstance(c, np.ndarray) and c.size > 1]
    arrays = [c for c in arrays if c.dtype in (np.float32, np.int32, np.uint32)]
    if not (doubtful := [column for array in arrays for column in _doubtful(array)]):
        return
    sources = list(_sources(function))
    for copy in doubtful:
        matches = [(name, part) for name, whole in sources if len(part := _part(whole, copy))]
        if any(part.dtype.itemsize < 8 for _, part in matches):
            continue  # the user's own 32-bit copy
        for name, part in matches[:1]:
            narrow(part, name)
        # Computed in NumPy, it has no source. Rounding shows in its last bits, which are in use.
        if not matches and copy.dtype.kind == "f" and np.ptp(copy) and (copy.view("i") % 2).any():
            refuse_blurred("An array that is computed in NumPy", copy)


def _doubtful(array: np.ndarray) -> Iterator[np.ndarray]:
    """The columns that may have lost their meaning on the way to 32 bits."""
    table = array.reshape(len(array), -1) if len(array) > 1 else array.reshape(-1, 1)
    if array.dtype.kind != "f":  # large ones may have wrapped around
        yield from table.T[np.maximum(table.max(0), -table.min(0).astype(float)) > 2**16]
        return
    blurred = blurred_columns(table)
    yield from table.T[blurred]
    first = abs(table[0])
    extreme = (first >= _LARGE) | ((first < np.finfo(np.float32).tiny) & (first > 0))
    level = np.flatnonzero(extreme & (table[0] == table[-1]))
    yield from (column for column in table.T[level] if (column == column[0]).all())
    if np.isinf(table).any():
        yield from table.T[np.isinf(table).any(0)]


def _sources(function: Any) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in reachable(function, "the function"):
        if isinstance(value, list | tuple) and is_plain(value):
            value = np.array(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.size:
            yield name, value
        else:
            yield from ((name + own, column) for own, column in numeric_columns(value))


def _part(source: np.ndarray, copy: np.ndarray) -> np.ndarray:
    """The entries of `source` that span `copy` once they are in its dtype, if it has its ends."""
    if source.dtype.kind == "f" and copy.dtype.kind != "f":
        return np.empty(0)
    rounded, low, high = source.astype(copy.dtype), np.nanmin(copy), np.nanmax(copy)
    if not ((rounded == low).any() and (rounded == high).any()):
        return np.empty(0)
    return source[(low <= rounded) & (rounded <= high)]
