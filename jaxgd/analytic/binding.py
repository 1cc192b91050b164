"""Readies a cost and its data as `minimize` would, for one evaluation on all the rows."""

import functools
from collections.abc import Callable
from typing import Any

from jaxgd.core.checks.inputs import as_data, declares, n_rows, with_checked_keywords


def bound(cost: Callable[..., Any], data: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The cost with `n_rows` filled, if it declares that, and the data as arrays."""
    cost = with_checked_keywords(cost)
    data = as_data(cost, data)
    if declares(cost, "n_rows", 1 + len(data)) and (rows := n_rows(cost, data)):
        cost = functools.partial(cost, n_rows=rows)
    return cost, data
