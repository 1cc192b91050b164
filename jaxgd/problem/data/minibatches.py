"""Minibatches, drawn on the device. A step's rows depend only on the seed and the step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.core.backend import Array, compiled, cond, xp
from jaxgd.core.checks.inputs import described, lengths
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.vectors import with_rows
from jaxgd.problem.call import Call
from jaxgd.problem.data.base import NEVER, Data, Inputs
from jaxgd.problem.each import lane_shapes
from jaxgd.problem.functions import SHUFFLE, derived_key
from jaxgd.problem.objective import Settings
from jaxgd.problem.rows import map_files, rows_of

_STEPS_AHEAD = 128


def choose(call: Call, settings: Settings) -> "tuple[Minibatches, Inputs] | None":
    if (size := call.options.batch_size) is None:
        return None
    found, rows = lengths(call.cost, call.data), call.rows
    if not rows or set(found.values()) != {rows}:
        raise ValueError(
            "batch_size slices every data array on its first axis, but "
            f"{described(found) or 'there are no data'}. Pass arrays of equal length, and bind "
            "anything else with functools.partial."
        )
    if size > rows and not call.options.replace:
        raise ValueError(f"batch_size is {size}, but the data have {rows} rows: make it smaller.")
    seeds, index = settings["seed"], np.zeros(1)
    if len(seeds) > 1:
        seeds, index = np.unique(seeds, return_inverse=True)
    data = Minibatches(call.all_data or call.data, seeds, rows, int(size), call.options.replace)
    return data, Inputs(settings, index.astype(np.int32))


class Window(NamedTuple):
    """A few shuffled epochs, end to end."""

    order: Array  # (seeds, rows of those epochs)
    epoch: Array  # the first of them
    step: Array  # a step whose batch starts in that epoch
    offset: Array  # where it starts


@pytree
class Minibatches(Data):
    seeds: Array  # a lane's index says which is its own
    rows: int = static()
    size: int = static()
    replace: bool = static()
    is_sampled = True

    def at(self, index: Any, cursor: Any, step: Any) -> Any:
        return rows_of(self.arrays, self.rows_at(self.seed_index(index), cursor, step))

    def seed_index(self, index: Any) -> Any:
        """With one seed it is constant, so all lanes share one gather and one batch."""
        return index if len(self.seeds) > 1 else jnp.int32(0)

    def rows_at(self, index: Any, window: Any, step: Any) -> Array:
        if self.replace:
            key = derived_key(self.seeds[index], SHUFFLE, step)
            return jax.random.randint(key, (self.size,), 0, self.rows, jnp.int32)
        first = self._first_row(window, step)
        return lax.dynamic_slice_in_dim(window.order, first, self.size, 1)[index]

    def map_batches(self, function: Callable[[Any], Any], index: Any) -> Any:
        rows = jnp.arange(max(1, self.rows // self.size) * self.size) % self.rows
        return lax.map(lambda own: function(rows_of(self.arrays, own)), rows.reshape(-1, self.size))

    def step_shapes(self) -> Any:
        return with_rows(lane_shapes(map_files(lambda file: file.like, self.arrays)), self.size)

    def position(self, step: int) -> Any:
        return tuple(map(np.int32, divmod(step * self.size, self.rows)))

    def cursor(self, step: Any, position: Any) -> Any:
        if self.replace:
            return None
        epoch, offset = position
        return Window(_shuffled(self.seeds, epoch, self._epochs, self.rows), epoch, step, offset)

    def refilled(self, cursor: Any, step: Any) -> tuple[Any, Any]:
        def later() -> Window:
            epochs, offset = xp.divmod(self._first_row(cursor, step), self.rows)
            return Minibatches.cursor(self, step, (cursor.epoch + epochs, offset))

        if self.replace:
            return None, NEVER
        window = cond(step < self._last_step(cursor), lambda: cursor, later)
        return window, self._last_step(window)

    def for_lanes(self, inputs: Inputs) -> tuple[Self, Inputs]:
        if len(self.seeds) <= inputs.lanes:
            return self, inputs
        index = np.arange(inputs.lanes, dtype=np.int32)
        return dataclasses.replace(self, seeds=inputs.settings["seed"]), inputs._replace(
            index=index
        )

    def lane_values(self, devices: int) -> int:
        if len(self.seeds) == 1:
            return super().lane_values(devices)
        # Each device shuffles for all the lanes of a pool.
        orders = 4 * self._epochs * self.rows * min(devices, len(self.seeds)) * (not self.replace)
        return orders + sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.step_shapes()))

    @property
    def _epochs(self) -> int:
        """How many a window holds."""
        return min(-(-_STEPS_AHEAD * self.size // self.rows), _STEPS_AHEAD) + 1

    def _first_row(self, window: Window, step: Array) -> Array:
        return window.offset + (step - window.step) * self.size

    def _last_step(self, window: Window) -> Array:
        return window.step + (self._epochs * self.rows - window.offset) // self.size - 1


def _shuffled(seeds: Array, first: Array, epochs: int, rows: int) -> Array:
    """Each seed's epochs, end to end. The rows are sorted by random keys, as often as ties need."""
    order: Any = None
    for keys in _sort_keys(epochs, rows, seeds, first):
        if isinstance(keys, jax.Array):
            ranks = jnp.argsort(keys, stable=True).astype(np.int32)
        else:  # NumPy sorts plain integers some twenty times as fast as XLA sorts pairs
            pairs = keys.astype(np.uint64) << 32 | np.arange(rows, dtype=np.uint64)
            ranks = np.sort(pairs).astype(np.int32)
        order = ranks if order is None else xp.take_along_axis(order, ranks, -1)
    return order.reshape(len(seeds), -1)


def _draw_keys(epochs: int, rows: int, seeds: Array, first: Array) -> Array:
    """Of shape (sorts, seeds, epochs, rows)."""
    sorts = max(1, math.ceil(3 * math.log(rows) / math.log(2**32 - 1)))

    def draw(key: Array, _: None) -> tuple[Array, Array]:
        key, own = jax.random.split(key)
        return key, jax.random.bits(own, (rows,), np.uint32)

    def of_epoch(seed: Array, epoch: Array) -> Array:
        return lax.scan(draw, derived_key(seed, SHUFFLE, epoch), length=sorts)[1]

    numbers = first + jnp.arange(epochs, dtype=jnp.int32)
    return jax.vmap(jax.vmap(of_epoch, (None, 0), 1), (0, None), 1)(seeds, numbers)


_sort_keys = compiled(_draw_keys, 2)
