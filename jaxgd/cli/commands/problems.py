"""A table as a cost to descend on, in standardised units."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import jaxgd
from jaxgd.analytic import Quadratic
from jaxgd.cli.design import Table, Units
from jaxgd.core.linear import Linear
from jaxgd.core.tuning import tuning
from jaxgd.linalg.data.rows import Rows
from jaxgd.linalg.roots import compress, merge


@dataclass(frozen=True)
class TableProblem:
    title: str
    cost: Callable[..., Any]
    X: np.ndarray
    y: np.ndarray
    units: Units
    cost_unit: float  # what a cost of 1 is in the file's units
    classes: tuple[str, ...] | None = None
    closed_form: Linear | None = None

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.cost, Linear.zeros(self.X.shape[1], intercept=True), self.X, self.y

    @functools.cached_property
    def exact(self) -> Quadratic | None:
        return None if self.classes else jaxgd.analytic.quadratic(*self.arguments)


def least_squares(table: Table, lam: float) -> TableProblem:
    # The target is standardised too, so that the default rates suit any units.
    units = table.units
    X, y = table.whole(units) if table.fits_in_memory else _condensed(table)
    lam *= len(y) / table.rows
    cost = functools.partial(jaxgd.costs.least_squares, lam=lam)
    closed_form = units.restore(jaxgd.linalg.ridge(X, y, lam, intercept=True))
    return TableProblem("Least squares", cost, X, y, units, units.scale[-1] ** 2, None, closed_form)


@np.errstate(all="ignore")  # a factorisation that fails hands over to the next
def _condensed(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """A few rows with the same means and covariances as the table, and so the same cost."""
    roots = []
    for block in map(table.units.standardise, table.blocks()):
        roots = [merge([*roots, compress(Rows(block[:, :-1], block[:, -1:]), True)], False)]
    X, y = roots[0].as_rows()
    weight = np.sqrt(len(X) / table.rows)
    return np.vstack([X, -X]) * weight, np.vstack([y, -y])[:, 0] * weight


def logistic(table: Table, lam: float) -> TableProblem:
    if table.cells > tuning().logistic_cells:
        raise ValueError(
            f"A logistic loss holds the table in memory, and is limited to "
            f"{tuning().logistic_cells:,} cells. This has {table.cells:,}: choose fewer --features."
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
    return TableProblem("Logistic regression", cost, X, (y == values[1]) * 1.0, units, 1.0, classes)
