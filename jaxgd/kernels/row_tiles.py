"""A large linear model on a CPU: the loss and its gradient, a few rows at a time.

A tile of X and its predictions stay in the cache between the two products, where XLA would send
both through memory. This is ordinary JAX, so lanes are vmapped over it.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgd.kernels.linear_form import Row, Sums


def sums(
    row: Row, height: int, X: Any, w: Any, columns: Sequence[Any], scalars: Sequence[Any]
) -> Sums:
    """The last tile overlaps the one before it, and the overlap is left out of the sums."""
    n = len(X)

    def add_tile(i: Any, carry: Any) -> Any:
        first = jnp.minimum(i * height, n - height)
        x, *ys = (lax.dynamic_slice_in_dim(array, first, height) for array in (X, *columns))
        new = first + jnp.arange(height) >= i * height
        z = jnp.tensordot(w, x, (0, 1))  # with w first, lanes vmap to rows that fill whole vectors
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
