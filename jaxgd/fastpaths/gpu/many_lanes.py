"""Many runs on one linear model, without writing the rows-by-lanes predictions to memory.

The tensor cores do both products. Each operand is scaled to float16's range and split into a high
and a low half, 22 bits in all, so that three of their products make one of float32's accuracy.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as mg

from jaxgd.fastpaths.analysis.elementwise import filled
from jaxgd.fastpaths.analysis.linear_form import Row, Sums
from jaxgd.fastpaths.gpu import mosaic
from jaxgd.fastpaths.gpu.mosaic import load, masked, padded, restored, round_up, storable, zeros

_LANES, _ROWS = 64, 64  # of a tile
_START = 4  # the tiles that a block could do in the time that it takes to start and end
_STAGES = 2  # tiles of X that a team has in shared memory, or on their way
_MATRIX: Any = mg.Layout.WGMMA
_PER_LANE, _PER_COLUMN = _MATRIX.reduce(1), _MATRIX.reduce(0)
_spread = functools.partial(mosaic.spread, layout=_MATRIX)


class Halves(NamedTuple):
    """`X = (parts[0] + parts[1]) * units`, padded with zeros to whole tiles."""

    parts: jax.Array
    units: jax.Array  # a power of two for each column


def halve(X: Any) -> Halves | None:
    """None if memory is short, or if the halves would not be true to X, as with a far outlier."""
    memory = jax.local_devices()[0].memory_stats() or {}
    free = memory.get("bytes_limit", math.inf) - memory.get("bytes_in_use", 0)
    if 4 * len(X) * _width(X) > free / 4:
        return None
    halves, true = _halve(X)
    return halves if true else None


def _width(X: Any) -> int:
    return max(16, 2 ** (X.shape[1] - 1).bit_length())


@jax.jit
def _halve(X: Any) -> tuple[Halves, jax.Array]:
    units, inverses = _units(jnp.max(abs(X), 0))
    scaled = X * inverses
    high = lax.reduce_precision(scaled, 5, 10)  # XLA may skip a round trip through float16
    parts = jnp.stack([high, scaled - high]).astype(jnp.float16)
    # An entry under 2^-17 of its column's largest has fewer than 22 bits. Most must be above.
    blurred = jnp.sum((X != 0) & (abs(scaled) < 2.0**-3), 0)
    true = jnp.isfinite(scaled).all() & jnp.all(blurred <= jnp.sum(X != 0, 0) // 8)
    height, width = round_up(len(X), _ROWS), _width(X)
    return Halves(padded(parts, height, width), padded(units, width)), true


def _units(largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The power of two in which `largest` is between 2^14 and 2^15, and its inverse."""
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & (0xFF << 23)
    bits = jnp.maximum(exponent - (14 << 23), 1 << 23)
    unit, inverse = (lax.bitcast_convert_type(b, jnp.float32) for b in (bits, (254 << 23) - bits))
    return unit, inverse


