"""Ranks optimizers where no minimum is known: by their steps to a target score, over seeds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgd.api.sweep import sweep
from jaxgd.comparison.entries import Entry, axis_name
from jaxgd.comparison.results import Standing
from jaxgd.comparison.timing import seconds
from jaxgd.results.report import Report
from jaxgd.results.sweep import Sweep
from jaxgd.search.axes import Axis
from jaxgd.search.rounds import Axes, Lead, search
from jaxgd.search.sampling import points
from jaxgd.search.tune import round_sizes

_EVALUATIONS = 200  # of the score in a run, evenly spaced in the logarithm of the step
_TUNING_SEEDS = 2  # they follow the seeds that are reported, which so have no part in the tuning


class Workload(NamedTuple):
    arguments: tuple[Any, ...]  # the cost, the start and the data
    score: Callable[..., Any]
    target: float
    steps: int
    options: dict[str, Any]

    def run(self, optimizer: Any, settings: Sequence[Any], seeds: Sequence[int]) -> Sweep:
        """Until one of the settings has reached the target on every seed: the others are slower."""
        reached = np.zeros((len(settings), len(seeds)), bool)

        def is_decided(report: Report) -> bool:
            reached.flat[report.lanes] |= report.metrics["score"] <= self.target
            return bool(reached.all(1).any())

        named = [{axis_name(name): value for name, value in own.items()} for own in settings]
        return sweep(
            *self.arguments,
            over=[point | {"seed": seed} for point in named for seed in seeds],
            optimizer=optimizer,
            steps=self.steps,
            record={"score": self.score},
            history=[0, *np.geomspace(1, self.steps, _EVALUATIONS).round().astype(int)],
            callback=is_decided,
            keep="costs",
            **self.options,
        )

    def outcomes(self, runs: Sweep) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's steps to the target, and its lowest score."""
        scores = np.nan_to_num(runs.history["score"], nan=np.inf, posinf=np.inf)
        below = scores <= self.target
        return np.where(below.any(1), runs.history.step[below.argmax(1)], np.inf), scores.min(1)


def standing(workload: Workload, entry: Entry, trials: int, seeds: int) -> Standing:
    settings, edges = _tuned(workload, entry, trials, range(seeds, seeds + _TUNING_SEEDS))
    runs = workload.run(entry.optimizer, [settings], range(seeds))
    steps, lowest = workload.outcomes(runs)
    if runs.steps.max() == 0 and np.isfinite(steps).all():
        raise ValueError(
            f"The start's score of {lowest.max():.6g} is at the target already. The score must be "
            "lower for better parameters, as an error rate is."
        )
    median, each = float(np.median(steps)), np.nan
    if median < np.inf:
        run = workload.arguments, entry.optimizer, settings, max(1, int(median))
        each = seconds(*run, **workload.options) / run[-1]
    unknown = np.nan, np.nan, np.nan, np.nan  # the contractions, and the exact steps
    return Standing(
        entry.name, settings, median, np.nan, each * median, *unknown,
        float(np.median(lowest)), runs.history, edges, steps, each * steps,
    )  # fmt: skip


def _tuned(
    workload: Workload, entry: Entry, trials: int, seeds: range
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The best settings, and those of them that lie at the end of all that were tried."""
    sizes, tried, ranks = round_sizes(trials), [], []

    def best() -> dict[str, Any]:
        return tried[min(range(len(ranks)), key=ranks.__getitem__)]

    def run_round(axes: Axes) -> Lead:
        tried.extend(new := points(axes, sizes.pop(0), len(tried)))
        found = workload.outcomes(workload.run(entry.optimizer, new, seeds))
        steps, lowest = (values.reshape(len(new), -1) for values in found)
        ranks.extend(zip(steps.max(1), lowest.mean(1), strict=True))
        return Lead(best(), axes.keys())

    if not (axes := {name: Axis.of(name, values) for name, values in entry.axes.items()}):
        return {}, ()
    search(axes, run_round, len(sizes))
    ordered = {name: [own[name] for own in tried] for name, axis in axes.items() if axis.scale}
    return best(), tuple(n for n, own in ordered.items() if best()[n] in (min(own), max(own)))
