"""Searches a space of settings for the lowest score."""

import dataclasses
import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxgd.api.sweep import sweep
from jaxgd.problem.data.streams import Stream
from jaxgd.problem.settings.grid import classes, column_of, plain
from jaxgd.results.fit import Fit, Interrupted, RunError
from jaxgd.results.report import is_truth_value
from jaxgd.results.sweep import Sweep
from jaxgd.search.rounds import Axes, Lead, search
from jaxgd.search.sampling import check_count, points, read_space
from jaxgd.verdicts.status import Status

_ROUNDS, _FEWEST_IN_A_ROUND = 4, 4
_RUNGS = 1 / 4, 1 / 2
_EDGE = 0.03  # the share of a distribution, at either end, that counts as its edge


def tune(
    cost: Callable[..., Any],
    start: Any,
    *data: Any,
    over: Mapping[str, Any],
    trials: int = 128,
    **options: Any,
) -> Sweep:
    """Searches in four rounds of whole sweeps, and returns every trial. `.best` is the winner.

    The first round samples the whole space, and each later one a smaller part around the winner so
    far. Those are pruned after a quarter and a half of their steps, unless `prune` says otherwise.
    It warns if the winner lies on the edge of the space, which `.best.edges` then names.

    Args:
        cost, start, *data, **options: As for `sweep`.
        over: For each name, one of SciPy's distributions or a list of choices. The values of
            "seed" are not searched: every trial runs on all of them.
        trials: The most settings to try.
    """
    check_count("trials", trials)
    axes = read_space(over)
    seeds = [{"seed": plain(s)} for s in axes.pop("seed").values] if "seed" in axes else [{}]
    _check(axes, start, data)
    fixed_length = any(name in axes or options.get(name) for name in ("steps", "epochs"))
    prune = options.pop("prune", fixed_length and _RUNGS)
    folder, callback = options.pop("checkpoint", None), options.pop("callback", None)
    sizes, tried, rounds, stopped = round_sizes(trials), [], [], []

    def watch(report: Any) -> Any:
        answer = callback(report)
        stopped.extend([report.step] if is_truth_value(answer) and np.all(answer) else [])
        return answer

    def run_round(axes: Axes) -> Lead | None:
        number = len(rounds)
        new = _untried(points(axes, sizes[number], [options.get("seed") or 0, number]), tried)
        if not new:
            return None
        tried.extend(new)
        own: Any = {"checkpoint": folder and os.path.join(folder, f"round-{number + 1}")}
        # Pruning favours a quick start, so a first round that was pruned could mislead the rest.
        own |= {"prune": prune if number else False}
        own |= {"over": [point | seed for point in new for seed in seeds]}
        rounds.append(sweep(cost, start, *data, callback=callback and watch, **own, **options))
        return None if stopped else _lead(axes, rounds)

    try:
        search(axes, run_round, len(sizes))
    except (Interrupted, RunError) as error:
        error.result = _added([*rounds, error.result])
        raise
    return _with_edges(_added(rounds), axes)


def round_sizes(trials: int) -> list[int]:
    count = min(_ROUNDS, max(1, trials // _FEWEST_IN_A_ROUND))
    return [(trials + i) // count for i in reversed(range(count))]


def _check(axes: Axes, start: Any, data: Any) -> None:
    if not axes:
        raise ValueError("There is nothing to tune but the seed: give over another name.")
    if isinstance(start, Sweep):
        raise TypeError("tune starts each trial from one place: pass a lane, such as runs.best.")
    refuse_single_pass(data)


def refuse_single_pass(data: Any) -> None:
    if any(isinstance(own, Stream) and isinstance(own.source, Iterator) for own in data):
        raise ValueError(
            "Each round reads the stream from its beginning, and an iterator has one pass. Give "
            "jaxgd.stream a function of the step."
        )


def _untried(new: list[dict[str, Any]], tried: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Lists and integers can give the same point again."""
    every = [*tried, *new]
    numbers = classes((column_of(name, [p[name] for p in every]) for name in new[0]), len(every))
    return [every[i] for i in np.sort(np.unique(numbers, return_index=True)[1]) if i >= len(tried)]


def _added(rounds: list[Sweep]) -> Sweep:
    return functools.reduce(operator.add, rounds)


def _best(runs: Sweep) -> Fit | None:
    return runs.best if (runs.healthy & np.isfinite(runs.ranked_by)).any() else None


def _lead(axes: Axes, rounds: list[Sweep]) -> Lead:
    """A choice stays while it is the winner's, or in the better quarter of the last round."""
    if (best := _best(_added(rounds))) is None:
        return Lead({}, ())
    last = rounds[-1]
    was_pruned = last.status == Status.PRUNED
    has_failed = ~last.healthy & ~was_pruned
    order = np.lexsort((last.ranked_by, -last.steps * was_pruned, was_pruned, has_failed))
    choices = {}
    for name in (name for name, axis in axes.items() if axis.scale is None):
        own = [best.settings[name], *map(plain, last.settings[name][order[: len(order) // 4]])]
        column = column_of(name, own)
        choices[name] = column[np.unique(classes([column], len(own)), return_index=True)[1]]
    return Lead(best.settings, axes.keys() - choices.keys(), choices)


def _with_edges(runs: Sweep, axes: Axes) -> Sweep:
    scales = {name: axis.scale for name, axis in axes.items() if axis.scale}
    edge_limits = tuple(
        (n, *scale.back(np.array([_EDGE, 1 - _EDGE])).tolist()) for n, scale in scales.items()
    )
    runs = dataclasses.replace(runs, edge_limits=edge_limits)
    if (best := _best(runs)) is not None and (edges := [n for n in best.edges if n in scales]):
        where = ", ".join(f"{name}={best.settings[name]:.3g}" for name in edges)
        message = f"The best trial has {where}, on the edge of the space: widen it there."
        warnings.warn(message, stacklevel=3)
    return runs
