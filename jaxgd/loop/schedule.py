"""The steps at which a run is checked, and those that its history keeps.

Both depend on the step alone, so a run does not change with how it is chunked or batched.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxgd.core.backend import xp
from jaxgd.core.pytrees import pytree, static
from jaxgd.problem.call import Call
from jaxgd.problem.data.base import NEVER
from jaxgd.problem.options import MOST_STEPS

EVERY_STEP_UNTIL = 512
_SLOTS = 1024  # the default schedules fit in this many, so their length never recompiles
_MOST_HISTORY = 2**25  # entries, over all lanes

# Sixteen for each doubling: a run overshoots by 6% at most, and checks become rare.
_LATE = np.concatenate([np.arange(2**k, 2 ** (k + 1), 2 ** (k - 4)) for k in range(9, 30)])
_EARLY_DENSE = np.r_[0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32:EVERY_STEP_UNTIL:16]
_EARLY_SPARSE = np.r_[0:EVERY_STEP_UNTIL:128]
# A second-order solver takes few steps, so it has every second one, and then four in each doubling.
_SECOND_ORDER = np.r_[0:8:2, (np.arange(4, 8) << np.arange(1, 28)[:, None]).ravel()]
_SECOND_ORDER_EVERY_STEP = 128, 8  # until when the history has each step: of few lanes, and of many


@pytree
class Schedule:
    checks: Any  # the steps at which verdicts are given
    recorded: Any  # the steps that the history keeps
    last: Any  # the step at which the budget ends
    # Before this step, every step computes the cost.
    costs_until: int = static()
    # Those steps write the history themselves, so the loop stops only for checks.
    every_step: bool = static()

    def next_stop(self, step: Any) -> Any:
        """After a step, or on the host after each of several."""
        stops = xp.concatenate([self.checks] + [self.recorded] * (not self.every_step))
        if np.ndim(step):
            return (stops := np.sort(stops))[stops.searchsorted(step, "right")]
        return xp.where(stops > step, stops, NEVER).min()


def schedule_of(call: Call, last: int, has_metrics: bool, second_order: bool) -> Schedule:
    schedule = _schedule(call, last, has_metrics, second_order)
    if call.options.callback is None or not schedule.every_step:
        return schedule
    # The history keeps the same steps, but the loop stops at each.
    return dataclasses.replace(schedule, every_step=False)


def _schedule(call: Call, last: int, has_metrics: bool, second_order: bool) -> Schedule:
    options, first = call.options, call.first_step
    if last > MOST_STEPS:
        raise ValueError(f"A run is limited to {MOST_STEPS:,} steps, not {last:,}.")
    dense = not options.fixed_length or options.patience is not None  # it can end by itself
    pauses = tuple(step_at(p, first, last) for p in call.pauses)
    checks = _checks(first, last, dense, second_order, pauses)
    # A run to convergence is mostly long, and gets fewer steps with the cost.
    costs_until, wanted = EVERY_STEP_UNTIL if options.fixed_length else 128, options.history
    if wanted is True and second_order:
        costs_until = _SECOND_ORDER_EVERY_STEP[call.lanes > _SLOTS]
        wanted = np.r_[:costs_until, _SECOND_ORDER, last]
        if not has_metrics:
            return Schedule(checks, _padded(wanted, 0, last, 1), np.int32(last), costs_until, True)
    elif wanted is True and call.lanes * _SLOTS > _MOST_HISTORY:
        count = max(2, 2 ** int(np.log2(_MOST_HISTORY / call.lanes)) - 1)
        wanted = np.linspace(first, last, count).astype(int)
    if wanted is True and not has_metrics:
        return Schedule(checks, _usual(last, costs_until), np.int32(last), costs_until, True)
    if isinstance(wanted, bool):
        wanted = _usual(last, EVERY_STEP_UNTIL) if wanted else ()
    recorded = _padded(np.fromiter(wanted, np.int64), first, last, slots=1)
    return Schedule(checks, recorded, np.int32(last), costs_until, False)


def step_at(share: float, first: int, last: int) -> int:
    return first + int(np.ceil(share * (last - first)))


@functools.lru_cache(maxsize=64)
def _checks(first: int, last: int, dense: bool, second_order: bool, extra: Any) -> np.ndarray:
    if second_order:
        return _padded(np.r_[first, _SECOND_ORDER, *extra, last], first, last, 128)
    early = _EARLY_DENSE if dense else _EARLY_SPARSE
    return _padded(np.r_[first, early, _LATE, *extra, last], first, last)


@functools.lru_cache(maxsize=64)
def _usual(last: int, every_step_until: int) -> np.ndarray:
    """Every step at first, so that slot and step agree there, and then the checks."""
    return _padded(np.r_[:every_step_until, _EARLY_DENSE, _LATE, last], 0, last)


def _padded(steps: np.ndarray, first: int, last: int, slots: int = _SLOTS) -> np.ndarray:
    """The steps from `first` to `last`, sorted, then `NEVER` at least once, to a power of two."""
    steps = np.unique(steps[(first <= steps) & (steps <= last)])
    padded = np.full(max(slots, 2 ** len(steps).bit_length()), NEVER, np.int32)
    padded[: len(steps)] = steps
    return padded
