"""The cost on all the data, for a run whose steps each see a batch."""

import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.core.precision import lenient
from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.pieces import Pieces
from jaxgd.core.tracing.staging import Program, Staged, stage
from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import take, with_rows
from jaxgd.problem.call import Call
from jaxgd.problem.objective import without_state
from jaxgd.problem.rows import has_files, rows_of

Stager = Callable[[Any], Staged]
"""Stages the user's cost on data of some shapes."""

_LARGEST_WHOLE_FILE = 2**28  # numbers, for a cost that cannot be computed in pieces
_pairwise: weakref.WeakKeyDictionary[Program, bool] = weakref.WeakKeyDictionary()


def on_all_rows(call: Call, on: Stager, batch_cost: Staged, arguments: Any) -> tuple[Staged, int]:
    """The cost, staged on `arguments`, and how many numbers a piece makes if it has pieces."""
    data, rows, limits = arguments[1], call.rows, tuning()
    values = max(1, effort(batch_cost.program).values)
    if call.stream is not None:
        return _staged(_mean_of_recent, batch_cost, arguments), values
    size = int(call.options.batch_size or 0)
    if arguments[-1].model_state is not None or _is_pairwise(call, on, batch_cost, size):
        return _staged(_mean_of_batches(rows, size), batch_cost, arguments), values

    cost = on(call.data)
    entries = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(call.data))
    values = effort(cost.program).values + entries * has_files(data)
    if values <= limits.whole_values and not has_files(data):
        return cost, 0
    # Two rows at least, because JAX traces an axis of length one differently.
    size = min(max(2, rows * limits.piece_values // values), rows - 1)
    try:
        pieces = Pieces(cost, on(with_rows(call.data, size)), (rows, size))
    except UnsupportedError as obstacle:
        if not has_files(data):
            return cost, 0
        if entries > _LARGEST_WHOLE_FILE:
            raise ValueError(
                f"The cost has {obstacle}, so its value on all {rows:,} rows needs the whole "
                "memory map in memory. Write it as a sum or a mean over the rows, or feed the "
                "batches with jaxgd.stream."
            ) from None
        return _staged(_at_once(rows), cost, arguments), values
    return _staged(_in_pieces, pieces, arguments), values * size // rows


def _is_pairwise(call: Call, on: Stager, batch_cost: Staged, size: int) -> bool:
    """Whether what the cost makes grows faster than its rows, as a rows×rows matrix does."""
    if batch_cost.program not in _pairwise:
        _pairwise[batch_cost.program], size = False, max(2, size)
        with contextlib.suppress(Exception):  # a cost may take no other sizes than the run's
            traces = (on(with_rows(call.data, size * k)) for k in (1, 2, 3))
            one, two, three = (effort(trace.program).values for trace in traces)
            _pairwise[batch_cost.program] = three - two - (two - one) >= size**2
    return _pairwise[batch_cost.program]


@lenient()
def _staged(function: Callable[..., Any], cost: Any, arguments: Any) -> Staged:
    def scalars(*args: Any) -> Any:
        value, metrics = function(cost, *args)
        return value, {name: metric for name, metric in metrics.items() if metric is not None}

    return stage(scalars, *arguments)


def _in_pieces(pieces: Pieces, params: Any, data: Any, *rest: Any) -> Any:
    return pieces(lambda rows: (params, rows_of(data, rows), *rest))


def _at_once(rows: int) -> Callable[..., Any]:
    return lambda cost, params, data, *rest: cost(params, rows_of(data, jnp.arange(rows)), *rest)


def _mean_of_batches(rows: int, size: int) -> Callable[..., Any]:
    """Over batches that cover the rows. A stride of the golden ratio mixes sorted data."""
    stride = round(rows * 0.618034)
    stride = next(s for s in range(stride, stride + rows + 1) if math.gcd(s, rows) == 1)
    firsts, offsets = (
        np.uint32(numbers * stride % rows)
        for numbers in (np.arange(0, rows, size), np.arange(size))
    )

    def mean(cost: Staged, params: Any, data: Any, *rest: Any) -> Any:
        def batch(number: jax.Array) -> Any:
            taken = (jnp.asarray(firsts)[number] + offsets) % np.uint32(rows)
            return rows_of(data, taken.astype(np.int32))

        return _mean(cost, batch, len(firsts), len(firsts), params, *rest)

    return mean


def _mean_of_recent(cost: Staged, params: Any, data: Any, *rest: Any) -> Any:
    """`data` are some batches of a stream, stacked, and how many of those are real."""
    batches, count = data

    def batch(number: jax.Array) -> Any:
        return take(batches, jnp.minimum(number, count - 1))

    return _mean(cost, batch, len(jax.tree.leaves(batches)[0]), count, params, *rest)


def _mean(cost: Staged, batch: Any, most: int, count: Any, params: Any, *rest: Any) -> Any:
    """Of the value and the scalar metrics. Each batch has a key of its own."""
    settings, step, named = rest

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def one(number: jax.Array) -> Any:
        value, metrics = cost(params, batch(number), settings, step + number, named)
        return value, {n: m * 1.0 for n, m in without_state(metrics).items() if not m.shape}

    numbers = jnp.arange(most, dtype=jnp.int32)
    return jax.tree.map(lambda x: jnp.mean(x, where=numbers < count), lax.map(one, numbers))
