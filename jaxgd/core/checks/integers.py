"""Refuses a function whose integer arithmetic wraps around on the data that it is given.

Bounds on each value clear most arithmetic. What they leave in doubt is computed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxgd.core.tracing.graphs import dtype, shape
from jaxgd.core.tracing.jaxprs import equations, propagate
from jaxgd.core.tracing.staging import Program, Staged

_SUMS = frozenset({"reduce_sum", "cumsum", "dot_general"})
_UNBOUNDED = frozenset({"pow", "reduce_prod", "cumprod"})
_ARITHMETIC = _SUMS | _UNBOUNDED | {"add", "sub", "neg", "mul", "square", "integer_pow"}
_SELECTING = frozenset(
    {"select_n", "max", "min", "concatenate", "broadcast_in_dim", "reshape", "squeeze", "slice"}
    | {"transpose", "rev", "copy", "convert_element_type", "stop_gradient"}
)
_HASHING = frozenset({"rem", "xor", "and", "shift_right_logical"})


class _Known(NamedTuple):
    """A value that depends on the data alone. Neither part is computed until it is needed."""

    bounds: Callable[[], tuple[int, int]]
    value: Callable[[], Any] | None  # None inside a loop, whose steps each see a slice


def refuse_overflow(staged: Staged, *args: Any) -> None:
    """Arguments that are shapes or tracers are unknown, and so is whatever depends on them."""
    risky, hashes = _survey(staged.program)
    if not risky:
        return
    scalars = (scalar for vector in staged.literals for scalar in vector)
    inputs = [*map(_known, (*staged.constants, *scalars, *jax.tree.leaves(args)))]
    with eval_context():
        propagate(staged.program.jaxpr, inputs, functools.partial(_follow, hashes), None)


@functools.lru_cache(maxsize=512)
def _survey(program: Program) -> tuple[bool, bool]:
    """Whether it has integer arithmetic, and whether it may mean unsigned integers to wrap."""
    found = list(equations(program.jaxpr))
    return any(map(_is_risky, found)), any(eqn.primitive.name in _HASHING for eqn in found)


def _is_integer(atom: Any) -> bool:
    return getattr(dtype(atom), "kind", None) in ("i", "u")


def _is_risky(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ARITHMETIC and _is_integer(eqn.outvars[0])


def _known(array: Any) -> _Known | None:
    if isinstance(array, Tracer | jax.ShapeDtypeStruct):
        return None
    return _Known(functools.cache(lambda: _extremes(array)), lambda: array)


def _extremes(array: Any) -> tuple[int, int]:
    if getattr(array, "is_fully_addressable", True):
        array = np.asarray(array)  # which compiles nothing
    return (int(array.min()), int(array.max())) if array.size else (0, 0)


def _follow(hashes: bool, eqn: JaxprEqn, facts: list[Any]) -> _Known | None:
    pairs = zip(eqn.invars, facts, strict=True)
    operands = [_known(atom.val) if isinstance(atom, Literal) else fact for atom, fact in pairs]
    name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
    if name == "scan":
        sliced = [fact and fact._replace(value=None) for fact in operands]
        propagate(bodies[0], sliced, functools.partial(_follow, hashes), None)
    known = [operand for operand in operands if operand]
    if bodies or eqn.effects or len(eqn.outvars) != 1 or len(known) < len(operands):
        return None
    values = [operand.value for operand in known if operand.value]
    value = None
    if len(values) == len(known) and name not in ("pure_callback", "ffi_call"):
        value = functools.cache(lambda: eqn.primitive.bind(*(v() for v in values), **eqn.params))
    result = eqn.outvars[0]
    if name in _SELECTING and all(_is_integer(v) or dtype(v) == np.bool_ for v in eqn.invars):
        chosen = known[name == "select_n" :]
        return _Known(lambda: _hull([end for one in chosen for end in one.bounds()]), value)
    if not _is_risky(eqn) or (hashes and dtype(result) in (np.uint32, np.uint64)):
        return value and _Known(functools.cache(lambda: _extremes(value())), value)
    low, high = _bounds(eqn, [operand.bounds() for operand in known])
    kind = np.iinfo(dtype(result))
    if not (kind.min <= low and high <= kind.max):
        if value:
            low, high = _unwrapped(eqn, [v() for v in values], value())
        if not (kind.min <= low and high <= kind.max) and (value or name not in _UNBOUNDED):
            raise ValueError(
                f"Integer arithmetic ({name}) reaches {max(low, high, key=abs):.3g}, which wraps "
                f"around in {kind.dtype}. Make the numbers floats first, as with x.astype(float). "
                "For a hash, which is meant to wrap, use uint32."
            )
    return _Known(lambda: (max(low, kind.min), min(high, kind.max)), value)


def _hull(ends: list[Any]) -> tuple[Any, Any]:
    return min(ends), max(ends)


def _bounds(eqn: JaxprEqn, operands: list[tuple[int, int]]) -> tuple[Any, Any]:
    name, (low, high), (other_low, other_high) = eqn.primitive.name, operands[0], operands[-1]
    if name in _UNBOUNDED:
        return -math.inf, math.inf
    if name in ("add", "sub", "neg"):
        if name == "add":
            return low + other_low, high + other_high
        return (low - other_high, high - other_low) if name == "sub" else (-high, -low)
    if name in ("square", "integer_pow"):
        return _hull([0, *(end ** eqn.params.get("y", 2) for end in (low, high))])
    if name in ("mul", "dot_general"):
        low, high = _hull([a * b for a in operands[0] for b in operands[1]])
    terms = math.prod(shape(eqn.invars[0])) if name in _SUMS else 1
    return _hull([low, high, terms * low, terms * high])


def _unwrapped(eqn: JaxprEqn, operands: list[Any], result: Any) -> tuple[Any, Any]:
    """The extremes of the true result: the same operation on floats shows if it has wrapped."""
    params = {k: None if k == "preferred_element_type" else v for k, v in eqn.params.items()}
    floats = eqn.primitive.bind(*(jax.numpy.asarray(v, np.float32) for v in operands), **params)
    span = 2.0 ** (8 * result.dtype.itemsize)
    if abs(floats - result.astype(np.float32)).max() < span / 2:
        return _extremes(result)
    return float(floats.min()) * (1 + 1e-6), float(floats.max()) * (1 + 1e-6)
