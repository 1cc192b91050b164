"""The primitives that compute, as maps and contractions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgd.core.tracing.graphs import UnsupportedError, cpu_branch
from jaxgd.fastpaths.simd.graph import control, identities, indexing, nodes
from jaxgd.fastpaths.simd.graph.nodes import Node, Shape, apply, broadcast, compare, convert

KEY = np.dtype(np.uint64)  # both words of a Threefry key
_LONGEST_CUMSUM = 64  # which is computed as a triangle of terms


def _integer_pow(shape: Shape, x: Node, y: int) -> Node:
    if y < 0:
        return apply("div", 1, _integer_pow(shape, x, -y))
    if y < 2:
        return x if y else nodes.constant(1, x.dtype, shape)
    half = _integer_pow(shape, x, y // 2)
    return apply("mul", apply("mul", half, half), x) if y % 2 else apply("mul", half, half)


def _pow(shape: Shape, x: Node, y: Node) -> Node:
    if (power := nodes.value_of(y)) in (-1, 0, 1, 2, 3, 4):
        return _integer_pow(shape, broadcast(x, shape), int(power))
    if x.dtype != np.float32 or math.prod(shape) == 1:  # the C library's takes no time to compile
        return apply("libm pow", x, convert(y, x.dtype))
    # In float64, because `exp` magnifies the logarithm's error.
    size = apply(
        "exp", apply("mul", convert(y, "f8"), apply("log", convert(apply("abs", x), "f8")))
    )
    return apply("signed_power", x, convert(y, x.dtype), convert(size, x.dtype))


def _polynomial(shape: Shape, x: Node, *coefficients: Node, **_: Any) -> Node:
    """By Horner's rule. The constant term comes first."""
    return functools.reduce(
        lambda total, c: apply("add", apply("mul", total, x), c),
        coefficients[-2::-1],
        broadcast(coefficients[-1], shape),
    )


def _reduce(combiner: str, _: Shape, x: Node, axes: Sequence[int], **__: Any) -> Node:
    return nodes.reduce(combiner, x, axes)


def _arg_reduce(
    combiner: str, shape: Shape, x: Node, axes: Sequence[int], index_dtype: Any
) -> Node:
    others = [d for d in range(len(x.shape)) if d not in axes]
    best = broadcast(nodes.reduce(combiner, x, axes), x.shape, others)
    found = apply("or", compare("eq", x, best), compare("ne", x, x))
    places = apply("select", found, nodes.iota(x.shape, axes[0]), x.size)
    return convert(nodes.reduce("min", places, axes), index_dtype)


def _cumsum(shape: Shape, x: Node, axis: int, reverse: bool) -> Node:
    if shape[axis] > _LONGEST_CUMSUM:
        raise UnsupportedError("a long cumulative sum")
    whole, last = (*shape, shape[axis]), len(shape)
    terms = broadcast(x, whole, [last if d == axis else d for d in range(last)])
    counts = compare("ge" if reverse else "le", nodes.iota(whole, last), nodes.iota(whole, axis))
    return nodes.contract("add", shape, apply("select", counts, terms, 0))


def _dot(shape: Shape, *pair: Node, dimension_numbers: Any, **params: Any) -> Node:
    (summed, batched), factors = dimension_numbers, []
    dtype = params["preferred_element_type"] or pair[0].dtype
    whole = (*shape, *(pair[0].shape[d] for d in summed[0]))
    free = iter(range(len(batched[0]), len(shape)))
    for x, own_summed, own_batched in zip(pair, summed, batched, strict=True):
        dims = {d: i for i, d in enumerate(own_batched)}
        dims |= {d: len(shape) + i for i, d in enumerate(own_summed)}
        places = [dims[d] if d in dims else next(free) for d in range(len(x.shape))]
        factors.append(broadcast(convert(x, dtype), whole, places))
    return nodes.contract("or" if dtype == np.bool_ else "add", shape, *factors)


def _convolution(shape: Shape, x: Node, kernel: Node, **params: Any) -> Node:
    """A product of the kernel with the windows of the input."""
    if params["feature_group_count"] * params["batch_group_count"] > 1:
        raise UnsupportedError("a convolution in groups")
    (batch, channel, *spatial), kernel_dims, result_dims = params["dimension_numbers"]
    rank, sizes = len(shape), [kernel.shape[d] for d in kernel_dims[2:]]
    x = indexing.transposed(x, [batch, channel, *spatial])
    given = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    windows = indexing.windows(x, sizes, *(params[name] for name in given))
    whole, summed = (*shape, x.shape[1], *sizes), range(rank, 2 * rank - 1)
    left = broadcast(windows, whole, [result_dims[0], summed[0], *result_dims[2:], *summed[1:]])
    right = broadcast(indexing.transposed(kernel, kernel_dims), whole, [result_dims[1], *summed])
    return nodes.contract("add", shape, left, right)


