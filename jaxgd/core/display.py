"""Shows results as data frames, and as HTML in which whatever a user named stays plain text."""

import html
import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxgd.core.linear import brief

_BACKENDS = ("pandas", "polars", "pyarrow")
_ENDS = 10  # the rows that a long table shows at each end


def html_table(caption: str, columns: Mapping[str, Any]) -> str:
    """Columns of equal length. The middle of a long table is left out."""
    count = len(next(iter(columns.values())))
    shown = range(count) if count <= 3 * _ENDS else [*range(_ENDS), None, *range(-_ENDS, 0)]
    rows = (["…" if i is None else column[i] for column in columns.values()] for i in shown)
    body = "".join(_row("td", row) for row in rows)
    # The classes keep a notebook from reading dollar signs as mathematics.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(caption)}</caption>'
        f"<thead>{_row('th', columns)}</thead><tbody>{body}</tbody></table>"
    )


def html_record(caption: str, values: Mapping[str, Any]) -> str:
    """A table of one row."""
    return html_table(caption, {name: [value] for name, value in values.items()})


def cell(value: Any) -> str:
    """A value in a few characters. A function goes by its name."""
    value = value.item() if isinstance(value, np.generic) else value
    return "" if value is None else brief(getattr(value, "__name__", value))


def _row(tag: str, values: Iterable[Any]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell(value))}</{tag}>' for value in values)}</tr>"


def frame(columns: Mapping[str, Any], backend: str | None) -> Any:
    """A frame of `backend`: by default the first of `_BACKENDS` that is installed."""
    import narwhals as nw

    chosen: Any = backend or next(filter(importlib.util.find_spec, _BACKENDS), None)
    if chosen is None:
        raise ModuleNotFoundError("A table needs a data frame library: run pip install pandas.")
    return nw.from_dict(columns, backend=chosen).to_native()
