"""Settings that are not numbers, as plain values: for tables, and to be stored and compared."""

import collections
import re
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxgd.problem.optimizers import is_ready
from jaxgd.problem.settings.grid import absent, classes, plain


def table_labels(axis: str, column: np.ndarray) -> np.ndarray:
    """Values that a data frame can hold: a function by its name, and other objects as text.

    A ready optimizer has nothing readable, so it goes by its place among the axis's values.
    """
    if column.dtype != object:
        return column
    labels = [
        f"{axis}[{place}]" if is_ready(value) else str(getattr(value, "__name__", value))
        for place, value in zip(classes([column], len(column)), column, strict=True)
    ]
    return np.where(absent(column), "", labels)


def hashable(value: Any) -> Any:
    """A setting as the key of a dict."""
    value = plain(value)
    return value if isinstance(value, Hashable) else _with_tuples(_label(value))


def encoded(settings: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    return [{"name": name, **_encoded(column)} for name, column in settings.items()]


def decoded(axes: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    def column(axis: dict[str, Any]) -> np.ndarray:
        return np.fromiter(map(_with_tuples, axis["labels"]), object)[axis["index"]]

    return {axis["name"]: axis["values"] if "values" in axis else column(axis) for axis in axes}


def _encoded(column: np.ndarray) -> dict[str, Any]:
    """Numbers as they are. Anything else as its distinct values, and an index for each lane."""
    if column.dtype.kind in "biuf":
        return {"values": column}
    _, firsts, index = np.unique(classes([column], len(column)), True, True)
    labels, seen = [], collections.Counter[str]()
    for value in column[firsts]:
        label = _label(value)
        seen[repr(label)] += 1  # two lambdas are two settings, although they have one name
        labels.append(label if seen[repr(label)] == 1 else f"{label} #{seen[repr(label)]}")
    return {"labels": labels, "index": index}


def _label(value: Any) -> Any:
    """A setting as JSON. A function goes by its name."""
    value = plain(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, list):
        return [_label(item) for item in value]
    return re.sub(r" at 0x[0-9a-f]+", "", str(getattr(value, "__name__", value)))


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