def _split(tile: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The halves of a tile, and each lane's unit."""
    unit, inverse = _units(jnp.max(abs(tile), 1))
    scaled = tile * _spread(inverse, tile.shape, 0)
    high = scaled.astype(jnp.float16)
    return [high, (scaled - high.astype(jnp.float32)).astype(jnp.float16)], unit


def _product(left: Any, unit: jax.Array, right: Sequence[Any]) -> jax.Array:
    def accumulate(total: Any) -> jax.Array:
        for i, j in (1, 0), (0, 1), (0, 0):
            mg.wgmma(total, left[i], right[j])
        return total[...]

    shape = _LANES, right[0].shape[1]
    return pl.run_scoped(accumulate, mg.ACC(shape, jnp.float32)) * _spread(unit, shape, 0)


def sums(row: Row, n: int, X: Halves, w: Any, columns: Any, scalars: Any) -> Sums:
    """For one lane, and under `vmap` for all in one launch."""

    @jax.custom_batching.custom_vmap
    def one(X: Halves, columns: Any, *own: Any) -> Sums:
        lane = jax.tree.map(lambda leaf: leaf[None], own)
        return jax.tree.map(lambda leaf: leaf[0], _sums(row, n, X, columns, *lane))

    @one.def_vmap
    def many(lanes: int, batched: Any, X: Halves, columns: Any, *own: Any) -> tuple[Sums, Any]:
        assert not any(jax.tree.leaves(batched[:2])), "lanes share their data"
        own = jax.tree.map(
            lambda leaf, has_lanes: leaf if has_lanes else lax.broadcast(leaf, (lanes,)),
            own,
            tuple(batched[2:]),
        )
        return _sums(row, n, X, columns, *own), Sums(True, True)  # pyright: ignore

    return one(X, columns, w, scalars)


def _quickest_split(turns: float, groups: int) -> int:
    """Among how many blocks to share each group's rows. A processor runs one block at a time."""

    def time(blocks: int) -> float:
        return math.ceil(blocks * groups / mosaic.PROCESSORS) * (math.ceil(turns / blocks) + _START)

    return min(range(1, mosaic.PROCESSORS + 1), key=time)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sums(row: Row, n: int, X: Halves, columns: Any, W: Any, scalars: Any) -> Sums:
    (lanes, d), (_, height, width) = W.shape, X.parts.shape
    tiles, groups, kinds = height // _ROWS, -(-lanes // _LANES), 1 + len(row.learned)
    # While one team waits for the tensor cores, the others compute losses. Registers limit them.
    teams = 3 if width <= 64 else 2
    blocks = _quickest_split(tiles / teams, groups)
    workers = blocks * teams

    def body(X_ref: Any, W_ref: Any, column_refs: Any, scalar_refs: Any, *rest: Any) -> None:
        gradients, totals, x_slots, y_slots, arrived = rest
        team, group = lax.axis_index("team"), pl.ds(lax.axis_index("group") * _LANES, _LANES)
        worker = lax.axis_index("block") * teams + team
        turns = lax.div(tiles - worker + workers - 1, jnp.int32(workers))

        def place(turn: Any) -> tuple[Any, Any]:
            """The first row of this turn's tile, and its slot in shared memory."""
            slot = team * _STAGES + lax.rem(turn, jnp.int32(_STAGES))
            return (turn * workers + worker) * _ROWS, slot

        def fetch(turn: Any) -> None:
            @pl.when(turn < turns)
            def _() -> None:
                first, slot = place(turn)
                rows = pl.ds(first, _ROWS)
                sources = [X_ref.at[:, rows], *(ref.at[rows] for ref in column_refs)]
                for source, slots in zip(sources, [x_slots, *y_slots], strict=True):
                    mg.copy_gmem_to_smem(source, slots.at[slot], arrived.at[slot])

        def add_tile(turn: Any, carry: Any) -> Any:
            (gradient, others), (first, slot) = carry, place(turn)
            mg.barrier_wait(arrived.at[slot])
            x = [x_slots.at[slot, half] for half in range(2)]
            z = _product(*w, [half.transpose((1, 0)) for half in x])
            ys = [_spread(load(ref.at[slot], _PER_COLUMN), z.shape, 1) for ref in y_slots]
            own = [_spread(number, z.shape, 0) for number in numbers]
            shares = row(z, list(map(restored, ys, columns)), list(map(restored, own, scalars)))
            shares = [mg.layout_cast(filled(share, z.shape), _MATRIX) for share in shares]
            if n % _ROWS:
                real = _spread(mosaic.positions(_ROWS, _PER_COLUMN), z.shape, 1) < n - first
                shares = [masked(real, share) for share in shares]
            others = [a + jnp.sum(b, 1) for a, b in zip(others, shares[1:], strict=True)]
            gradient += _product(*_split(shares[0]), x)
            fetch(turn + _STAGES)
            return gradient, others

        for turn in range(_STAGES):
            fetch(jnp.int32(turn))
        w = _split(load(W_ref.at[group], _MATRIX))
        numbers = [load(ref.at[group], _PER_LANE) for ref in scalar_refs]
        nothing = zeros((_LANES, width), _MATRIX), [zeros((_LANES,), _PER_LANE)] * kinds
        gradients[worker, group], others = lax.fori_loop(0, turns, add_tile, nothing)
        for i, other in enumerate(others):
            totals[worker, i, group] = other

    room, slots, span = groups * _LANES, teams * _STAGES, min(width, 64)
    shapes = (workers, room, width), (workers, kinds, room)
    out_type = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    swizzled = mg.TilingTransform((8, span)), mg.SwizzleTransform(2 * span)  # pyright: ignore
    stored = [padded(storable(column), height) for column in columns]
    scratch = [
        mg.SMEM((slots, 2, _ROWS, width), jnp.float16, transforms=swizzled),
        [mg.SMEM((slots, _ROWS), column.dtype) for column in stored],
        mg.Barrier(num_arrivals=1 + len(columns), num_barriers=slots),
    ]
    gradients, others = mosaic.launch(body, out_type, scratch, teams, block=blocks, group=groups)(
        X.parts,
        padded(W, room, width) * X.units[None],
        stored,
        [padded(storable(scalar), room) for scalar in scalars],
    )
    return Sums((gradients.sum(0) * X.units[None])[:lanes, :d], others.sum(0).T[:lanes])
