"""Evaluates a jaxpr with NumPy, which shares nothing with the compiler and has nothing to compile.

What is not listed here is left to XLA, one operation at a time.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.lax import GatherScatterMode

from jaxgd.core.tracing import graphs
from jaxgd.core.tracing.jaxprs import CALLS


def _window(x: Any, shape: Sequence[int], starts: Sequence[Any]) -> tuple[slice, ...]:
    firsts = np.clip(starts, 0, np.subtract(x.shape, shape))
    return tuple(map(slice, firsts, firsts + shape))


def _updated(x: Any, place: Any, update: Any) -> Any:
    x = np.array(x)
    x[place] = update
    return x


def _pad(shape: Any, x: Any, filler: Any, padding_config: Any) -> Any:
    whole = np.full(shape, filler)
    pairs = zip(x.shape, padding_config, strict=True)
    places = [low + np.arange(n) * (gap + 1) for n, (low, _, gap) in pairs]
    inside = [(place >= 0) & (place < n) for place, n in zip(places, shape, strict=True)]
    whole[np.ix_(*map(np.compress, inside, places))] = x[np.ix_(*inside)]
    return whole


def _broadcast(shape: Any, x: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    added = [d for d in range(len(shape)) if d not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _reshape(shape: Any, x: Any, dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(shape)


def _dot(_: Any, x: Any, y: Any, dimension_numbers: Any, **__: Any) -> Any:
    (x_summed, y_summed), (x_batched, y_batched) = dimension_numbers
    shared = dict(zip((*y_summed, *y_batched), (*x_summed, *x_batched), strict=True))
    left, right = [*range(x.ndim)], [shared.get(d, x.ndim + d) for d in range(y.ndim)]
    free = [d for d in left + right if d not in shared.values()]
    return np.einsum(x, left, y, right, [*x_batched, *free], optimize=x.size + y.size > 2**10)


def _places(x: Any, indices: Any, shape: Any, dimension_numbers: Any) -> tuple[Any, Any]:
    """The entry of x for each of a gather's or a scatter's, and whether its window is inside x."""
    window, collapsed, indexed, own_batch, index_batch = dimension_numbers
    grid = np.indices(shape, sparse=True)
    batch, within = [i for d, i in enumerate(grid) if d not in window], iter(window)
    starts, places, inside = indices[tuple(batch)].astype(int), [], np.ones(shape, bool)
    for axis, length in enumerate(x.shape):
        place = batch[index_batch[own_batch.index(axis)]] if axis in own_batch else 0
        place = place if axis in (*collapsed, *own_batch) else grid[next(within)]
        if axis in indexed:
            start, last = starts[..., indexed.index(axis)], length - 1 - np.max(place)
            place, inside = place + start.clip(0, last), inside & (start >= 0) & (start <= last)
        places.append(np.broadcast_to(place, shape))
    return tuple(places), inside


def _gather(shape: Any, x: Any, indices: Any, mode: Any, **params: Any) -> Any:
    places, inside = _places(x, indices, shape, params["dimension_numbers"])
    fills = mode == GatherScatterMode.FILL_OR_DROP
    return np.where(inside, x[places], params["fill_value"]) if fills else x[places]


def _scatter(put: Any, _: Any, x: Any, indices: Any, updates: Any, mode: Any, **params: Any) -> Any:
    places, inside = _places(x, indices, updates.shape, params["dimension_numbers"])
    kept, x = inside | (mode == GatherScatterMode.CLIP), np.array(x)
    put(x, tuple(place[kept] for place in places), updates[kept])
    return x


def _threefry(key: Any, counter: Any) -> Any:
    """A key is its two words in one integer."""
    key, counter = np.broadcast_arrays(key, counter)
    words = [(key >> 32).astype("u4"), key.astype("u4")]
    words.append(words[0] ^ words[1] ^ 0x1BD11BDA)
    x, y = (counter >> 32).astype("u4") + words[0], counter.astype("u4") + words[1]
    for i, rotation in enumerate(([13, 15, 26, 6, 17, 29, 16, 24] * 3)[:20], 1):
        x = x + y
        y = x ^ (y << rotation | y >> 32 - rotation)
        if i % 4 == 0:
            x, y = x + words[i // 4 % 3], y + words[(i // 4 + 1) % 3] + i // 4
    return x.astype("u8") << 32 | y


def _random(shape: Any, key: Any, bit_width: int = 64, **_: Any) -> Any:
    counters = np.arange(np.prod(shape[key.ndim :], dtype=int), dtype="u8")
    bits = _threefry(key[..., None], counters).reshape(shape)
    return bits if bit_width == 64 else bits ^ bits >> 32


def _unsigned(x: Any) -> Any:
    return x.view(f"u{x.itemsize}")


def _select(_: Any, index: Any, *cases: Any) -> Any:
    return (
        np.where(index, *cases[::-1]) if len(cases) == 2 else np.choose(index, cases, mode="clip")
    )


def _div(x: Any, y: Any) -> Any:
    return x / y if x.dtype.kind == "f" else np.where(y == 0, -1, (x - np.fmod(x, y)) // y)


def _sum(x: Any, axis: Any) -> Any:
    return x.sum(axis, np.float64 if x.dtype.kind == "f" else None)


_SAME_NAME = "abs sign floor ceil sqrt square exp expm1 log log1p tanh sin cos"
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": _div},
    **{"neg": np.negative, "max": np.maximum, "min": np.minimum, "pow": np.power},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "is_finite": np.isfinite},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **dict.fromkeys(("copy", "stop_gradient", "convert_element_type", "pmax"), np.asarray),
    **{"xor": np.bitwise_xor, "shift_left": np.left_shift, "rem": np.fmod},
    "shift_right_logical": lambda x, y: _unsigned(x) >> _unsigned(y),
    "random_seed": _unsigned,
    "random_fold_in": lambda key, data: _threefry(key, data.astype("u8")),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
}
_ROUNDING = frozenset({"add", "add_any", "sub", "mul", "div", "dot_general", "reduce_sum", "eigh"})
_REDUCTIONS = {"sum": _sum, "max": np.max, "min": np.min, "and": np.all, "or": np.any}
_RULES: dict[str, Callable[..., Any]] = {
    **{name: lambda _, *xs, f=f, **__: f(*xs) for name, f in _ELEMENTWISE.items()},
    **{f"reduce_{n}": lambda _, x, axes, f=f, **__: f(x, axes) for n, f in _REDUCTIONS.items()},
    "integer_pow": lambda _, x, y: x**y,
    "select_n": _select,
    "dot_general": _dot,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda shape, x, **_: x.reshape(shape),
    "transpose": lambda _, x, permutation: x.transpose(permutation),
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "concatenate": lambda _, *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda _, *parts, axis: np.stack(parts, axis),
    "unstack": lambda _, x, axis: [*np.moveaxis(x, axis, 0)],
    "split": lambda _, x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "pad": _pad,
    "svd": lambda _, x, **__: np.linalg.svd(x, compute_uv=False),
    "platform_index": lambda _, platforms: graphs.cpu_branch(platforms),
    "eigh": lambda _, x, **__: np.linalg.eigh(x)[::-1],
    "gather": _gather,
    "scatter": functools.partial(_scatter, operator.setitem),
    "scatter-add": functools.partial(_scatter, np.add.at),
    "random_split": _random,
    "random_bits": _random,
    "bitcast_convert_type": lambda _, x, new_dtype: x.view(new_dtype),
    "slice": lambda _, x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "dynamic_slice": lambda shape, x, *starts, **_: x[_window(x, shape, starts)],
    "dynamic_update_slice": lambda _, x, new, *at: _updated(x, _window(x, new.shape, at), new),
}


@np.errstate(all="ignore")
def evaluate(closed: Any, inputs: Sequence[Any], nudge: Any = None) -> list[Any]:
    """`nudge` is applied to the floats that go into an operation which rounds."""
    jaxpr = getattr(closed, "jaxpr", closed)
    given = (*getattr(closed, "consts", ()), *inputs)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

    def read(atom: Any) -> Any:
        value, dtype = atom.val if isinstance(atom, Literal) else known[atom], graphs.dtype(atom)
        return np.asarray(value).astype(dtype if isinstance(dtype, np.dtype) else "u8", copy=False)

    for eqn in graphs.needed(jaxpr.eqns, (), jaxpr.outvars):
        results = _evaluated(eqn, [*map(read, eqn.invars)], nudge)
        listed = results if isinstance(results, list | tuple) else [results]
        known.update(zip(eqn.outvars, listed, strict=True))
    return [*map(read, jaxpr.outvars)]


def _evaluated(eqn: JaxprEqn, operands: list[Any], nudge: Any) -> Any:
    def call(closed: Any, *inputs: Any) -> list[Any]:
        return evaluate(closed, inputs, nudge)

    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        return call(params.get("jaxpr") or params["call_jaxpr"], *operands)
    if name == "cond":
        return call(params["branches"][operands[0]], *operands[1:])
    if name == "while":
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[end:]
        while call(params["cond_jaxpr"], *operands[:split], *carry)[0]:
            carry = call(params["body_jaxpr"], *operands[split:end], *carry)
        return carry
    if name == "scan":
        (end, count), way, rows = graphs.unsliced(eqn), -1 if params["reverse"] else 1, []
        carry, step = operands[end - count : end], functools.partial(call, params["jaxpr"])
        for i in range(params["length"])[::way]:
            made = step(*operands[: end - count], *carry, *(x[i] for x in operands[end:]))
            carry, _ = made[:count], rows.append(made[count:])
        return [*carry, *map(np.stack, zip(*rows[::way], strict=True))]
    if nudge and name in _ROUNDING:
        operands = [nudge(x) if x.dtype.kind == "f" else x for x in operands]
    if name in _RULES:
        own = {key: value for key, value in params.items() if key != "shape"}
        return _RULES[name](graphs.shape(eqn.outvars[0]), *operands, **own)
    return eqn.primitive.bind(*jax.device_put(operands), **params)
