"""A large linear model on a CPU: the loss and its gradient, a few rows at a time.

A tile of X and its predictions stay in the cache between the two products, where XLA would send
both through memory. This is ordinary JAX, so lanes are vmapped over it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tuning import tuning
from jaxgd.fastpaths.analysis.linear_form import Row, Sums
from jaxgd.fastpaths.analysis.linear_kernel import DeviceOf, LinearKernel, form_of, takes_a_kernel
from jaxgd.loop.task import Kernel, Plan

_FEWEST_TILES, _MOST_REUSE = 8, 128


def choose(plan: Plan, device_of: DeviceOf) -> Plan | None:
    task, lanes, limits = plan.task, plan.inputs.lanes, tuning()

    def pays(n: int, d: int) -> bool:
        """Whether X or the predictions outgrow the cache, and the products do not outweigh that."""
        large = n * d >= limits.tiled_entries or n * lanes >= limits.tiled_predictions
        return large and n >= limits.kernel_rows and min(d, lanes) <= _MOST_REUSE

    arrays = jax.tree.leaves((task.data.arrays, task.objective.cost.constants))
    if not any(pays(*x.shape) for x in arrays if x.ndim == 2):  # which spares the proof
        return None
    on_a_cpu = getattr(device_of(plan), "platform", None) == "cpu"
    if on_a_cpu and takes_a_kernel(task) and (form := form_of(plan)) and pays(*form.shape):
        height = limits.tile_entries // form.shape[1]
        return plan.on_path("row_tiles", kernel=RowTiles(form, height, limits.tile_predictions))


@pytree
class RowTiles(LinearKernel):
    height: int = static()  # the most rows in a tile
    predictions: int = static()  # and the most of these

    def for_batch(self, lanes: int) -> Kernel | None:
        height = max(16, min(self.height, self.predictions // lanes))
        pays = self.form.shape[0] >= _FEWEST_TILES * height
        return dataclasses.replace(self, height=height) if pays else None

    def sums(self, row: Row, X: Any, *rest: Any) -> Sums:
        """The last tile overlaps the one before it, and the overlap is left out of the sums."""
        (w, columns, scalars), n, height = rest, len(X), self.height

        def add_tile(i: Any, carry: Any) -> Any:
            first = jnp.minimum(i * height, n - height)
            x, *ys = (lax.dynamic_slice_in_dim(array, first, height) for array in (X, *columns))
            new = first + jnp.arange(height) >= i * height
            z = jnp.tensordot(
                w, x, (0, 1)
            )  # with w first, lanes vmap to rows that fill whole vectors
            slope, *others = (jnp.where(new, v, 0) for v in row(z, ys, scalars, native=True))
            shares = slope @ x, jnp.stack([*map(jnp.sum, others)])
            return [*map(_add, carry, shares)]

        nothing = jnp.zeros_like(w), jnp.zeros(1 + len(row.learned), w.dtype)
        totals = lax.fori_loop(0, -(-n // height), add_tile, [(zero, zero) for zero in nothing])
        return Sums(*(total for total, _ in totals))


def _add(running: tuple[Any, Any], share: Any) -> tuple[Any, Any]:
    """Kahan's sum, as thousands of like shares would round the same way. Infinity stays itself."""
    total, share = running[0], share + running[1]
    new = total + share
    return new, jnp.where(jnp.isfinite(new), share - (new - total), 0)
