"""Successive halving, of whole settings."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxgd.results import ranking
from jaxgd.runtime.hardware.processes import fetch
from jaxgd.runtime.lanes.pool import Pool
from jaxgd.verdicts.status import RUNNING, healthy

_USUAL_RUNGS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)


def rungs(prune: Any) -> tuple[float, ...]:
    """The shares of the run after which the worse half of the settings is dropped."""
    if not isinstance(prune, Iterable):
        return _USUAL_RUNGS if prune else ()
    shares = tuple(prune)
    if not all(isinstance(share, numbers.Real) and 0 < float(share) < 1 for share in shares):
        raise ValueError(f"prune is True, or shares of the run between 0 and 1, not {prune!r:.60}.")
    return tuple(sorted(map(float, shares)))


def note_standings(pool: Pool, values: np.ndarray, sound: np.ndarray) -> None:
    """Fills in each lane's score or else its cost, and whether it is running or healthy."""
    lanes = pool.gathered()
    rows = np.flatnonzero(_is_sound(fetch(lanes.status)))  # the others need no score
    if rows.size:
        outcome, _ = pool.conclude(lanes, rows, evaluate=True)
        values[pool.lanes[rows]] = outcome.cost if outcome.score is None else outcome.score
        sound[pool.lanes[rows]] = _is_sound(outcome.status)


def prune(pools: Sequence[Pool], rung: int, setting: np.ndarray, *standings: np.ndarray) -> None:
    """`setting` numbers each lane's, and `rung` counts from one."""
    entrants = np.unique(setting[np.concatenate([pool.lanes for pool in pools])]).size
    winners = ranking.tally(setting, *standings).order()[: math.ceil(entrants / 2**rung)]
    for pool in pools:
        pool.prune(~np.isin(setting[pool.lanes], winners))


def _is_sound(status: np.ndarray) -> np.ndarray:
    return (status == RUNNING) | healthy(status)
