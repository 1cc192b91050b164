"""A table as a cost to descend on, in standardised units."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import jaxgd
from jaxgd.analytic import Quadratic
from jaxgd.cli.table import Table, Units
from jaxgd.core.linear import Linear

MOST_LOGISTIC_CELLS = 2**27


@dataclass(frozen=True)
class Problem:
    title: str
    cost: Callable[..., Any]
    X: np.ndarray
    y: np.ndarray
    units: Units
    cost_unit: float  # what a cost of 1 is in the file's units
    classes: tuple[str, str] | None = None
    closed_form: Linear | None = None

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.cost, Linear.zeros(self.X.shape[1], intercept=True), self.X, self.y

    @functools.cached_property
    def exact(self) -> Quadratic | None:
        return None if self.classes else jaxgd.analytic.quadratic(*self.arguments)


def least_squares(table: Table, lam: float) -> Problem:
    # The target is standardised too, so that the default rates suit any units.
    units = table.units
    X, y = table.whole(units) if table.fits_in_memory else _condensed(table)
    lam *= len(y) / table.rows
    cost = functools.partial(jaxgd.costs.least_squares, lam=lam)
    closed_form = units.restore(jaxgd.linalg.ridge(X, y, lam, intercept=True))
    return Problem("Least squares", cost, X, y, units, units.scale[-1] ** 2, None, closed_form)


def _condensed(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """A few rows with the same means and covariances as the table, and so the same cost."""
    root = np.empty((0, len(table.features) + 1))
    for block in table.blocks():
        root = np.linalg.qr(np.vstack([root, table.units.standardise(block)]), mode="r")
    rows = np.vstack([root, -root]) * np.sqrt(len(root) / table.rows)
    return rows[:, :-1], rows[:, -1]


def logistic(table: Table, lam: float) -> Problem:
    if table.cells > MOST_LOGISTIC_CELLS:
        raise ValueError(
            f"A logistic loss holds the table in memory, and is limited to "
            f"{MOST_LOGISTIC_CELLS:,} cells. This has {table.cells:,}: choose fewer --features."
        )
    units = table.units.but_the_target()
    X, y = table.whole(units)
    values = np.unique(y)
    if len(values) != 2:
        raise ValueError(
            f"A logistic loss needs two different values in {table.target!r}, and its complete "
            f"rows have {len(values):,}: {', '.join(map('{:g}'.format, values[:6]))}"
            + (", ..." if len(values) > 6 else ".")
        )
    classes = table.classes or (f"{values[0]:g}", f"{values[1]:g}")
    cost = functools.partial(jaxgd.costs.logistic, lam=lam)
    return Problem("Logistic regression", cost, X, (y == values[1]) * 1.0, units, 1.0, classes)
