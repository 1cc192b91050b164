"""Gives the arrays that a function closes over the same precision check as its arguments."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgd.core.precision import narrow
from jaxgd.core.recipes import in_library, nested_code
from jaxgd.core.staging import Staged

_MOST_LOOKS = 1000


def refuse_ruined_constants(function: Callable[..., Any], staged: Staged) -> None:
    """Raises if the trace holds a 32-bit copy of an array that 32 bits would ruin.

    An array that the function first shifts or scales in NumPy has no such copy, and may be fine.
    """
    constants = [c for c in staged.constants if isinstance(c, np.ndarray)]
    if not constants:
        return
    for name, array in _arrays(function):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        twins = [c for c in constants if (c.shape, c.dtype) == (array.shape, dtype)]
        if twins and dtype != array.dtype:
            with np.errstate(over="ignore"):
                rounded = array.astype(dtype)
            if any(np.array_equal(rounded, twin, equal_nan=True) for twin in twins):
                narrow(array, name)


def _arrays(function: Callable[..., Any]) -> Iterator[tuple[str, np.ndarray]]:
    """The NumPy arrays of numbers within a function's reach, nearest first, with their names."""
    found, seen = [("the cost", function)], {id(function)}
    for name, value in found:
        if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
            yield name, value
        for own, part in _parts(name, value):
            if len(found) == _MOST_LOOKS:
                break
            if id(part) not in seen:
                seen.add(id(part))
                found.append((own, part))


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        for own, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is still empty
                yield own, cell.cell_contents
        if not in_library(value.__globals__.get("__name__")):
            names = (own for code in nested_code(value.__code__) for own in code.co_names)
            yield from ((own, value.__globals__[own]) for own in names if own in value.__globals__)
    elif isinstance(value, functools.partial):
        yield from [
            (name, value.func),
            ("args", value.args),
            *value.keywords.items(),
        ]
    elif isinstance(value, types.MethodType):
        yield from [(name, value.__func__), ("self", value.__self__)]
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key!r}]", item) for key, item in items)
    elif not isinstance(value, types.ModuleType | type):
        yield from ((f"{name}.{k}", v) for k, v in getattr(value, "__dict__", {}).items())
