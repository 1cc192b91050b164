"""Elementwise operations on vectors, with XLA's results where LLVM's would be undefined."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from jaxgd.fastpaths.simd.codegen import elementary
from jaxgd.fastpaths.simd.codegen.code import Value

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _converted(x: Value, dtype: Any) -> Value:
    source, target, widens = x.dtype.kind, dtype.kind, dtype.itemsize > x.dtype.itemsize
    if target == "b":
        return ~x.equals(0)
    if source == target == "f":
        return x.cast("fpext" if widens else "fptrunc", dtype)
    if source == "f":
        name = f"llvm.fpto{'s' if target == 'i' else 'u'}i.sat.{x.of(dtype).suffix}.{x.suffix}"
        return x.code.call(name, x.of(dtype), x)
    if target == "f":
        return x.cast("sitofp" if source == "i" else "uitofp", dtype)
    return x.cast(
        ("sext" if source == "i" else "zext") if widens or source == "b" else "trunc", dtype
    )


def _divided(x: Value, y: Value, remainder: bool) -> Value:
    """A division of integers by zero, or one that overflows, would trap."""
    if x.dtype.kind == "f":
        return elementary.in_libm("fmod", x, y) if remainder else x / y
    zero, negates = y.equals(0), y.equals(-1) & (x.dtype.kind == "i")
    safe = (zero | negates).select(1, y)
    if remainder:
        return zero.select(x, x % safe)
    return zero.select(-1, negates.select(-x, x / safe))


def _shifted(x: Value, y: Value, kind: str, left: bool = False) -> Value:
    size = x.dtype.itemsize
    own, fits = x.cast("", f"{kind}{size}"), y.cast("", f"u{size}") < 8 * size
    by = fits.select(y, 8 * size - 1).cast("", own.dtype)
    moved = (own << by if left else own >> by).cast("", x.dtype)
    return moved if kind == "i" else fits.select(moved, 0)


def _extreme(name: str, x: Value, y: Value) -> Value:
    return x.call({"f": f"{name}imum", "i": f"s{name}"}.get(x.dtype.kind, f"u{name}"), y)


def _sign(x: Value) -> Value:
    one = x.code.constant(1, x.dtype)
    return (x > 0).select(one, (x < 0).select(-1, x))


def _threefry(key: Value, counter: Value) -> Value:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). The first word is the high half."""
    (k0, k1), (x, y) = (
        [(v >> 32).cast("trunc", "u4"), v.cast("trunc", "u4")] for v in (key, counter)
    )
    keys = k0, k1, k0 ^ k1 ^ 0x1BD11BDA
    x, y = x + k0, y + k1
    for i in range(1, 6):
        for distance in _ROTATIONS[1 - i % 2]:
            x = x + y
            y = x ^ y.call("fshl", y, distance)
        x, y = x + keys[i % 3], y + keys[(i + 1) % 3] + i
    return (x.cast("zext", "u8") << 32) | y.cast("zext", "u8")


_OPERATORS = "add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "gt", "ge"
COSTLY: dict[str, Callable[..., Value]] = {
    **{n: getattr(elementary, n) for n in ("exp", "expm1", "decay", "tanh", "sin", "cos", "erf")},
    **{name: getattr(elementary, name) for name in ("erfc", "log", "log1p", "log1p_unit")},
    "threefry": _threefry,
}
"""Long chains of dependent instructions, which go faster if a few are interleaved."""

MAPS: dict[str, Callable[..., Any]] = {
    **COSTLY,
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{
        n: operator.methodcaller("call", n) for n in ("floor", "ceil", "round", "roundeven", "sqrt")
    },
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": lambda x, y: ~x.equals(y),
    "div": functools.partial(_divided, remainder=False),
    "rem": functools.partial(_divided, remainder=True),
    "shift_left": functools.partial(_shifted, kind="u", left=True),
    "shift_right_logical": functools.partial(_shifted, kind="u"),
    "shift_right_arithmetic": functools.partial(_shifted, kind="i"),
    "sign": _sign,
    "signed_power": elementary.signed_power,
    "select": Value.select,
    **dict.fromkeys(("copy", "barrier"), lambda x: x),
    "set": lambda _, new: new,
}


def mapped(name: str, dtype: Any, *operands: Value) -> Value:
    if name == "convert":
        return _converted(operands[0], dtype)
    if name == "bitcast":
        return operands[0].cast("bitcast", dtype)
    if name.startswith("libm "):
        return elementary.in_libm(name.removeprefix("libm "), *operands)
    return MAPS[name](*operands)
