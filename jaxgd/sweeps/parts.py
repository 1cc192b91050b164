"""Puts the results of a sweep's pieces together, on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.descent.results import History


class Summary(NamedTuple):
    """What has the same shape in every group: a value for each lane."""

    cost: np.ndarray
    score: Any
    status: np.ndarray
    steps: np.ndarray
    best_step: Any
    rate: np.ndarray  # NaN where jaxgd was given none
    seed: np.ndarray
    slack: np.ndarray
    distance: np.ndarray


class Part(NamedTuple):
    lanes: np.ndarray
    summary: Summary
    history: History
    point: tuple[Any, Any, Any]  # the parameters, the optimizer's state and the past
    path: str


class Store(NamedTuple):
    """The parameters and states, stacked wherever their shapes agree."""

    points: tuple[Any, ...]
    stack: np.ndarray  # for each lane: which of the points
    row: np.ndarray  # and where in it


def summary(parts: Sequence[Part]) -> Summary:
    return _stacked([part.summary for part in parts], [part.lanes for part in parts])


def store(parts: Sequence[Part]) -> Store:
    alike: dict[Any, list[Part]] = {}
    for part in parts:
        alike.setdefault(layout(part.point), []).append(part)
    stack, row = np.zeros((2, sum(len(part.lanes) for part in parts)), np.int32)
    for i, some in enumerate(alike.values()):
        lanes = np.sort(np.concatenate([part.lanes for part in some]))
        stack[lanes], row[lanes] = i, np.arange(len(lanes))
    points = (_stacked([p.point for p in some], [p.lanes for p in some]) for some in alike.values())
    return Store(tuple(points), stack, row)


def layout(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)


def history(parts: Sequence[Part]) -> History:
    """Over all the steps that any part kept, with NaN where a lane has no entry."""
    if len(parts) == 1:
        return parts[0].history
    step = np.unique(np.concatenate([part.history.step for part in parts]))
    lanes = sum(len(part.lanes) for part in parts)

    def merged(name: str) -> np.ndarray:
        having = [p for p in parts if name == "cost" or name in p.history.metrics]
        columns = [part.history[name] for part in having]
        # A metric whose shape depends on the group is padded to the largest.
        entry = np.max([column.shape[2:] for column in columns], axis=0).astype(int)
        whole = np.full((lanes, len(step), *entry), np.nan, np.result_type("f", *columns))
        for part, column in zip(having, columns, strict=True):
            where = np.ix_(part.lanes, np.searchsorted(step, part.history.step))
            whole[(*where, *map(slice, column.shape[2:]))] = column
        return whole

    names = dict.fromkeys(name for part in parts for name in part.history.metrics)
    final = {name: np.full(lanes, np.nan) for part in parts for name in part.history.final}
    for part in parts:
        for name, column in part.history.final.items():
            final[name][part.lanes] = column
    return History(step, merged("cost"), {name: merged(name) for name in names}, final)


def _stacked(trees: Sequence[Any], lanes: Sequence[np.ndarray]) -> Any:
    """The trees joined along their lane axes, in the order of the lanes."""
    if len(trees) == 1:
        return trees[0]
    order = np.argsort(np.concatenate(lanes))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[order], *trees)


def gathered(kept: Store) -> Any:
    """The parameters of all lanes, or None if their shapes differ."""
    params = [point[0] for point in kept.points]
    if len(set(map(layout, params))) > 1:
        return None
    return _stacked(params, [np.flatnonzero(kept.stack == i) for i in range(len(params))])
