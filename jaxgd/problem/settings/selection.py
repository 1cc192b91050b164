"""Chooses lanes of a grid, and joins grids."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxgd.problem.settings.grid import Grid, classes, plain, with_gaps
from jaxgd.problem.settings.labels import table_labels


def column_named(grid: Grid, name: str) -> np.ndarray:
    if name not in grid.settings:
        raise ValueError(f"The sweep has no axis {name!r}: it has {list(grid.settings)}.")
    return grid.settings[name]


def matching(grid: Grid, wanted: Mapping[str, Any]) -> np.ndarray:
    """A mask of the lanes that have, on each axis, the value or one of a list of values."""
    mask = np.ones(grid.lanes, bool)
    for name, given in wanted.items():
        column = column_named(grid, name)
        is_many = isinstance(given, list | set | range) or getattr(given, "ndim", 0) == 1
        found = [_equal(name, column, value) for value in (given if is_many else [given])]
        mask &= np.any(found, axis=0)
    return mask


def _equal(name: str, column: np.ndarray, value: Any) -> np.ndarray:
    """A float may be rounded as in a table, and a function may go by its name."""
    value = value.item() if getattr(value, "shape", None) == () else value
    both = np.fromiter([*map(plain, column), value], object) if column.dtype == object else None
    if both is not None:
        codes = classes([both], len(both))
        mask = (codes[:-1] == codes[-1]) | (table_labels(name, column) == str(value))
    elif isinstance(value, numbers.Real) and column.dtype.kind == "f" and len(column):
        apart = abs(column - float(value))
        mask = (column == value) | (apart <= min(np.fmin.reduce(apart), 1e-5 * abs(float(value))))
    else:
        mask = column == value if np.isscalar(value) else np.zeros(len(column), bool)
    if not mask.any():
        known = [*dict.fromkeys(table_labels(name, column).tolist())]
        raise ValueError(f"No lane has {name}={value!r:.60}: its values are {known!r:.300}.")
    return mask


def selected(grid: Grid, lanes: np.ndarray) -> Grid:
    """Its shape has the grid's axes, if these lanes are a grid themselves."""
    kept = [np.unique(places) for places in np.unravel_index(lanes, grid.shape)]
    shape = tuple(map(len, kept))
    is_grid = np.prod(shape) == len(lanes) and (np.diff(lanes) > 0).all()
    settings = {name: column[lanes] for name, column in grid.settings.items()}
    return grid._replace(settings=settings, shape=shape if is_grid else (len(lanes),))


def joined(grids: Sequence[Grid]) -> Grid:
    """Their lanes one after another. An axis that a grid lacks is absent from its lanes."""

    def column(name: str) -> np.ndarray:
        own = [grid.settings.get(name, np.full(grid.lanes, np.nan)) for grid in grids]
        if len({part.dtype.kind for part in own}) == 1 and own[0].dtype != object:
            return np.concatenate(own)
        return with_gaps(name, [plain(value) for part in own for value in part])

    def union(field: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for grid in grids for name in getattr(grid, field)))

    settings, lanes = (
        {name: column(name) for name in union("settings")},
        sum(g.lanes for g in grids),
    )
    return Grid(settings, (lanes,), *map(union, Grid._fields[2:]))