def _window_sums(_: Shape, x: Node, window_dimensions: Any, **params: Any) -> Node:
    given = ("window_strides", "padding", "base_dilation", "window_dilation")
    windows = indexing.windows(x, window_dimensions, *(params[name] for name in given))
    return nodes.reduce("add", windows, range(len(x.shape), len(windows.shape)))


def _bitcast(shape: Shape, x: Node, new_dtype: Any) -> Node:
    if x.shape != shape:
        raise UnsupportedError("a bitcast to another width")
    return apply("bitcast", x, dtype=new_dtype)


def _round(_: Shape, x: Node, rounding_method: Any) -> Node:
    return apply(
        "round" if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO else "roundeven", x
    )


def _random_split(whole: Shape, key: Node, **_: Any) -> Node:
    if not jax.config.values["jax_threefry_partitionable"]:
        raise UnsupportedError("the older layout of random bits")
    counter = nodes.constant(0, nodes.INDEX, whole)
    for d in range(len(key.shape), len(whole)):
        counter = apply("add", apply("mul", counter, whole[d]), nodes.iota(whole, d))
    return apply("threefry", broadcast(key, whole), convert(counter, KEY))


def _random_bits(whole: Shape, key: Node, bit_width: int, **_: Any) -> Node:
    bits = _random_split(whole, key)
    if bit_width == 64:
        return bits
    return convert(apply("xor", bits, apply("shift_right_logical", bits, 32)), f"u{bit_width // 8}")


def _unsigned(x: Node) -> Node:
    return convert(convert(x, f"u{x.dtype.itemsize}"), KEY)


def _map(name: str, dtype: Any = None) -> Callable[..., Node]:
    return lambda _, *operands, **__: apply(name, *operands, dtype=dtype)


_AS_THEY_ARE = (
    *("add", "mul", "div", "rem", "abs", "sign", "min", "and", "or", "xor", "not"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "floor", "ceil", "sqrt"),
    *("log", "expm1", "tanh", "sin", "cos", "erf", "erfc"),
)
_IN_LIBM = "tan asin acos atan atan2 sinh cosh asinh acosh atanh cbrt lgamma".split()  # noqa: SIM905
_REDUCTIONS = {"prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}

RULES: dict[str, Callable[..., Any]] = {
    **{name: _map(name) for name in _AS_THEY_ARE},
    **{name: _map(f"libm {name}") for name in _IN_LIBM},
    **{name: _map(name, bool) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    **{f"arg{op}": functools.partial(_arg_reduce, op) for op in ("max", "min")},
    **dict.fromkeys(("copy", "stop_gradient", "name"), lambda _, x, **__: x),
    "optimization_barrier": lambda _, *operands: [apply("barrier", x) for x in operands],
    **{name: getattr(identities, name) for name in ("neg", "sub", "exp", "log1p", "logistic")},
    "max": identities.maximum,
    "is_finite": identities.is_finite,
    "reduce_sum": identities.reduce_sum,
    "add_any": _map("add"),
    "exp2": lambda whole, x, **_: _pow(whole, nodes.constant(2, x.dtype), x),
    "pow": _pow,
    "integer_pow": _integer_pow,
    "polynomial": _polynomial,
    "square": lambda _, x: apply("mul", x, x),
    "one_minus_square": lambda _, x: apply("mul", apply("add", 1, x), apply("sub", 1, x)),
    "rsqrt": lambda _, x, **__: apply("div", 1, apply("sqrt", x)),
    "clamp": lambda _, low, x, high: apply("min", apply("max", x, low), high),
    "round": _round,
    "select_n": lambda _, *operands: control.select(*operands),
    "convert_element_type": lambda _, x, new_dtype, **__: convert(x, new_dtype),
    "bitcast_convert_type": _bitcast,
    "iota": lambda whole, dimension, dtype, **_: convert(nodes.iota(whole, dimension), dtype),
    "cumsum": _cumsum,
    **dict.fromkeys(("empty", "empty2"), lambda whole, dtype, **_: nodes.constant(0, dtype, whole)),
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _window_sums,
    "platform_index": lambda _, platforms: nodes.constant(cpu_branch(platforms), np.dtype("i4")),
    "pmax": lambda _, x, **__: nodes.across_slots("max", x),
    "random_seed": lambda _, seed, **__: _unsigned(seed),
    "random_fold_in": lambda _, key, data: apply("threefry", key, _unsigned(data)),
    "random_split": _random_split,
    "random_bits": _random_bits,
}
"""Each takes the shape of the first result, and then the primitive's operands and parameters."""
