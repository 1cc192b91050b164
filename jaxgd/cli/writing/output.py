"""A command's result, as JSON, as a spreadsheet and as a picture."""

import csv
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxgd.cli.design import Table
from jaxgd.cli.writing.text import printable
from jaxgd.core.extras import require
from jaxgd.core.linear import Linear

MODEL_FORMAT = 1


@dataclass(frozen=True)
class Printout:
    model: Linear  # in the file's units
    text: str
    facts: dict[str, Any]  # for JSON
    sheet: Sequence[Sequence[Any]]  # rows, of which the first is the header
    draw: Callable[[Any], Any]  # takes a figure


def check_destinations(
    source: Path, output: Path | None, plot: Path | None, is_model: bool
) -> None:
    """Refuses, before any work, a file that cannot be written or must not be."""
    for flag, path, kinds in (
        ("--output", output, (".csv", ".tsv", *[".json"] * is_model)),
        ("--plot", plot, (".png", ".svg", ".pdf")),
    ):
        if path is None:
            continue
        if path.exists() and source.exists() and path.samefile(source):
            raise ValueError(f"{flag} would overwrite the data in {source}: choose another name.")
        if path.suffix.lower() not in kinds or path.is_dir():
            raise ValueError(f"{flag} needs a file that ends in {', '.join(kinds)}, not {path}.")
        if not path.parent.is_dir():
            raise ValueError(f"{flag} names the folder {path.parent}, which does not exist.")
    if plot:
        require("matplotlib", "plot")


def by_name(table: Table, model: Linear) -> dict[str, Any]:
    coef = dict(zip(table.features, np.asarray(model.coef).tolist(), strict=True))
    return {"coef": coef, "intercept": float(model.intercept)}


def as_json(table: Table, report: Printout) -> str:
    left_out = {"columns": table.columns_left_out, "rows": table.rows_left_out}
    facts = {"target": table.target, "rows": table.rows, "left_out": left_out}
    categories = {name: own for name, own in table.levels.items() if name != table.target}
    facts |= {"format": MODEL_FORMAT, "columns": table.inputs, "categories": categories}
    return json.dumps(_plain(by_name(table, report.model) | facts | report.facts), indent=2)


def _plain(value: Any) -> Any:
    """With Python's own numbers, and None for those that JSON cannot hold."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def save(table: Table, report: Printout, path: Path) -> None:
    kind = path.suffix.lower()
    with path.open("w", encoding="utf-8", newline="") as file:
        if kind == ".json":
            print(as_json(table, report), file=file)
        else:
            rows = (map(inert, row) for row in _plain(report.sheet))
            csv.writer(file, delimiter="," if kind == ".csv" else "\t").writerows(rows)


def inert(cell: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell


def plot(table: Table, report: Printout, path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure((8, 5.5), dpi=150, layout="constrained")
    report.draw(figure)
    figure.suptitle(printable(table.target), parse_math=False)
    figure.savefig(path)
