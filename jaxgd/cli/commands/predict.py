"""`jaxgd predict`, and the model file that it reads."""

import contextlib
import csv
import json
import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgd.cli.design import feature_names
from jaxgd.cli.reading.sources import Request
from jaxgd.cli.reading.table import read_features
from jaxgd.cli.writing.output import MODEL_FORMAT, inert


class SavedModel(NamedTuple):
    inputs: list[str]
    levels: dict[str, list[str]]
    terms: list[np.ndarray]  # for each input: its coefficient, or that of each of its levels
    intercept: float
    classes: list[str] | None

    def predict(self, block: np.ndarray) -> np.ndarray:
        """NaN in a row that has an empty cell."""
        total = np.where(np.isnan(block).any(1), np.nan, self.intercept)
        for name, term, values in zip(self.inputs, self.terms, np.nan_to_num(block).T, strict=True):
            total += term[values.astype(int)] if name in self.levels else term * values
        return total


def read_model(path: Path) -> SavedModel:
    """One with no `format` has only numeric columns, and is otherwise the same."""
    try:
        saved = json.loads(path.read_bytes())
        _ = saved["target"], saved["rows"], saved["left_out"]
        if (version := saved.get("format", 1)) > MODEL_FORMAT:
            raise OSError(f"{path} is a model of format {version}: upgrade jaxgd to read it.")
        inputs, levels = saved.get("columns", [*saved["coef"]]), saved.get("categories", {})
        coef = ([saved["coef"][name] for name in feature_names([n], levels)] for n in inputs)
        terms = [
            np.array([0] * (n in levels) + own, float) for n, own in zip(inputs, coef, strict=True)
        ]
        if (
            not np.isfinite(np.concatenate([*terms, [float(saved["intercept"])]])).all()
            or not terms
        ):
            raise ValueError("it has no coefficients, or one that is no number")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{path} is not a jaxgd model: {cause:.100}. Save one with --output MODEL.json, and "
            "name it before the data."
        ) from None
    return SavedModel(inputs, levels, terms, float(saved["intercept"]), saved.get("classes"))


def predict(arguments: Namespace, **how: Any) -> None:
    """Writes CSV: a row for each of the file's, which is empty where that has an empty cell."""
    model, path, empty = read_model(arguments.model), arguments.output, 0
    request = Request(target=model.inputs[-1], features=model.inputs, **how)
    with read_features(request, model.levels) as (rows, notices), contextlib.ExitStack() as scope:
        file = (
            scope.enter_context(path.open("w", encoding="utf-8", newline=""))
            if path
            else sys.stdout
        )
        delimiter = "\t" if path and path.suffix.lower() == ".tsv" else ","
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(["prediction", "probability"] if model.classes else ["prediction"])
        for _, block in rows.blocks():
            values = model.predict(block)
            writer.writerows(_cells(value, model.classes) for value in values.tolist())
            empty += int(np.isnan(values).sum())
    notices += [f"{empty:,} of {rows.rows:,} rows have an empty cell, and no prediction."] * (
        empty > 0
    )
    for notice in notices:
        print(notice, file=sys.stderr)


def _cells(value: float, classes: list[str] | None) -> list[Any]:
    """For a classifier: the likelier class, and the probability of the second."""
    if math.isnan(value):
        return [""] * (2 if classes else 1)
    if not classes:
        return [value]
    odds = math.exp(-abs(value))
    label = classes[value > 0]
    is_number = label.lstrip("+-").replace(".", "", 1).isdecimal()
    return [label if is_number else inert(label), (1 if value > 0 else odds) / (1 + odds)]
