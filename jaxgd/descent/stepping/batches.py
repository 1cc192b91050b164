"""Minibatches, drawn on the device. A step's rows depend only on the seed and the step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgd.descent.stepping.problem import Settings

_STEPS_AHEAD = 128
# Far from the small numbers that a start function's own `split` of the seed's key folds in.
_SHUFFLE, _NOISE = 2**31 - 1, 2**31 - 2


def noise_key(seed: jax.Array, step: jax.Array) -> jax.Array:
    """The `key` that a cost gets."""
    return _key(seed, _NOISE, step)


def _key(seed: jax.Array, purpose: int, index: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), index)


class Window(NamedTuple):
    """A few shuffled epochs, end to end."""

    order: jax.Array  # (seeds, rows of those epochs)
    epoch: jax.Array  # the first of them
    step: jax.Array  # a step whose batch starts in that epoch
    offset: jax.Array  # where it starts


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batches:
    seeds: jax.Array  # each once: settings["stream"] says which is a lane's
    rows: int = field(metadata={"static": True})
    size: int = field(metadata={"static": True})
    replace: bool = field(metadata={"static": True})

    @property
    def epochs(self) -> int:
        """How many epochs a window holds."""
        return min(-(-_STEPS_AHEAD * self.size // self.rows), _STEPS_AHEAD) + 1

    def window(self, epoch: Any, step: Any, offset: Any) -> Window | None:
        if self.replace:
            return None

        def shuffle(seed: jax.Array, epoch: jax.Array) -> jax.Array:
            rows = jnp.arange(self.rows, dtype=jnp.int32)
            return jax.random.permutation(_key(seed, _SHUFFLE, epoch), rows)

        epochs = epoch + jnp.arange(self.epochs, dtype=jnp.int32)
        order = jax.vmap(jax.vmap(shuffle, (None, 0)), (0, None))(self.seeds, epochs)
        return Window(order.reshape(len(self.seeds), -1), epoch, step, offset)

    def reach(self, window: Window) -> jax.Array:
        """The first step whose batch the window does not hold."""
        return window.step + (self.epochs * self.rows - window.offset) // self.size

    def slide(self, window: Window, step: jax.Array) -> Window:
        """A window that holds the batches of `step` and of the next."""
        epochs, offset = jnp.divmod(self._position(window, step), self.rows)
        return lax.cond(
            step + 1 < self.reach(window),
            lambda: window,
            lambda: self.window(window.epoch + epochs, step, offset),
        )

    def take(self, data: Any, window: Window | None, settings: Settings, step: jax.Array) -> Any:
        # With one seed the index is constant, so all lanes share one gather and one batch.
        stream = settings["stream"] if len(self.seeds) > 1 else jnp.int32(0)
        if window is None:
            key = _key(self.seeds[stream], _SHUFFLE, step)
            rows = jax.random.randint(key, (self.size,), 0, self.rows, jnp.int32)
        else:
            position = self._position(window, step)
            rows = lax.dynamic_slice_in_dim(window.order, position, self.size, axis=1)[stream]
        return jax.tree.map(lambda leaf: gathered(leaf, rows), data)

    def _position(self, window: Window, step: jax.Array) -> jax.Array:
        return window.offset + (step - window.step) * self.size


def gathered(leaf: jax.Array, rows: jax.Array) -> jax.Array:
    mesh = jax.typeof(leaf).sharding.mesh  # explicit sharding must be told where a batch goes
    whole = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None
    return leaf.at[rows].get(mode="promise_in_bounds", out_sharding=whole)
