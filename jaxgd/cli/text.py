"""Lays results out for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxgd.descent.status import Status
from jaxgd.sweeps.results import Sweep

_RUNGS = 14
_BAR = 24


def verdict(status: int) -> str:
    return (
        "too slow" if status == Status.MAX_STEPS else Status(status).name.lower().replace("_", " ")
    )


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """`sides` has a "<" or a ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (map("{:{}{}}".format, row, sides, widths) for row in rows)
    return [("  " + "   ".join(row)).rstrip() for row in padded]


def coefficients(names: Sequence[str], models: Mapping[str, Any]) -> str:
    """A row for each name and the intercept, and a column for each model."""
    columns = [[*np.asarray(model.coef), model.intercept] for model in models.values()]
    rows = [
        [name, *(f"{float(value):.7g}" for value in values)]
        for name, *values in zip([*names, "(intercept)"], *columns, strict=True)
    ]
    return "\n".join(aligned([["", *models], *rows], "<" + ">" * len(models)))


def ladder(runs: Sweep, limit: float | None) -> str:
    """The verdicts on rising rates: some evenly spaced, the best, and both sides of each change."""
    rates, status, steps = runs.settings["learning_rate"], runs.status, runs.steps
    changes = np.flatnonzero(np.diff(status))[:_RUNGS]
    spaced = np.linspace(0, len(runs) - 1, _RUNGS).round().astype(int)
    best = (
        np.flatnonzero(rates == runs.best.settings["learning_rate"]) if runs.healthy.any() else []
    )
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
    counts = (f"{np.sum(status == code):,} {verdict(code)}" for code in dict.fromkeys(status))
    return "\n".join([*lines, "", f"Of {len(runs):,} rates: {', '.join(counts)}."])
