"""Reads a stream a window ahead of the steps, on a background thread."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jaxgd.core.precision import cast, narrow
from jaxgd.core.tuning import tuning
from jaxgd.problem.data.streams import RECENT, Batches, BatchSource
from jaxgd.results.fit import RunError
from jaxgd.runtime.hardware.threads import under_callers_settings


class Fetched(NamedTuple):
    """The batches from step `first` to before `end`. It begins with the last of the one before."""

    arrays: list[np.ndarray]
    first: int
    end: int
    fault: RunError | None = None  # of the batch at `end`

    def batch(self, step: int) -> list[np.ndarray]:
        return [array[step - self.first] for array in self.arrays]


class Feed:
    """It fetches each batch once, in order, from step `first` to before `last`."""

    def __init__(self, source: BatchSource, first: int, last: int) -> None:
        self.source, self.first, self.last = source, first, last
        self.read: Callable[..., Fetched] = under_callers_settings(self._read)
        self.thread = ThreadPoolExecutor(1, "jaxgd-stream")
        self.windows = [self._first_window()]
        self.ahead: Future[Fetched] | None = None

    def reach(self, step: int) -> int:
        """Moves on to the window for `step`, and gives the last step that the loop may come to."""
        self._seek(step)
        while (window := self.windows[-1]).end <= step + 1 and not self._is_final(window):
            coming = self.ahead or self.thread.submit(self.read, window)
            window = coming.result()
            self.ahead = None if self._is_final(window) else self.thread.submit(self.read, window)
            self.windows = [old for old in self.windows if old.end > step - RECENT] + [window]
        return window.end - (not self._is_final(window))

    def fault(self, step: int) -> RunError | None:
        """What keeps the loop from going past `step`."""
        return self.windows[-1].fault if step >= self.windows[-1].end else None

    def current(self, reach: int, last: int) -> Batches:
        """The window, for lanes whose budget ends at `last`."""
        arrays, first, end, _ = self.windows[-1]
        return self._batches(arrays, first, max(first + 1, min(end, last)), reach)

    def recent(self, step: int, began: int) -> Batches:
        """The last batches before `step`, of lanes that `began` at that step."""
        first = max(step - min(RECENT, self.source.window_length), began)
        end = max(step, first + 1)
        if not self.windows[0].first <= first < end <= self.windows[-1].end:
            self.reach(end - 1)
        end = min(end, self.windows[-1].end)  # a source may fail on its second reading
        first, arrays = min(max(first, self.windows[0].first), end - 1), self.source.blank()
        for window in self.windows:
            if (low := max(first, window.first)) < (high := min(end, window.end)):
                for array, own in zip(arrays, window.arrays, strict=True):
                    array[low - first : high - first] = own[
                        low - window.first : high - window.first
                    ]
        return self._batches(arrays, first, end, end)

    def close(self) -> None:
        """Waits for the thread, so that the caller has its iterator to itself."""
        self.thread.shutdown(cancel_futures=True)

    def _batches(self, arrays: list[np.ndarray], *steps: int) -> Batches:
        return Batches(self.source.structure.unflatten(arrays), *map(np.int32, steps))

    def _first_window(self) -> Fetched:
        step, arrays = self.source.first_step, self.source.first_window.arrays
        return Fetched(self.source.structure.flatten_up_to(arrays), step, step + 1)

    def _is_final(self, window: Fetched) -> bool:
        return window.end >= self.last or window.fault is not None

    def _seek(self, step: int) -> None:
        """A function of the step need not be read through to a resumed run's, and can go back."""
        window = self.windows[-1]
        if not self.source.can_seek or window.first <= step <= window.end + RECENT:
            return
        if self.ahead is not None:
            self.ahead.result()
        first, self.ahead = max(step - RECENT, self.first), None
        self.windows = [Fetched(self.source.blank(), first, first)]

    def _read(self, before: Fetched) -> Fetched:
        source, deadline = self.source, time.monotonic() + tuning().window_seconds
        first = max(before.first, before.end - 1)
        end, fault, arrays = before.end, None, source.blank()
        raw = [  # what is too wide for JAX is narrowed for the whole window at once
            array if array.dtype == leaf.dtype else source.array(leaf)
            for array, leaf in zip(arrays, source.first, strict=True)
        ]
        while end < min(first + source.window_length, self.last):
            if (fault := self._fetch(end, raw, end - first)) is not None:
                break
            end += 1
            if time.monotonic() > deadline:
                break
        new = slice(before.end - first, end - first)
        try:
            for array, own, name in zip(arrays, raw, source.names, strict=True):
                if own is array:
                    continue
                if first == source.first_step and own.ndim > 1:  # one batch may have one row
                    narrow(own[new].reshape(-1, *own.shape[2:]), name)
                array[new] = cast(own[new], array.dtype, name)
        except ValueError as error:
            where = f"In the stream's batches of steps {before.end:,} to {end - 1:,}"
            end, fault = before.end, RunError(f"{where}: {error}")
        for array, last in zip(arrays, before.batch(first), strict=True) if new.start else ():
            array[0] = last
        return Fetched(arrays, first, end, fault)

    def _fetch(self, step: int, arrays: list[np.ndarray], place: int) -> RunError | None:
        """Copies the batch, because a source may use its arrays again."""
        try:
            batch = self.source.fetch(step)
        except StopIteration:
            return RunError(
                f"The stream ended at step {step:,}, and the run needs batches up to step "
                f"{self.last - 1:,}. Lower steps, or repeat the data."
            )
        except Exception as error:
            return RunError.of(f"The stream, at step {step:,},", error)
        try:
            for array, leaf in zip(arrays, self.source.checked(batch), strict=True):
                array[place] = leaf
        except ValueError as error:
            return RunError(f"The stream's batch of step {step:,} does not fit: {error}.")
