"""Tunes one optimizer by a series of sweeps: it widens the grid, then closes in on the winner."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.analytic import Problem
from jaxgd.compare.entries import Entry
from jaxgd.compare.tracking import hold, tracked
from jaxgd.descent.results import History
from jaxgd.descent.status import Status
from jaxgd.sweeps import grid as grids
from jaxgd.sweeps.sweep import sweep

_MOST_ROUNDS, _FEWEST_POINTS = 30, 7
_FINE = 0.02  # the width, on an axis's own scale, at which closing in ends
# Every round keeps from 129 to 255 steps of history, so that all share one compiled loop.
_SHORTEST, _MARKS = 128, 255
_SCALES = {  # to the scale on which a grid is even, back from it, and its bounds there
    "positive": (np.log, np.exp, (-80, 80)),
    "share": (lambda x: np.log(x / (1 - x)), lambda z: 1 / (1 + np.exp(-z)), (-80, 14)),
    "share or zero": (lambda x: -np.log1p(-x), lambda z: -np.expm1(-z), (0, 14)),
}


class Axis(NamedTuple):
    """Values to try. Without a scale they are choices, and stay as they are."""

    values: np.ndarray
    scale: str | None

    @classmethod
    def of(cls, name: str, given: Any) -> "Axis":
        values = grids.read(None, {name: given}).settings[name]
        if values.dtype.kind != "f" or len(np.unique(values)) < 2:
            return cls(values, None)
        values = np.unique(values.astype(float))
        if name != "learning_rate" and values[0] >= 0 and values[-1] < 1:
            return cls(values, "share" if values[0] else "share or zero")
        return cls(values, "positive" if values[0] > 0 and values[-1] < np.inf else None)

    def on_edge(self, value: Any) -> bool:
        return self.scale is not None and value != 0 and value in (self.values[0], self.values[-1])

    @property
    def fine(self) -> bool:
        return self.scale is None or np.ptp(_SCALES[self.scale][0](self.values)) < _FINE

    def around(self, value: Any) -> "Axis":
        """Centred on the winner: wider if that was on the edge, and otherwise narrower."""
        if self.scale is None:
            return self
        to, back, bounds = _SCALES[self.scale]
        width, gap = np.ptp(to(self.values)), np.diff(to(self.values)).max()
        reach = width if self.on_edge(value) else max(gap, min(2 * gap, width / 4))
        count = max(len(self.values), _FEWEST_POINTS)
        offsets = (np.arange(count) - count // 2) / (count // 2)
        values = back(np.clip(to(value) + max(reach, _FINE / 4) * offsets, *bounds))
        return self._replace(values=np.where(offsets == 0, value, values))


class Trial(NamedTuple):
    """The winner of one sweep. The counts are infinite if it did not reach the target."""

    settings: dict[str, Any]
    steps: float
    gradients: float
    error: float
    history: History
    edges: tuple[str, ...]


def tune(problem: Problem, entry: Entry, target: float, max_steps: int, progress: bool) -> Trial:
    optimizer = tracked(entry.optimizer, problem.error, target)
    axes = {name: Axis.of(name, values) for name, values in entry.axes.items()}
    budget, most, trials = _SHORTEST, int(max_steps + hold(max_steps)), []
    while len(trials) < _MOST_ROUNDS:
        trial = _round(problem, optimizer, axes, min(budget, most), progress)
        trials.append(trial)
        if trial.steps < np.inf:  # no later round need go on for longer than this took
            budget = max(_SHORTEST, int(1.02 * trial.steps + hold(trial.steps)))
        elif budget < most:
            budget *= 4
            axes |= {name: axes[name].around(trial.settings[name]) for name in trial.edges}
            continue
        if not trial.edges and all(axis.fine for axis in axes.values()):
            break
        axes = {name: axis.around(trial.settings[name]) for name, axis in axes.items()}
    return min(reversed(trials), key=lambda trial: trial.steps)


def _round(
    problem: Problem, optimizer: Any, axes: dict[str, Axis], steps: int, progress: bool
) -> Trial:
    over = {
        f"optimizer.{name}" if name != "learning_rate" else name: a.values
        for name, a in axes.items()
    }
    runs = sweep(
        problem.cost,
        problem.start,
        *problem.data,
        over=over or {"seed": [0]},
        optimizer=optimizer,
        steps=steps,
        record={"error": problem.error},
        history=np.linspace(0, steps, _MARKS).astype(int),
        progress=progress,
    )
    needed, gradients, error = np.full((3, len(runs)), np.inf)
    for lanes in grids.members(grids.classes([runs.kinds], len(runs))):
        _, (_, tally), _ = runs.part(lanes).point
        needed[lanes], gradients[lanes] = np.where(tally.reached(), tally.needed, np.inf)
        sound = (runs.status[lanes] == Status.COMPLETED) & np.isfinite(tally.error)
        error[lanes] = np.where(tally.reached() | sound, tally.error, np.inf)

    # Of equals, the one in the middle wins, so that a setting with no effect is left alone.
    places = np.indices(runs.shape).reshape(len(runs.shape), -1).T
    winner = np.lexsort((abs(places - np.array(runs.shape) // 2).sum(1), error, needed))[0]
    if error[winner] > 0.999 and "learning_rate" in axes and axes["learning_rate"].scale:
        # Nothing got anywhere: go on from the largest harmless rate, or else from the smallest.
        rates = runs.settings["learning_rate"]
        winner = np.where(error < 1.001, -rates, rates).argmin()
    settings = {
        name: grids.plain(runs.settings[key][winner]) for name, key in zip(axes, over, strict=True)
    }
    edges = tuple(name for name, axis in axes.items() if axis.on_edge(settings[name]))
    return Trial(
        settings, needed[winner], gradients[winner], error[winner], runs[winner].history, edges
    )
