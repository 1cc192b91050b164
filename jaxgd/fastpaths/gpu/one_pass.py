"""One run on a large linear model: the loss and its gradient from one read of X, where XLA has two.

X is read where it lies. If its rows or columns do not fill the last tile, that tile overlaps the
one before it, and the overlap is left out of the sums.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as mg

from jaxgd.fastpaths.analysis.elementwise import filled
from jaxgd.fastpaths.analysis.linear_form import Row, Sums
from jaxgd.fastpaths.gpu import mosaic
from jaxgd.fastpaths.gpu.mosaic import (
    THREADS,
    WARP,
    load,
    masked,
    restored,
    spread,
    storable,
    zeros,
)

_IN_FLIGHT = 64  # entries of X that each thread asks for before it uses one
_BLOCKS = 6 * mosaic.PROCESSORS
_LEAST_EACH = 2  # entries of a row for each thread, which has to compute that row's loss too


@functools.partial(jax.jit, static_argnums=0)
def sums(row: Row, X: Any, w: Any, columns: Sequence[Any], scalars: Sequence[Any]) -> Sums:
    n, d = X.shape
    together = math.gcd(d, 4)
    across = min(WARP, 2 ** max(0, (d // max(_LEAST_EACH, together)).bit_length() - 1))
    layout = mosaic.matrix_layout(across, together)
    per_row, per_column = layout.reduce(1), layout.reduce(0)
    height, width = THREADS // across, across * together
    whole = d // width * width
    spans = [(0, whole)] + [(d - width, width)] * (whole < d)
    depth = max(1, min(8, _IN_FLIGHT * across // d, n // height))
    stride = height * depth
    strides = -(-n // stride)
    blocks = min(_BLOCKS, -(-strides // 4))

    def body(X_ref: Any, w_refs: Any, column_refs: Any, scalar_refs: Any, *outputs: Any) -> None:
        block = lax.axis_index("block")
        ws = [spread(load(r, per_column), (height, *r.shape), 1, layout) for r in w_refs]
        numbers = [restored(r[0], like) for r, like in zip(scalar_refs, scalars, strict=True)]

        def read(first: Any) -> Any:
            rows = pl.ds(first, height)
            xs = [load(X_ref.at[rows, pl.ds(*span)], layout) for span in spans]
            ys = [load(ref.at[rows], per_row) for ref in column_refs]
            return first, xs, list(map(restored, ys, columns))

        def add_stride(i: Any, totals: Any) -> Any:
            gradients, others = totals
            due = (i * blocks + block) * stride
            start = jnp.minimum(due, n - stride)
            for first, xs, ys in [read(start + k * height) for k in range(depth)]:
                z = functools.reduce(lax.add, (jnp.sum(x * w, 1) for x, w in zip(xs, ws)))  # noqa: B905
                shares = [mg.layout_cast(filled(v, z.shape), per_row) for v in row(z, ys, numbers)]
                if n % stride:
                    new = mosaic.positions(height, per_row) >= due - first
                    shares = [masked(new, share) for share in shares]
                gradients = [
                    gradient + x * spread(shares[0], x.shape, 0, layout)
                    for gradient, x in zip(gradients, xs, strict=True)
                ]
                others = list(map(lax.add, others, shares[1:]))
            return gradients, others

        nothing = [zeros(w.shape, layout) for w in ws], [zeros((height,), per_row)] * kinds
        turns = lax.div(strides - block + blocks - 1, jnp.int32(blocks))
        gradients, others = lax.fori_loop(0, turns, add_stride, nothing)
        for ref, gradient in zip(outputs, gradients, strict=False):
            mosaic.store(ref.at[block], jnp.sum(gradient, 0))
        for i, other in enumerate(others):
            outputs[-1][block, i] = jnp.sum(other)

    kinds = 1 + len(row.learned)
    widths = [length for _, length in spans] + [kinds]
    out_type = [jax.ShapeDtypeStruct((blocks, length), jnp.float32) for length in widths]
    overlap = whole + width - d
    ws = [w[:whole]] + [jnp.pad(w[whole:], (overlap, 0))] * (whole < d)
    parts = mosaic.launch(body, out_type, block=blocks)(
        X, ws, list(map(storable, columns)), [storable(scalar)[None] for scalar in scalars]
    )
    gradient, *tail, others = (part.sum(0) for part in parts)
    return Sums(jnp.concatenate([gradient, *(part[overlap:] for part in tail)]), others)
