"""Turns a file's columns into the features of a linear model, and puts those in standard units."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgd.cli.reading.sources import MOST_COLUMNS
from jaxgd.cli.reading.table import Columns
from jaxgd.core.linear import Linear
from jaxgd.core.tuning import tuning

_SERIAL_DATES = 25_569, 55_153  # 1970 to 2050, as a spreadsheet counts days
_DATE = re.compile(r"date|day|time|when|created|updated", re.IGNORECASE)
_ID = re.compile(r"(?i:(^|[\W_])(id|no|nr|key|index|code|number)([\W_]|$))|[a-z](Id|ID)$")


def feature_names(columns: Sequence[str], levels: Mapping[str, Sequence[str]]) -> list[str]:
    """A category has an indicator for each level but its first, which the intercept stands for."""
    each = ([f"{n}={own}" for own in levels[n][1:]] if n in levels else [n] for n in columns)
    return [name for names in each for name in names]


@dataclass(frozen=True)
class Table(Columns):
    """With the indicators in the place of each category."""

    inputs: list[str]  # the columns that the features are made from

    @property
    def classes(self) -> tuple[str, ...] | None:
        """A text target's labels, which stand for 0 and 1."""
        return tuple(self.levels[self.target]) if self.target in self.levels else None

    def r_squared(self, error: float) -> float:
        """For a root mean squared error. It is NaN if the target is constant."""
        varies = any((block[:, -1] != self.units.mean[-1]).any() for block in self.blocks())
        return 1 - (error / self.units.scale[-1]) ** 2 if varies else math.nan

    @property
    def cells(self) -> int:
        return self.rows * (len(self.features) + 1)

    @property
    def fits_in_memory(self) -> bool:
        return self.cells <= tuning().held_cells

    def whole(self, units: "Units") -> tuple[np.ndarray, np.ndarray]:
        """X and y."""
        X, y, end = np.empty((self.rows, len(self.features))), np.empty(self.rows), 0
        for block in map(units.standardise, self.blocks()):
            start, end = end, end + len(block)
            X[start:end], y[start:end] = block[:, :-1], block[:, -1]
        return X, y

    def error(self, model: Linear) -> float:
        """The root mean squared error."""
        residuals = (model.predict(block[:, :-1]) - block[:, -1] for block in self.blocks())
        return math.hypot(*map(np.hypot.reduce, residuals)) / math.sqrt(self.rows)

    @functools.cached_property
    def units(self) -> "Units":
        origin = next(self.blocks())[0]  # which makes a constant column's mean exact
        mean = origin + sum((block - origin).sum(0) for block in self.blocks()) / self.rows
        lengths = np.hypot.reduce([np.hypot.reduce(block - mean) for block in self.blocks()])
        return Units(mean, np.where(lengths, np.abs(lengths) / math.sqrt(self.rows), 1))


@dataclass(frozen=True)
class Units:
    """Each column's mean and standard deviation, the target's last."""

    mean: np.ndarray
    scale: np.ndarray

    def standardise(self, block: np.ndarray) -> np.ndarray:
        return (block - self.mean) / self.scale

    def but_the_target(self) -> "Units":
        return Units(np.append(self.mean[:-1], 0), np.append(self.scale[:-1], 1))

    def restore(self, model: Linear) -> Linear:
        """A model of standardised columns, or a stack of them, in the file's own units."""
        coef = np.asarray(model.coef) * (self.scale[-1] / self.scale[:-1])
        level = self.mean[-1] + self.scale[-1] * np.asarray(model.intercept)
        return Linear(coef, level - coef @ self.mean[:-1])


def table_of(read: Columns, is_chosen: bool) -> Table:
    """`is_chosen`: the user has named the features."""
    # A level whose rows were all left out has no coefficient to give.
    places = {i: name for i, name in enumerate(read.features) if name in read.levels}
    seen = {
        i: np.unique(np.concatenate([np.unique(b[:, i]) for b in read.blocks()])) for i in places
    }
    levels = read.levels | {n: [read.levels[n][int(j)] for j in seen[i]] for i, n in places.items()}
    names = feature_names(read.features, levels)
    if not 0 < len(names) <= MOST_COLUMNS or len({*names}) < len(names):
        raise ValueError(
            f"The categories make {len(names):,} features, and a fit needs from 1 to "
            f"{MOST_COLUMNS:,}, each with its own name. Merge rare categories, or use --ignore."
        )

    def blocks() -> Iterator[np.ndarray]:
        for block in read.blocks():
            for part in np.array_split(block, min(len(block), -(-len(names) // block.shape[1]))):
                own = enumerate(part.T)
                yield np.column_stack(
                    [x[:, None] == seen[i][1:] if i in seen else x for i, x in own]
                )

    first = next(read.blocks())
    doubts = [_doubt(n, first[:, i]) for i, n in enumerate(read.features) if i not in places]
    notices = read.notices + [doubt for doubt in doubts if doubt and not is_chosen]
    fields: Any = {"features": names, "levels": levels, "notices": notices, "inputs": read.features}
    fields["blocks"] = blocks if places else read.blocks
    return Table(**vars(read) | fields)


def _doubt(name: str, values: np.ndarray) -> str | None:
    """Says so if a column looks like no measurement."""
    is_whole, distinct, many = (values % 1 == 0).all(), len(np.unique(values)), len(values) >= 20
    in_range = _SERIAL_DATES[0] <= values.min() and values.max() <= _SERIAL_DATES[1]
    counts_rows = many and np.ptp(values) + 1 == distinct == len(values)
    if in_range and (_DATE.search(name) or (is_whole and many and (values % 10 != 0).any())):
        kind = "dates that a spreadsheet has saved as numbers"
    elif is_whole and distinct > 0.95 * len(values) and (_ID.search(name) or counts_rows):
        kind = "IDs"
    else:
        return None
    return f"Used {name!r} as a feature, although it looks like {kind}. --ignore leaves it out."
