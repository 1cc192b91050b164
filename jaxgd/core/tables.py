"""Hands results out as data frames."""

import importlib.util
from collections.abc import Mapping
from typing import Any

_BACKENDS = ("pandas", "polars", "pyarrow")


def frame(columns: Mapping[str, Any], backend: str | None) -> Any:
    """A frame of `backend`: by default the first of `_BACKENDS` that is installed."""
    import narwhals as nw

    chosen: Any = backend or next(filter(importlib.util.find_spec, _BACKENDS), None)
    if chosen is None:
        raise ModuleNotFoundError("A table needs a data frame library: run pip install pandas.")
    return nw.from_dict(columns, backend=chosen).to_native()
