"""Tunes one optimizer by a series of sweeps: it widens the grid, then closes in on the winner."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.analytic import Problem
from jaxgd.api.sweep import sweep
from jaxgd.comparison.entries import Entry, axis_name
from jaxgd.comparison.tracking import hold, tracked
from jaxgd.problem.settings import grid as grids
from jaxgd.results.history import History
from jaxgd.search.axes import Axis
from jaxgd.search.rounds import Axes, Lead, search
from jaxgd.verdicts.status import Status

_MOST_ROUNDS = 30
# Every round keeps from 129 to 255 steps of history, so that all share one compiled loop.
_SHORTEST, _RECORDED = 128, 255


class Trial(NamedTuple):
    """The winner of one sweep. The counts are infinite if it did not reach the target."""

    settings: dict[str, Any]
    steps: float
    gradients: float
    error: float
    history: History
    edges: tuple[str, ...]
    params: Any


def tune(
    problem: Problem, entry: Entry, error: Any, target: float, max_steps: int, progress: bool
) -> Trial:
    """`error` is a function of the parameters, which is one at the start."""
    optimizer = tracked(entry.optimizer, error, target)
    axes = {name: Axis.of(name, values) for name, values in entry.axes.items()}
    budget, most, trials = _SHORTEST, int(max_steps + hold(max_steps)), []

    def run_round(axes: Axes) -> Lead | None:
        nonlocal budget
        trials.append(trial := _round(problem, error, optimizer, axes, min(budget, most), progress))
        if trial.steps < np.inf:  # no later round need go on for longer than this took
            budget = max(_SHORTEST, int(1.02 * trial.steps + hold(trial.steps)))
        elif budget < most:
            budget *= 4
            return Lead(trial.settings, trial.edges)
        is_done = not trial.edges and all(axis.fine for axis in axes.values())
        return None if is_done else Lead(trial.settings, axes.keys())

    search(axes, run_round, _MOST_ROUNDS)
    return min(reversed(trials), key=lambda trial: trial.steps)


def _round(
    problem: Problem,
    measure: Any,
    optimizer: Any,
    axes: dict[str, Axis],
    steps: int,
    progress: bool,
) -> Trial:
    keys = {name: axis_name(name) for name in axes}
    over = {key: axes[name].values for name, key in keys.items()}
    runs = sweep(
        problem.cost,
        problem.start,
        *problem.data,
        over=over or {"seed": [0]},
        optimizer=optimizer,
        steps=steps,
        record={"error": measure},
        history=np.linspace(0, steps, _RECORDED).astype(int),
        progress=progress,
    )
    needed, gradients, error = np.full((3, len(runs)), np.inf)
    for lanes in grids.members(runs.stack):
        _, approach = runs.part(lanes).outcome.state
        needed[lanes], gradients[lanes] = np.where(approach.reached(), approach.needed, np.inf)
        sound = (runs.status[lanes] == Status.COMPLETED) & np.isfinite(approach.error)
        error[lanes] = np.where(approach.reached() | sound, approach.error, np.inf)

    # Of equals, the one in the middle wins, so that a setting with no effect is left alone.
    places = np.indices(runs.shape).reshape(len(runs.shape), -1).T
    winner = np.lexsort((abs(places - np.array(runs.shape) // 2).sum(1), error, needed))[0]
    if error[winner] > 0.999 and "learning_rate" in axes and axes["learning_rate"].scale:
        # Nothing got anywhere: go on from the largest harmless rate, or else from the smallest.
        rates = runs.settings["learning_rate"]
        winner = np.where(error < 1.001, -rates, rates).argmin()
    settings = {name: grids.plain(runs.settings[key][winner]) for name, key in keys.items()}
    edges = tuple(name for name, axis in axes.items() if axis.on_edge(settings[name]))
    fit, counts = runs[winner], (needed[winner], gradients[winner], error[winner])
    return Trial(settings, *counts, fit.history, edges, fit.params)
