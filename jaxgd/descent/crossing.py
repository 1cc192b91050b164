"""Finds the step at which a history first falls to a target."""

import numbers
from typing import Any

import numpy as np


def first_below(step: np.ndarray, values: np.ndarray, target: float) -> Any:
    """For each row of `values`. It is exact where `step` has no gap before the crossing."""
    if not isinstance(target, numbers.Real) or np.isnan(target):
        raise ValueError(f"target must be a number, not {target!r:.60}.")
    below, index = values <= target, np.arange(len(step))
    after = below.argmax(-1)
    before = np.where(~np.isnan(values) & (index < after[..., None]), index, -1).max(-1)
    before = np.where(before < 0, after, before)
    high, low = (np.take_along_axis(values, i[..., None], -1)[..., 0] for i in (before, after))
    with np.errstate(all="ignore"):
        share = np.log(high / target) / np.log(high / low)
    share = np.where((low > 0) & (share > 0) & (share < 1), share, 1)
    crossing = step[before] + np.ceil(share * (step[after] - step[before]))
    return np.where(below.any(-1), crossing, np.inf)[()]


def mean_below(step: np.ndarray, values: np.ndarray, target: float) -> Any:
    """Where a falling curve that is fitted to noisy `values` crosses the target.

    The isotonic regression crosses at the entry from which the values' excess has its lowest sum.
    """
    known = np.isfinite(values)
    sums = np.cumsum(np.where(known, values - target, 0)[..., ::-1], -1)[..., ::-1]
    return step[np.where(known, sums, np.inf).argmin(-1)]
