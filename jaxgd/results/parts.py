"""The results of some lanes, and how they are put together."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.core.backend import xp
from jaxgd.loop.ending.outcome import Outcome
from jaxgd.loop.task import Plan
from jaxgd.results.history import History, history_of

BATCHES = "batch_size", "replace"
"""The entries of an outcome's `past` that say how its minibatches were drawn, for the plots."""


class Part(NamedTuple):
    """Lanes that have ended, and whose parameters have the same shapes."""

    lanes: np.ndarray  # their numbers in the run
    outcome: Outcome
    history: History
    path: str
    solver: str


def part_of(plan: Plan, lanes: np.ndarray, outcome: Outcome, buffers: Any, final: Any) -> Part:
    """From what the loop gives. A run and its continued halves leave the same past."""
    wanted, recorded = outcome.past["provisional"], plan.task.schedule.recorded
    past = {name: xp.where(wanted, outcome.past[name], 0) for name in ("first_cost", "first_size")}
    if plan.call.first_length is not None:
        past["steps"] = np.full(wanted.shape, plan.call.first_length, np.int32)
    if (size := (options := plan.call.options).batch_size) is not None:
        past["batch_size"] = np.full(wanted.shape, size, np.int32)
        past["replace"] = np.full(wanted.shape, options.replace)
    recorded = recorded[recorded <= (plan.last_step if plan.traced else outcome.steps.max())]
    history = history_of(recorded, buffers, final, outcome.steps, plan.first_step)
    outcome = dataclasses.replace(outcome, past={**outcome.past, **past})
    return Part(lanes, outcome, history, plan.path, plan.solver_name)


def stacks(parts: Sequence[Part]) -> list[list[Part]]:
    """Those that can be stacked, in the order of their lanes."""
    alike: dict[Any, list[Part]] = {}
    for part in sorted(parts, key=lambda part: part.lanes[0]):
        alike.setdefault((structure(part.outcome), part.path, part.solver), []).append(part)
    return [*alike.values()]


def structure(tree: Any) -> Any:
    leaves, nodes = jax.tree.flatten(tree)
    return nodes, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)


def stacked(trees: Sequence[Any], lanes: Sequence[np.ndarray]) -> Any:
    """The trees joined along their lane axes, in the order of the lanes."""
    if len(trees) == 1:
        return trees[0]
    order = np.argsort(np.concatenate(lanes))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[order], *trees)


def merged_history(histories: Sequence[History], lanes: Sequence[np.ndarray]) -> History:
    """Over all the steps that any kept, with NaN where a lane has no entry."""
    if len(histories) == 1:
        return histories[0]
    step = np.unique(np.concatenate([history.step for history in histories]))
    count, pairs = sum(map(len, lanes)), [*zip(histories, lanes, strict=True)]

    def merged(name: str) -> np.ndarray:
        having = [pair for pair in pairs if name == "cost" or name in pair[0].metrics]
        columns = [history[name] for history, _ in having]
        # A metric whose shape depends on the group is padded to the largest.
        entry = np.max([column.shape[2:] for column in columns], axis=0).astype(int)
        whole = np.full((count, len(step), *entry), np.nan, np.result_type("f", *columns))
        for (history, own), column in zip(having, columns, strict=True):
            where = np.ix_(own, np.searchsorted(step, history.step))
            whole[(*where, *map(slice, column.shape[2:]))] = column
        return whole

    names = dict.fromkeys(name for history in histories for name in history.metrics)
    final = {name: np.full(count, np.nan) for history in histories for name in history.final}
    for history, own in pairs:
        for name, column in history.final.items():
            final[name][own] = column
    return History(step, merged("cost"), {name: merged(name) for name in names}, final)
