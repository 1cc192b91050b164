"""What the kernels share: how arrays are dealt out to a block's 128 threads, and the launch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as mg

THREADS, WARP = 128, 32
PROCESSORS = 132  # of an H100 or H200. Only speed depends on it.


def launch(
    body: Callable[..., None], out_type: Any, scratch: Any = (), teams: int = 1, **grid: int
) -> Any:
    """Each block has this many `teams` of 128 threads."""
    settings = mg.CompilerParams(
        approx_math=True,
        lowering_semantics=mg.LoweringSemantics.Lane,
        reduction_scratch_bytes=8192,
    )
    return mg.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        compiler_params=settings,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=teams,
        thread_name="team",
    )


@functools.cache
def matrix_layout(across: int, together: int = 1) -> Any:
    """`across` threads share each row, and take `together` adjacent columns at a time."""
    down, width = WARP // across, across * together
    tiling = mg.Tiling(((THREADS // across, width), (down, width), (together,)))
    layout: Any = mg.Layout.TILED(tiling, (-5,), (-3, -2), -1, _check_canonical=False)
    plain = layout.to_mgpu().canonicalize()
    return mg.Layout.TILED(plain.tiling, plain.warp_dims, plain.lane_dims, plain.vector_dim)


def load(ref: Any, layout: Any) -> jax.Array:
    return mg.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: jax.Array) -> None:
    """To global memory, where from 0.12 a plain assignment has to fill whole cache lines."""
    if jax.__version_info__ < (0, 12):
        ref[...] = value
    else:
        mg.store(ref, value, optimized=False)


def spread(vector: Any, shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    """A tile in which `vector` runs along `axis`."""
    return mg.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def zeros(shape: tuple[int, ...], layout: Any) -> jax.Array:
    return mg.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def positions(length: int, layout: Any) -> jax.Array:
    return mg.broadcasted_iota(jnp.int32, (length,), 0, layout=layout)


def masked(keep: jax.Array, values: jax.Array, otherwise: float = 0.0) -> jax.Array:
    return lax.select(keep, values, jnp.full(values.shape, otherwise, values.dtype))


def storable(array: Any) -> jax.Array:
    """A kernel reads no booleans from memory."""
    return array.astype(jnp.int32) if array.dtype == bool else array


def restored(value: jax.Array, like: Any) -> jax.Array:
    return value != 0 if like.dtype == bool else value


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(array: jax.Array, *shape: int) -> jax.Array:
    """With zeros, to this shape in the last axes."""
    shape = array.shape[: array.ndim - len(shape)] + shape
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
