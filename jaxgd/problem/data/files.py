"""Minibatches of memory-mapped files: the same rows, read for a block of steps at a time."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import Array, compiled, cond, xp
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tuning import tuning
from jaxgd.problem.call import Call
from jaxgd.problem.data import minibatches
from jaxgd.problem.data.base import Data, Inputs
from jaxgd.problem.data.minibatches import Minibatches
from jaxgd.problem.each import is_entries
from jaxgd.problem.objective import Settings
from jaxgd.problem.rows import has_files, is_mapped, rows_of

_MOST_STEPS = 128  # in a block


def choose(call: Call, settings: Settings) -> tuple[Data, Inputs] | None:
    if not (has_files(call.all_data) and (chosen := minibatches.choose(call, settings))):
        return None
    data, inputs = chosen
    shapes = jax.tree.leaves(data.step_shapes())
    each = len(data.seeds) * sum(leaf.size * leaf.dtype.itemsize for leaf in shapes)
    steps = min(max(2, tuning().block_bytes // each), _MOST_STEPS)
    return FileBatches(**vars(data), steps=steps), inputs


class FileCursor(NamedTuple):
    window: Any  # the shuffled epochs
    first: Array
    last: Array  # the steps that it serves
    batches: list[Array]  # of each file: (steps, seeds, rows, ...)


@pytree
class FileBatches(Minibatches):
    steps: int = static()

    def at(self, index: Any, cursor: Any, step: Any) -> Any:
        index, batches = self.seed_index(index), iter(cursor.batches)
        rows = self.rows_at(index, cursor.window, step)

        def batch(leaf: Any) -> Any:
            if is_mapped(leaf):
                return jnp.asarray(next(batches))[step - cursor.first, index]
            return rows_of(leaf, rows)

        return jax.tree.map(batch, self.arrays, is_leaf=lambda x: is_mapped(x) or is_entries(x))

    def example_batch(self) -> Any:
        rows = np.linspace(0, self.rows - 1, self.size).astype(np.int32)

        def sample(leaf: Any, like: Any) -> Any:
            return leaf.read(rows) if is_mapped(leaf) else like

        both = self.arrays, self.step_shapes()
        return jax.tree.map(sample, *both, is_leaf=lambda x: is_mapped(x) or is_entries(x))

    def cursor(self, step: Any, position: Any) -> Any:
        return self._block(super().cursor(step, position), step)

    def refilled(self, cursor: Any, step: Any) -> tuple[Any, Any]:
        block = cond(step < cursor.last, lambda: cursor, lambda: self._block(cursor.window, step))
        return block, block.last

    def lane_values(self, devices: int) -> int:
        batch = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.step_shapes()))
        return super().lane_values(devices) + 2 * self.steps * batch * (len(self.seeds) > 1)

    def _block(self, window: Any, step: Array) -> FileCursor:
        window, last = super().refilled(window, step)
        rows = _rows_ahead(self, window, step)
        files = filter(is_mapped, jax.tree.leaves(self.arrays, is_leaf=is_mapped))
        last = xp.minimum(last, step + self.steps - 1)
        return FileCursor(window, step, last, [file.read(rows) for file in files])


@compiled
def _rows_ahead(data: FileBatches, window: Any, step: Array) -> Array:
    steps = step + jnp.arange(data.steps, dtype=jnp.int32)
    each_seed = jax.vmap(data.rows_at, (0, None, None))
    return jax.vmap(each_seed, (None, None, 0))(jnp.arange(len(data.seeds)), window, steps)
