"""Elementary functions on vectors, good to a few units in the last place.

Subnormal numbers count as zero, as they do in XLA's code for a CPU.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev, polynomial

from jaxgd.fastpaths.simd.codegen.code import Value, Variable, scalar_type

_LN2 = math.log(2), 2.3190468138462996e-17
_PI = math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33


@functools.cache
def _coefficients(term: Callable[[int], float], low: float, high: float, degree: int) -> Any:
    """Of the polynomial that agrees with a power series at the Chebyshev nodes."""
    nodes = (low + high + (high - low) * chebyshev.chebpts1(degree + 1)) / 2
    return polynomial.polydiv([*map(term, range(24))], polynomial.polyfromroots(nodes))[1]


def _horner(x: Value, coefficients: Any) -> Value:
    first = x.code.constant(coefficients[-1], x.dtype)
    return functools.reduce(lambda total, c: total.call("fma", x, c), coefficients[-2::-1], first)


def _series(x: Value, term: Any, span: tuple[float, float], degrees: tuple[int, int]) -> Value:
    return _horner(x, _coefficients(term, *span, degrees[_is_double(x)]))


def _exp_term(k: int) -> float:
    return 1 / math.factorial(k + 2)


def _atanh_term(k: int) -> float:
    return 2 / (2 * k + 3)


def _sin_term(k: int) -> float:
    return (-1) ** (k + 1) / math.factorial(2 * k + 3)


def _is_double(x: Value) -> bool:
    return x.dtype.itemsize == 8


def _parts(x: Value, terms: tuple[float, ...]) -> list[float]:
    """A sum of float64 numbers, as one of as many numbers in the dtype of x."""
    parts: list[float] = []
    for _ in terms:
        parts.append(float(x.dtype.type(math.fsum([*terms, *(-part for part in parts)]))))
    return parts


def _bits(x: Value) -> Value:
    return x.cast("bitcast", f"i{x.dtype.itemsize}")


def _at_most(x: Value, high: float) -> Value:
    return (x > high).select(high, x)  # which keeps NaN


def _clamped(x: Value, low: float, high: float) -> Value:
    return _at_most((x < low).select(low, x), high)


def _largest_exponent(x: Value) -> int:
    return np.finfo(x.dtype).maxexp - 1


def _power_of_two(biased: Value, like: Value) -> Value:
    return (biased << np.finfo(like.dtype).nmant).cast("bitcast", like.dtype)


def _reduced(x: Value, bias: int) -> tuple[Value, Value]:
    """`x = k ln 2 + r`. Gives an integer whose low bits are `k + bias`, and r."""
    shift = 1.5 * 2 ** np.finfo(x.dtype).nmant + bias  # a sum this large has no fraction
    shifted = x.call("fma", 1 / _LN2[0], shift)
    k, (high, low) = shifted - shift, _parts(x, _LN2)
    return _bits(shifted), k.call("fma", -low, k.call("fma", -high, x))


def _small_expm1(r: Value) -> Value:
    return (r * r).call("fma", _series(r, _exp_term, (-0.3467, 0.3467), (4, 10)), r)


def _small_exp(r: Value) -> Value:
    return _series(r, _exp_term, (-0.3467, 0.3467), (4, 10)).call("fma", r, 1).call("fma", r, 1)


def decay(x: Value) -> Value:
    """`exp(-|x|)`."""
    top = _largest_exponent(x)
    biased, r = _reduced(-_at_most(abs(x), top * _LN2[0]), top)
    return _small_exp(r) * _power_of_two(biased, x)


def exp(x: Value) -> Value:
    top = _largest_exponent(x)
    biased, r = _reduced(_clamped(x, -top, top), 2 * top)
    half = biased >> 1  # 2^k itself may be out of range
    return _small_exp(r) * _power_of_two(half, x) * _power_of_two(biased - half, x)


def expm1(x: Value) -> Value:
    top = _largest_exponent(x)
    biased, r = _reduced(_clamped(x, -60, (top + 1.4) * _LN2[0]), top - 1)
    half = _power_of_two(biased, x)
    return (abs(x) < 1e-20).select(x, 2 * half.call("fma", _small_expm1(r), half - 0.5))


def tanh(x: Value) -> Value:
    biased, r = _reduced(_at_most(abs(x + x), 40), _largest_exponent(x))
    scale = _power_of_two(biased, x)
    rise = scale.call("fma", _small_expm1(r), scale - 1)
    return (rise / (rise + 2)).call("copysign", x)


def _small_log1p(f: Value, most: float = 0.0295, degrees: tuple[int, int] = (2, 7)) -> Value:
    """`2 atanh(s)`, where s² is at `most` that."""
    s = f / (f + 2)
    z = s * s
    return s.call("fma", z.call("fma", _series(z, _atanh_term, (0, most), degrees), -f), f)


def log1p_unit(x: Value) -> Value:
    """For x from 0 to 1."""
    return _small_log1p(x, 1 / 9, (3, 10))


def _log(x: Value, excess: Callable[[Value, Value], Value]) -> Value:
    """With `x = 2^k m`, for m near one. `excess` makes `m - 1` from k and m."""
    shift, least = np.finfo(x.dtype).nmant, x.dtype.type(0.5**0.5).view(f"i{x.dtype.itemsize}")
    k = (_bits(x) - least) >> shift
    m = (_bits(x) - (k << shift)).cast("bitcast", x.dtype)
    count = k.cast("trunc", "i4").cast("sitofp", x.dtype)
    result = count.call("fma", _LN2[0], _small_log1p(excess(k, m)))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log(x: Value) -> Value:
    return _log(x, lambda _, m: m - 1)


def log1p(x: Value) -> Value:
    def excess(k: Value, m: Value) -> Value:
        scale = _power_of_two(_largest_exponent(x) - k, x)
        return (x < 1e18).select(x.call("fma", scale, scale - 1), m - 1)

    return x.equals(0).select(x, _log(x + 1, excess))


def _sine(x: Value, name: str) -> Value:
    """Of `|x|`, or its cosine. Beyond a limit, reducing the argument is left to the C library."""
    size, turn, bits = abs(x), 0.5 * (name == "cos"), 8 * x.dtype.itemsize
    shift = 1.5 * 2 ** np.finfo(x.dtype).nmant
    shifted = size.call("fma", 1 / math.pi, turn) + shift
    k = shifted - shift - turn
    r = functools.reduce(lambda r, part: k.call("fma", -part, r), _parts(x, _PI), size)
    z = r * r
    near = (r * z).call("fma", _series(z, _sin_term, (0, 2.6), (4, 7)), r)
    sign = (_bits(shifted) << bits - 1) ^ (_bits(x) ^ _bits(size) if name == "sin" else 0)
    result, far = Variable((_bits(near) ^ sign).cast("bitcast", x.dtype)), size > 2.0 ** (bits // 2)
    with x.code.only_if(_any(far)):
        result.set(far.select(in_libm(name, x), result.get()))
    return result.get()


def _any(mask: Value) -> Value:
    like = mask.code.constant(0, mask.dtype)
    return (
        mask.code.call(f"llvm.vector.reduce.or.{mask.suffix}", like, mask)
        if mask.length > 1
        else mask
    )


sin, cos = (functools.partial(_sine, name=name) for name in ("sin", "cos"))


def signed_power(x: Value, y: Value, size: Value) -> Value:
    """`x^y`, from `exp(y log|x|)`."""
    whole, even = y.call("trunc").equals(y), (y * 0.5).call("trunc").equals(y * 0.5)
    signed = (whole & ~even).select(size.call("copysign", x), size)
    signed = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, signed)
    return (y.equals(0) | x.equals(1) | (x.equals(-1) & even)).select(1, signed)


@functools.cache
def _scaled_erfc() -> Any:
    """The coefficients of `erfcx(x) / t` in `t - 0.6`, for `t = 2 / (2 + x)`."""
    exact = np.vectorize(lambda t: math.erfc(x := 2 / t - 2) * math.exp(x * x) / t)
    fit = Chebyshev.interpolate(lambda u: exact(u + 0.6), 11, (1 / 6 - 0.6, 0.4))
    return fit.convert(kind=Polynomial).coef


def _erf_term(k: int) -> float:
    return 2 / math.pi**0.5 * (-1) ** k / math.factorial(k) / (2 * k + 1)


def erfc(x: Value) -> Value:
    if _is_double(x):
        return in_libm("erfc", x)
    size = _at_most(abs(x), 10)
    t, square = x.code.constant(2, x.dtype) / (size + 2), size * size
    tail = decay(square) * (t * _horner(t - 0.6, _scaled_erfc()))
    tail = tail * ((-size).call("fma", size, square) + 1)  # what rounding took from the square
    return (x < 0).select(2 - tail, tail)


def erf(x: Value) -> Value:
    if _is_double(x):
        return in_libm("erf", x)
    near = x * _horner(x * x, _coefficients(_erf_term, 0, 1, 6))
    return (abs(x) < 1).select(near, (1 - erfc(abs(x))).call("copysign", x))


def in_libm(name: str, *operands: Value) -> Value:
    """The C library's function, on one entry after another."""
    code = operands[0].code
    x, *_ = values = code.alike(*operands)
    one, kind = code.constant(0, x.dtype), scalar_type(x.dtype)
    name += "f" * (not _is_double(x))
    if x.length == 1:
        return code.call(name, x, *values)
    places = [Variable(value) for value in values]
    # Often one call serves, as for the powers by which Adam corrects its bias.
    firsts = (code.shuffled(value, [0], 1, 1) for value in values)
    differ = _any(
        functools.reduce(
            Value.__or__, (~_bits(a).equals(_bits(b)) for a, b in zip(values, firsts, strict=True))
        )
    )
    with code.loop(0, differ.select(x.length, code.constant(1))) as i:
        pointers = [code.named(f"getelementptr {kind}, ptr {p.pointer}, {i}") for p in places]
        entries = [code.emit(f"load {kind}, ptr {p}", one, reads=True) for p in pointers]
        code.write(f"store {code.call(name, one, *entries)}, ptr {pointers[0]}")
    results = places[0].get()
    return differ.select(results, code.shuffled(results, [0], 1, 1))
