"""Batches that come from Python. The loop sees a window of them, which the host replaces."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.core.arrays import as_array, is_table
from jaxgd.core.backend import Array, xp
from jaxgd.core.checks.inputs import data_names, is_list_of_values
from jaxgd.core.precision import narrow
from jaxgd.core.pytrees import pytree
from jaxgd.core.vectors import shapes, take
from jaxgd.problem.call import Call
from jaxgd.problem.data.base import Data, Inputs
from jaxgd.problem.objective import Settings
from jaxgd.problem.options import Options

RECENT = 16
"""The cost of a result is its mean over this many batches, if a window holds as many."""

_WINDOW_BYTES, _WINDOW_STEPS = 2**25, 257  # the most; they are fixed because `cost` depends on them
_ALIGNMENT = 64  # at which XLA's CPU backend takes an array without a copy


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    source: Any


def stream(source: Callable[[int], Any] | Iterable[Any]) -> Stream:
    """Stands in for all the data of `minimize` or `sweep`, and feeds each step a batch.

    Args:
        source: A function from a step, which is 0 at the first update, to that step's tuple of
            arrays. Or an iterable of such tuples, which is read once. Every batch has the same
            shapes. It is called on a background thread, in order, ahead of the steps.
    """
    is_data = isinstance(source, str | bytes | Mapping) or is_table(source)
    if is_data or not (callable(source) or isinstance(source, Iterable)):
        raise TypeError(
            f"stream takes a function of the step or an iterable of batches, not {source!r:.60}. "
            "For arrays, pass them as the data, with batch_size=."
        )
    return Stream(source)


class BatchSource:
    """A stream as one call reads it. Its first batch is fetched at once, for its shapes."""

    def __init__(self, source: Any, cost: Any, first_step: int) -> None:
        self.first_step, self.can_seek = first_step, not isinstance(source, Iterable)
        self.source: Any = source if self.can_seek else iter(source)
        try:
            batch = self.fetch(first_step)
        except StopIteration:
            raise ValueError(
                "The stream has no batches. An iterator that an earlier run has used up must be "
                "made anew."
            ) from None
        leaves, self.structure = jax.tree.flatten(batch, is_leaf=is_list_of_values)
        self.names = [
            name + jax.tree_util.keystr(path)
            for name, argument in zip(data_names(cost, len(batch)), batch, strict=True)
            for path, _ in jax.tree.leaves_with_path(argument, is_leaf=is_list_of_values)
        ]
        if not leaves:
            raise ValueError(
                f"The stream's first batch is {batch!r:.60}: return a tuple of arrays."
            )
        self.first = [np.array(as_array(*pair)) for pair in zip(leaves, self.names, strict=True)]
        self.batch = self.structure.unflatten(map(narrow, self.first, self.names))
        self.spare: dict[int, list[np.ndarray]] = {}
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.batch))
        self.window_length = min(max(2, _WINDOW_BYTES // max(1, size)), _WINDOW_STEPS)

    def fetch(self, step: int) -> tuple[Any, ...]:
        """An iterable gives its next batch, whatever the step."""
        batch = self.source(step) if self.can_seek else next(self.source)
        if isinstance(batch, list) and not is_list_of_values(batch):  # as data loaders give
            return tuple(batch)
        return tuple(batch) if isinstance(batch, tuple) else (batch,)

    def checked(self, batch: Any) -> Iterator[np.ndarray]:
        """Its leaves. Raises if they are not like the first batch's."""
        leaves, structure = jax.tree.flatten(batch, is_leaf=is_list_of_values)
        if structure != self.structure:
            raise ValueError(f"it is {structure}, where the first is {self.structure}")
        for leaf, first, name in zip(leaves, self.first, self.names, strict=True):
            leaf = leaf if type(leaf) is np.ndarray else np.asarray(as_array(leaf, name))
            if leaf.shape != first.shape:
                raise ValueError(
                    f"{name} has shape {leaf.shape}, where the first has {first.shape}. Drop or "
                    "pad a short batch, because all steps share one compiled loop"
                )
            casting = "same_kind" if first.dtype.kind == "f" else "safe"
            if leaf.dtype != first.dtype and not np.can_cast(leaf.dtype, first.dtype, casting):
                raise ValueError(f"{name} is {leaf.dtype}, where the first is {first.dtype}")
            yield leaf

    def blank(self) -> list[np.ndarray]:
        """A window's arrays, whose entries are not set."""
        return [self.array(leaf) for leaf in jax.tree.leaves(self.batch)]

    def array(self, like: np.ndarray) -> np.ndarray:
        """Fresh memory costs more than a copy, so it is used again once nothing refers to it."""
        size = self.window_length * like.nbytes
        spare = self.spare.setdefault(size, [])
        try:
            memory = spare.pop()
        except IndexError:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
        first = -memory.ctypes.data % _ALIGNMENT
        array = np.frombuffer(memory.data[first : first + size], like.dtype)
        weakref.finalize(array, spare.append, memory)
        return array.reshape(self.window_length, *like.shape)

    @functools.cached_property
    def first_window(self) -> "Batches":
        arrays = self.blank()
        for array, leaf in zip(arrays, jax.tree.leaves(self.batch), strict=True):
            array[0] = leaf
        steps = self.first_step, self.first_step + 1, self.first_step
        return Batches(self.structure.unflatten(arrays), *map(np.int32, steps))


def refuse_iterators(data: Any) -> None:
    if any(isinstance(argument, Iterator) for argument in data):
        raise TypeError("The data are an iterator. To feed its batches, wrap it in jaxgd.stream.")


def open_stream(cost: Any, data: Any, options: Options, step: int) -> BatchSource | None:
    """The source of a call that has one, whose first update is at `step`."""
    if not any(isinstance(argument, Stream) for argument in data):
        return None
    if len(data) > 1:
        raise TypeError(
            "A stream stands in for all the data. Put the other arrays in its batches, or bind "
            "them to the cost with functools.partial."
        )
    if options.steps is None or options.batch_size is not None:
        raise ValueError(
            "A stream makes its own batches and has no length: pass steps=, and neither epochs "
            "nor batch_size."
        )
    return BatchSource(data[0].source, cost, step)


def choose(call: Call, settings: Settings) -> tuple[Data, Inputs] | None:
    return None if call.stream is None else (call.stream.first_window, Inputs(settings))


@pytree
class Batches(Data):
    """The arrays have a leading axis of steps, from `first` to before `end`, and then padding."""

    first: Array
    end: Array
    reach: Array  # the last step that the loop may come to
    is_sampled = True

    def whole(self, index: Any) -> Any:
        return take(self.arrays, slice(RECENT)), xp.minimum(self.end - self.first, RECENT)

    def at(self, index: Any, cursor: Any, step: Any) -> Any:
        # A run's last check, and the steps that try its stability, go back over the last batches.
        count = self.end - self.first
        place = jnp.where(step < self.end, step - self.first, (self.end - 1 - step) % count)
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, place, 0, False), self.arrays)

    def map_batches(self, function: Callable[[Any], Any], index: Any) -> Any:
        batches, count = self.whole(index)
        values = lax.map(function, batches)
        return jnp.where(jnp.arange(len(values)) < count, values, jnp.nan)

    def step_shapes(self) -> Any:
        return shapes(self.arrays, drop=1)

    def example_batch(self) -> Any:
        return take(self.arrays, 0)

    def refilled(self, cursor: Any, step: Any) -> tuple[Any, Any]:
        return None, xp.maximum(self.reach, step)
