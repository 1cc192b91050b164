"""The stored form of a sweep, and `load`. No name in it may ever change its meaning."""

import collections
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgd.descent.checkpoints import records
from jaxgd.descent.checkpoints.folder import Folder, Record, warn
from jaxgd.descent.results import Fit
from jaxgd.sweeps.grid import Grid, classes
from jaxgd.sweeps.parts import Part, Summary
from jaxgd.sweeps.results import Sweep, assemble


class Frame(NamedTuple):
    """What a sweep's result has besides its parts."""

    grid: Grid
    cost_axes: tuple[str, ...]
    start_axes: tuple[str, ...]


def load(checkpoint: str | os.PathLike[str]) -> Fit | Sweep:
    """The result in a checkpoint folder, without the cost or the data. It writes nothing.

    A run that has not finished gives its work so far, in which a lane that was still running has
    the status `MAX_STEPS`, and a cost or a score that a save does not stop to compute is NaN.
    Dicts, lists, tuples and `Linear` come back as they were, and other pytree classes as named
    tuples with the same fields.
    """
    folder = Folder(checkpoint)
    stored, faults = folder.newest()
    for path, fault in faults.items():
        warn(f"{path} is damaged ({fault}), and was passed over.")
    if stored is None:
        raise FileNotFoundError(
            f"There is no {'sound ' * bool(faults)}checkpoint in {folder.path}: give the folder "
            "that minimize or sweep had as checkpoint=."
        )
    if not stored.record["finished"]:
        warn(f"The run in {folder.path} has not finished: this is its work so far.")
    result = stored.record["result"]
    return records.as_fit(result["fit"]) if "fit" in result else _as_sweep(result["sweep"])


def of_sweep(parts: Sequence[Part], frame: Frame) -> Record:
    return {
        "settings": of_settings(frame.grid.settings),
        "shape": frame.grid.shape,
        "cost_axes": frame.cost_axes,
        "start_axes": frame.start_axes,
        "parts": [_of_part(part) for part in parts],
    }


def _as_sweep(record: Record) -> Sweep:
    settings = {axis["name"]: _as_column(axis) for axis in record["settings"]}
    grid = Grid(settings, tuple(record["shape"]))
    parts = [as_part(part) for part in record["parts"]]
    return assemble(parts, grid, tuple(record["cost_axes"]), tuple(record["start_axes"]))


def _of_part(part: Part) -> Record:
    summary, (params, state, past) = part.summary, part.point
    return {
        "lanes": part.lanes,
        "params": records.of_tree(params),
        "optimizer_state": records.of_tree(state),
        "cost": summary.cost,
        "score": summary.score,
        "status": summary.status,
        "steps": summary.steps,
        "best_step": summary.best_step,
        "learning_rate": summary.rate,
        "seed": summary.seed,
        "cost_slack": summary.slack,
        "distance": summary.distance,
        "history": records.of_history(part.history),
        "path": part.path,
        "past": past,
    }


def as_part(record: Record, like: Any = None) -> Part:
    summary = Summary(
        cost=record["cost"],
        score=record["score"],
        status=record["status"],
        steps=record["steps"],
        best_step=record["best_step"],
        rate=record["learning_rate"],
        seed=record["seed"],
        slack=record["cost_slack"],
        distance=record["distance"],
    )
    history = records.as_history(record["history"])
    point = *records.as_point(record, like), record.get("past", {})
    return Part(record["lanes"], summary, history, point, record["path"])


def of_settings(settings: dict[str, np.ndarray]) -> list[Record]:
    return [{"name": name, **_of_column(column)} for name, column in settings.items()]


def _of_column(column: np.ndarray) -> Record:
    """Numbers as they are. Anything else as its distinct values, and an index for each lane."""
    if column.dtype.kind in "biuf":
        return {"values": column}
    _, firsts, index = np.unique(classes([column], len(column)), True, True)
    labels, seen = [], collections.Counter[str]()
    for value in column[firsts]:
        label = records.label(value)
        seen[repr(label)] += 1  # two lambdas are two settings, although they have one name
        labels.append(label if seen[repr(label)] == 1 else f"{label} #{seen[repr(label)]}")
    return {"labels": labels, "index": index}


def _as_column(axis: Record) -> np.ndarray:
    if "values" in axis:
        return axis["values"]
    return np.fromiter(map(records.unlabelled, axis["labels"]), object)[axis["index"]]
