"""Runs a jaxpr of scalars, vectors and products with fixed matrices in one block's registers.

A vector is dealt out to the 128 threads, and padded with entries that mean nothing. It passes
through shared memory wherever its entries must change threads.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as mg
from jax.extend.core import JaxprEqn

from jaxgd.core.tracing.graphs import UnsupportedError, count, is_vector, shape
from jaxgd.fastpaths.analysis.elementwise import filled
from jaxgd.fastpaths.gpu import mosaic
from jaxgd.fastpaths.gpu.mosaic import THREADS, WARP, load, round_up, spread

# A warp's threads count in pairs. Otherwise Mosaic would move a vector with `ldmatrix`, which
# faults on a slice that does not begin at a multiple of 16 bytes.
LAYOUT = mg.Layout.TILED(mg.Tiling(((THREADS,), (WARP,), (2,), (1,))), (-4,), (-3, -2), -1)
_REDUCTIONS = {
    "reduce_sum": (jnp.sum, 0.0),
    "reduce_max": (jnp.max, -math.inf),
    "reduce_min": (jnp.min, math.inf),
}


def room(length: int) -> tuple[int, ...]:
    """The shape in a kernel of a value with so many entries."""
    return () if length == 1 else (round_up(length, THREADS),)


def held(value: Any, length: int) -> jax.Array:
    """As a whole vector, where one scalar has stood for all its entries."""
    value = filled(value, room(length))
    return value if length == 1 else mg.layout_cast(value, LAYOUT)


class Deal(NamedTuple):
    """How a matrix is dealt out: `across` threads share each row."""

    across: int
    height: int
    width: int

    @classmethod
    def best(cls, rows: int, columns: int) -> "Deal":
        deals = (
            cls(across, round_up(rows, THREADS // across), round_up(columns, across))
            for across in (2**k for k in range(6))
        )
        return min(deals, key=lambda deal: deal.cycles)

    @property
    def cycles(self) -> float:
        """Roughly, for a product on each side. Sums between threads take the most."""
        down, along = self.height * self.across // THREADS, self.width // self.across
        shuffles = down * math.log2(self.across) + along * math.log2(WARP // self.across)
        return 2 * down * along + 5 * shuffles + 4 * down + 12 * along


class Matrix(NamedTuple):
    entries: jax.Array
    layout: Any

    @classmethod
    def load(cls, ref: Any, deal: Deal) -> "Matrix":
        layout = mosaic.matrix_layout(deal.across)
        return cls(load(ref, layout), layout)


class Block:
    """The operations that are not elementwise. `scratch` is shared memory, for one vector."""

    def __init__(self, scratch: Any) -> None:
        self.scratch = scratch

    def __call__(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        atoms: list[Any] = [*eqn.invars, *eqn.outvars]
        if any(atom.aval.dtype != np.float32 for atom in atoms):
            raise UnsupportedError(f"{name}, on what is not float32")
        if name == "dot_general" and is_vector(eqn.outvars[0]):
            return [self._dot(eqn, operands)]
        if not all(map(is_vector, atoms)):
            raise UnsupportedError(f"{name}, on a matrix")
        lengths, made = [count(v) for v in eqn.invars], [count(v) for v in eqn.outvars]
        if name in _REDUCTIONS:
            return operands if lengths == made else [_reduce(name, operands[0], lengths[0])]
        if name in ("concatenate", "stack", "split", "unstack"):
            self._write(zip(operands, lengths, strict=True))
            return list(map(self._read, itertools.accumulate(made, initial=0), made))
        if name == "slice" and set(params["strides"] or [1]) == {1}:
            self._write([(operands[0], lengths[0])])
            return [self._read(int(sum(params["start_indices"])), made[0])]
        if name == "pad" and all(min(c) >= 0 == c[2] for c in params["padding_config"]):
            low, high, _ = np.sum(params["padding_config"], 0).tolist()
            self._write([(operands[1], low), (operands[0], lengths[0]), (operands[1], high)])
            return [self._read(0, made[0])]
        raise UnsupportedError(name)

    def _write(self, pieces: Any) -> None:
        """End to end, so that each covers the padding of the one before."""
        at = 0
        for value, length in pieces:
            if length:
                self.scratch[at if length == 1 else pl.ds(at, *room(length))] = held(value, length)
            at += length

    def _read(self, at: int, length: int) -> jax.Array:
        if length == 1:
            return self.scratch[at]
        return load(self.scratch.at[pl.ds(at, *room(length))], LAYOUT)

    def _dot(self, eqn: JaxprEqn, operands: list[Any]) -> jax.Array:
        summed, batched = eqn.params["dimension_numbers"]
        lengths, made = [count(v) for v in eqn.invars], count(eqn.outvars[0])
        if all(map(is_vector, eqn.invars)):
            product = functools.reduce(lax.mul, map(jnp.asarray, operands))
            return product if made == max(lengths) else _reduce("reduce_sum", product, lengths[0])
        side = int(is_vector(eqn.invars[0]))
        matrix, vector, length = operands[side], operands[1 - side], lengths[1 - side]
        if batched[0] or len(summed[side]) != 1 or not is_vector(eqn.invars[1 - side]):
            raise UnsupportedError(f"a product of shapes {[shape(v) for v in eqn.invars]}")
        (entries, layout), (axis,) = matrix, summed[side]
        self._write([(_cleaned(vector, length, 0.0), length)])
        factors = load(self.scratch.at[pl.ds(0, entries.shape[axis])], layout.reduce(1 - axis))
        totals = jnp.sum(entries * spread(factors, entries.shape, axis, layout), axis)
        self.scratch[pl.ds(0, len(totals))] = totals
        return self._read(0, made)


def _cleaned(vector: Any, length: int, padding: float) -> jax.Array:
    vector = held(vector, length)
    if length % THREADS == 0:
        return vector
    return mosaic.masked(mosaic.positions(len(vector), LAYOUT) < length, vector, padding)


def _reduce(name: str, vector: Any, length: int) -> jax.Array:
    function, neutral = _REDUCTIONS[name]
    return function(_cleaned(vector, length, neutral))
