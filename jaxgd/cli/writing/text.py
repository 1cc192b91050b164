"""Lays results out for a terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxgd.core.linear import Linear
from jaxgd.plot.style import verdict_name
from jaxgd.results.sweep import Sweep
from jaxgd.verdicts.status import Status

INTERCEPT = "(intercept)"
_RUNGS = 14
_BAR = 24


def verdict(status: int) -> str:
    return "too slow" if status == Status.MAX_STEPS else verdict_name(status)


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """`sides` has a "<" or a ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (map("{:{}{}}".format, row, sides, widths) for row in rows)
    return [("  " + "   ".join(row)).rstrip() for row in padded]


def printable(name: str) -> str:
    """A user's text on one line, with no codes for the terminal to obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(name.split()))


def heading(title: str, target: str, rows: int) -> str:
    return f"{title} of {printable(target)}, on {rows:,} row{'s' * (rows != 1)}."


def coefficient_rows(names: Sequence[str], models: Mapping[str, Linear]) -> list[Sequence[Any]]:
    """A header, then a row for each name and the intercept, with a column for each model."""
    columns = [[*np.asarray(model.coef), float(model.intercept)] for model in models.values()]
    return [["column", *models], *zip([*names, INTERCEPT], *columns, strict=True)]


def coefficients(names: Sequence[str], models: Mapping[str, Linear]) -> str:
    header, *rows = coefficient_rows(names, models)
    rows = [[printable(name), *map("{:.7g}".format, values)] for name, *values in rows]
    return "\n".join(aligned([header, *rows], "<" + ">" * len(models)))


def errors(facts: Mapping[str, Any]) -> str:
    def shown(prefix: str) -> str:
        share = facts[f"{prefix}r2"]
        return f"{facts[f'{prefix}rmse']:.6g}" + f", R² {share:.6g}" * bool(np.isfinite(share))

    held_out = f"\nHeld-out error {shown('held_out_')}." if "held_out_rmse" in facts else ""
    return f"Root mean squared error {shown('')}.{held_out}"


def tally(runs: Sweep) -> str:
    counts = (f"{n:,} {verdict(status)}" for status, n in Counter(runs.status.tolist()).items())
    return f"Verdicts: {', '.join(counts)}."


def ladder(runs: Sweep, limit: float | None) -> str:
    """The verdicts on rising rates: some evenly spaced, the best, and both sides of each change."""
    rates, status, steps = runs.settings["learning_rate"], runs.status, runs.steps
    changes = np.flatnonzero(np.diff(status))[:_RUNGS]
    spaced = np.linspace(0, len(runs) - 1, _RUNGS).round().astype(int)
    best = np.flatnonzero(rates == runs.best.settings["learning_rate"])
    shown = sorted(map(int, {*spaced, *changes, *(changes + 1), *best}))

    def row(lane: int) -> list[str]:
        length = int(np.ceil(_BAR * steps[lane] / max(1, steps.max())))
        bar = {Status.CONVERGED: "#", Status.MAX_STEPS: "."}.get(status[lane], "") * length
        bar += " <- best" * (lane in best)
        return [f"{rates[lane]:.4g}", verdict(status[lane]), f"{steps[lane]:,}", bar]

    lines = aligned([["learning rate", "verdict", "steps", ""], *map(row, shown)], "><><")
    if limit is not None:
        place = 1 + int(np.searchsorted(rates[shown], limit))
        lines.insert(place, f"  ---- predicted limit {limit:.6g} ".ljust(38 + _BAR, "-"))
    return "\n".join([*lines, "", tally(runs)])
