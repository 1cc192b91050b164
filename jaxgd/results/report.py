"""What a callback gets."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxgd.problem.settings.grid import Grid, plain
from jaxgd.results.history import History
from jaxgd.results.parts import merged_history


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """One step of the history. In `minimize` its scalars are floats, and in `sweep` NumPy arrays
    with an entry for each of `lanes`.

    Attributes:
        step: Step 0 is the start.
        settings: The learning rate if jaxgd was given one, and the values of a sweep's axes.
        cost: As in the history: with minibatches or a stream, that of the step's own batch.
        metrics: The values of `has_aux` and `record`, by name.
        lanes: In a sweep, the numbers of the lanes that have come this far.
    """

    step: int
    settings: Mapping[str, Any]
    cost: Any
    metrics: Mapping[str, Any]
    lanes: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class StepEntries:
    """The history's entries for some lanes at one step."""

    lanes: np.ndarray  # their numbers in the run
    entries: Mapping[str, np.ndarray]
    rates: np.ndarray | None


def report_of(step: int, parts: Sequence[StepEntries], grid: Grid) -> Report:
    lanes = np.sort(np.concatenate([part.lanes for part in parts]))
    places = [np.searchsorted(lanes, part.lanes) for part in parts]
    rates, histories = np.full(len(lanes), np.nan), []
    for part, own in zip(parts, places, strict=True):
        rates[own] = np.nan if part.rates is None else part.rates
        wide = {n: v.astype(np.result_type("f", v))[:, None] for n, v in part.entries.items()}
        histories.append(History(np.array([step]), wide.pop("cost"), wide))
    history = merged_history(histories, places)
    settings = {} if np.isnan(rates).all() else {"learning_rate": rates}
    settings |= {name: column[lanes] for name, column in grid.settings.items()}
    cost, metrics = history.cost[:, 0], {name: v[:, 0] for name, v in history.metrics.items()}
    if grid.shape:
        return Report(step, settings, cost, metrics, lanes)
    settings, metrics = ({n: plain(v[0]) for n, v in each.items()} for each in (settings, metrics))
    return Report(step, settings, plain(cost[0]), metrics)


def is_truth_value(answer: Any) -> bool:
    """Only such an answer of a callback can end a run. A logger may return a count."""
    return isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
