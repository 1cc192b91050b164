"""The steps at which a run is checked, and those that its history keeps.

Both depend on the step alone, so a run does not change with how it is chunked or batched.
"""

import functools
from collections.abc import Iterable

import numpy as np

EVERY_STEP_UNTIL = 512
NEVER = np.iinfo(np.int32).max
MOST_STEPS = 2**30
SLOTS = 1024  # the default schedules fit in this many, so their length never recompiles

# Sixteen for each doubling: a run overshoots by 6% at most, and checks become rare.
_LATE = np.concatenate([np.arange(2**k, 2 ** (k + 1), 2 ** (k - 4)) for k in range(9, 30)])
_EARLY_CLOSE = np.r_[0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32:EVERY_STEP_UNTIL:16]
_EARLY_LOOSE = np.r_[0:EVERY_STEP_UNTIL:128]


@functools.lru_cache(maxsize=64)
def checks(first: int, last: int, close: bool, extra: tuple[int, ...]) -> np.ndarray:
    """Where verdicts are given. A run that can end by itself is watched `close`ly."""
    early = _EARLY_CLOSE if close else _EARLY_LOOSE
    return _padded(np.r_[first, early, _LATE, *extra, last], first, last)


def careful_until(converges: bool) -> int:
    """The steps that each see the cost. A run to convergence is mostly long, and gets fewer."""
    return 128 if converges else EVERY_STEP_UNTIL


@functools.lru_cache(maxsize=64)
def default_marks(last: int, every_step_until: int) -> np.ndarray:
    """Every step at first, so that slot and step agree there, and then the checks."""
    return _padded(np.r_[:every_step_until, _EARLY_CLOSE, _LATE, last], 0, last)


def chosen_marks(steps: Iterable[int], first: int, last: int) -> np.ndarray:
    return _padded(np.fromiter(steps, np.int64), first, last, slots=1)


def _padded(steps: np.ndarray, first: int, last: int, slots: int = SLOTS) -> np.ndarray:
    """The steps from `first` to `last`, sorted, then `NEVER` at least once, to a power of two."""
    steps = np.unique(steps[(first <= steps) & (steps <= last)])
    padded = np.full(max(slots, 2 ** len(steps).bit_length()), NEVER, np.int32)
    padded[: len(steps)] = steps
    return padded
