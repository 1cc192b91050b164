"""`jaxgd ridge`."""

import functools
from argparse import Namespace
from types import SimpleNamespace
from typing import Any

import numpy as np

import jaxgd
from jaxgd.cli.design import Table, Units
from jaxgd.cli.writing import text
from jaxgd.cli.writing.output import Printout

_FOLDS = 10


def ridge(table: Table, arguments: Namespace) -> Printout:
    width = len(table.features) + 1
    as_given = Units(np.zeros(width), np.ones(width))
    units = table.units.but_the_target() if arguments.standardize else as_given
    solver = _solver(table, units, folds=arguments.lam is None or arguments.plot is not None)
    validated = functools.cache(lambda: solver.ridge_cv(intercept=True))

    facts: dict[str, Any] = {"lam": arguments.lam, "standardized": arguments.standardize}
    if arguments.lam is None:
        if table.rows < 2:
            raise ValueError("One row is too few to choose a penalty: pass --lam.")
        method = "leave-one-out" if table.fits_in_memory else f"{_FOLDS}-fold cross-validation"
        cv = validated()
        model, held_out = units.restore(cv.model), np.sqrt(cv.errors.min())
        facts |= {"lam": cv.lam, "chosen_by": method, "held_out_rmse": held_out}
        facts["held_out_r2"] = table.r_squared(held_out)
        choice = f", chosen by {method}" + ", at the edge of its grid" * cv.at_edge
    else:
        model, choice = units.restore(solver.ridge(arguments.lam, intercept=True)), ""
    facts["rmse"] = table.error(model)
    facts["r2"] = table.r_squared(facts["rmse"])

    def draw(figure: Any) -> None:
        above, below = figure.subplots(2, sharex=True)
        path = solver.ridge_path(validated().lams, intercept=True)
        jaxgd.plot.ridge_path(path, names=list(map(text.printable, table.features)), ax=above)
        above.set_ylabel("standardised " * arguments.standardize + "coefficient")
        above.axvline(facts["lam"], color="black", linestyle=":")
        jaxgd.plot.ridge_cv(validated(), ax=below)

    penalised = "standardised features" if arguments.standardize else "the columns as given"
    lines = [
        text.heading("Ridge regression", table.target, table.rows),
        f"Penalty {facts['lam']:.6g} on {penalised}{choice}.",
        "",
        text.coefficients(table.features, {"coefficient": model}),
        "",
        text.errors(facts),
    ]
    sheet = text.coefficient_rows(table.features, {"coefficient": model})
    return Printout(model, "\n".join(lines), facts, sheet, draw)


def _solver(table: Table, units: Units, folds: bool) -> Any:
    """`ridge`, `ridge_path` and `ridge_cv` of the table: on its rows, or on their summary."""
    if not table.fits_in_memory:
        blocks = ((block[:, :-1], block[:, -1]) for block in map(units.standardise, table.blocks()))
        return jaxgd.linalg.summarize(blocks, folds=_FOLDS if folds else None)
    data, names = table.whole(units), ("ridge", "ridge_path", "ridge_cv")
    bound = {name: functools.partial(getattr(jaxgd.linalg, name), *data) for name in names}
    return SimpleNamespace(**bound)
