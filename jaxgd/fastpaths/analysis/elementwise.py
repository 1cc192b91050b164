"""Elementwise operations as a kernel does them, whatever shape their jaxpr was traced on.

Kernels are compiled with approximate maths, so that `exp` and `log` are one instruction each.
Where that instruction is not good to float32's relative accuracy, a series takes over here.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgd.core.tracing.graphs import UnsupportedError, count, is_vector

DTYPES = frozenset(map(np.dtype, (np.float32, np.int32, np.bool_)))
_SMALL = 0.25  # the series serve below this size


def _polynomial(function: Callable[[Any], Any], degree: int) -> list[float]:
    """The coefficients of `(function(x) - x) / x²`, for small x, from the highest power."""
    nodes = _SMALL * np.polynomial.chebyshev.chebpts1(32)
    return np.polyfit(nodes, (function(nodes) - nodes) / nodes**2, degree).tolist()


_LOG1P, _EXPM1 = _polynomial(np.log1p, 5), _polynomial(np.expm1, 4)


def _series(x: Any, coefficients: Sequence[float]) -> Any:
    return x + x * x * functools.reduce(lambda total, c: total * x + c, coefficients)


def _log(x: Any, excess: Any) -> Any:
    return lax.select(abs(excess) < _SMALL, _series(excess, _LOG1P), lax.log(x))


def _expm1(x: Any) -> Any:
    return lax.select(abs(x) < _SMALL, _series(x, _EXPM1), lax.exp(x) - 1)


def _tanh(x: Any) -> Any:
    fall = _expm1(-2 * abs(x))
    return lax.select(x < 0, fall, -fall) / (fall + 2)


def _pow(x: Any, y: Any) -> Any:
    y = y.astype(x.dtype)
    power = y * _log(abs(x), abs(x) - 1)
    # Adam subtracts this from 1, so near 1 the last bit counts.
    size = lax.select(abs(power) < _SMALL, 1 + _series(power, _EXPM1), lax.exp(power))
    whole, even = (lax.round(v, lax.RoundingMethod.TO_NEAREST_EVEN) == v for v in (y, y / 2))
    signed = lax.select(even, size, lax.select(whole, -size, size * math.nan))
    return lax.select(y == 0, y + 1, lax.select(x < 0, signed, size))


def _integer_pow(x: Any, y: int) -> Any:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    return np.ones((), x.dtype) if y == 0 else x if y == 1 else lax.integer_pow(x, y)


def _convert(x: Any, dtype: Any) -> Any:
    if x.dtype == dtype:
        return x
    if x.dtype == bool:
        return lax.select(x, jnp.ones(x.shape, dtype), jnp.zeros(x.shape, dtype))
    return x != 0 if dtype == np.bool_ else x.astype(dtype)


_AS_THEY_ARE = (
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "sign", "square", "sqrt"),
    *("rsqrt", "exp", "exp2", "erf", "eq", "ne", "lt", "le", "gt", "ge", "select_n"),
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _AS_THEY_ARE},
    "add_any": lax.add,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lax.bitwise_not,
    "is_finite": lambda x: abs(x) < math.inf,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "log": lambda x: _log(x, x - 1),
    "log1p": lambda x: _log(1 + x, x),
    "expm1": _expm1,
    "tanh": _tanh,
    "pow": _pow,
    # A division may branch, which keeps a tile's elements from overlapping.
    "logistic": lambda x: lax.square(lax.rsqrt(1 + lax.exp(-x))),
}
_RESHAPES = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "stop_gradient"}
)


def is_elementwise(eqn: JaxprEqn) -> bool:
    name, atoms = eqn.primitive.name, [*eqn.invars, *eqn.outvars]
    return (
        (name in _FUNCTIONS or name in _RESHAPES or name in ("integer_pow", "convert_element_type"))
        and all(is_vector(atom) and getattr(atom.aval, "dtype", None) in DTYPES for atom in atoms)
        and all(count(atom) in (1, count(eqn.outvars[0])) for atom in eqn.invars)
        and (name != "select_n" or getattr(eqn.invars[0].aval, "dtype", None) == np.bool_)
    )


def apply(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """An elementwise operation on tiles of one shape. A scalar stands for a tile that it fills."""
    name = eqn.primitive.name
    if name in _RESHAPES:
        return operands[0]
    shape = max(np.shape(operand) for operand in operands)
    operands = [filled(operand, shape) for operand in operands]
    if name == "convert_element_type":
        return _convert(operands[0], eqn.params["new_dtype"])
    if name == "integer_pow":
        return _integer_pow(operands[0], eqn.params["y"])
    if name == "pow" and isinstance(power := eqn.invars[1], Literal) and power.val % 1 == 0:
        return _integer_pow(operands[0], int(power.val))
    return _FUNCTIONS[name](*operands)


def filled(value: Any, shape: tuple[int, ...]) -> Any:
    return jnp.asarray(value) if np.shape(value) == shape else lax.broadcast(value, shape)


def evaluate(
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    other: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
) -> list[Any]:
    """Runs a jaxpr that has no calls. `other` does the operations that are not elementwise."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return values[atom]
        if count(atom) != 1:
            raise UnsupportedError("an array literal")
        return np.asarray(atom.val, getattr(atom.aval, "dtype", None)).reshape(())

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        results = [apply(eqn, operands)] if is_elementwise(eqn) else other(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
