"""Keeps each coefficient of a `Linear` with its own column of a data frame."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgd.core.arrays import column_names
from jaxgd.core.checks.inputs import bound_keywords
from jaxgd.core.linear import Linear, check_columns
from jaxgd.problem.options import Options


def with_checked_columns(start: Any, cost: Any, data: tuple[Any, ...], options: Options) -> Any:
    """Refuses frames that do not match the start's columns. A start with none gets the frame's."""
    # The columns of each model in the start, or in the result that it continues.
    nodes = jax.tree.leaves(start, is_leaf=lambda node: isinstance(node, Linear))
    models = dict.fromkeys(node.columns for node in nodes if isinstance(node, Linear))
    if not models:
        return start
    bound = [bound_keywords(f) for f in (cost, options.score, *(options.record or {}).values())]
    arguments = jax.tree.leaves((data, bound), is_leaf=lambda node: isinstance(node, list))
    frames = [names for names in map(column_names, arguments) if names]
    for expected in filter(None, models):
        alike = [names for names in frames if len(names) == len(expected)]
        # A frame with other names may be something else, such as the targets.
        shuffled = [names for names in alike if set(names) == set(expected)]
        for names in shuffled or alike[:1] * (len(models) == 1):
            check_columns(expected, names)
    names = column_names(data[0]) if data else None
    if isinstance(start, Linear) and start.columns is None and names:
        fits = np.shape(start.coef)[:1] == (len(names),)
        return dataclasses.replace(start, columns=names) if fits else start
    return start
