"""Reads a result from a checkpoint folder."""

import os
from typing import Any

from jaxgd.checkpoint import records
from jaxgd.checkpoint.classes import as_part_like
from jaxgd.checkpoint.folder import Folder, warn
from jaxgd.results.fit import Fit
from jaxgd.results.sweep import Sweep, result_of


def load(checkpoint: str | os.PathLike[str], like: Any = None) -> Fit | Sweep:
    """The result in a checkpoint folder, without the cost or the data. It writes nothing.

    A run that has not finished gives its work so far, in which a lane that was still running has
    the status `MAX_STEPS`, and a cost or a score that a save does not stop to compute is NaN.
    Dicts, lists, tuples and `Linear` come back as they were, and other pytree classes as named
    tuples with the same fields.

    Args:
        like: A model, or any pytree of them, whose classes those are given in place of named
            tuples, so that the result can be used and continued. Only its shapes are read.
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
    parts = [records.as_part(p) if like is None else as_part_like(p, like) for p in result["parts"]]
    return result_of(parts, records.as_grid(result))
