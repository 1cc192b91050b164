"""Proves a cost quadratic, by bounding the degree of every value in its jaxpr."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxgd.core.tracing.graphs import unsliced
from jaxgd.core.tracing.jaxprs import PLAIN_CALLS, propagate
from jaxgd.core.tracing.staging import Program

_SUMS = frozenset({"reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "copy", "real"})
LINEAR = _SUMS | {
    *("add", "add_any", "sub", "neg", "cumsum", "reduce_window_sum", "select_n", "pad", "rev"),
    *("transpose", "concatenate", "stack", "unstack", "split", "tile", "slice", "gather"),
    *("dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add", "sharding_constraint"),
    *("reshard", "fft", "imag", "conj"),
}
_PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated"})
_LINEAR_IF = {"div": 1, "triangular_solve": 0, "polynomial": 0}  # if this operand is constant


class _Bound(NamedTuple):
    degree: int = 0
    squares: bool = False  # a sum of squares, so its root is real
    root: str | None = None  # the operation that made it a root of such a polynomial
    broken: str | None = None  # the operation after which it is no quadratic


@functools.lru_cache(maxsize=512)
def obstacle(program: Program, parameters: range) -> str | None:
    """The operation that keeps the first output from being proven quadratic, or None."""
    inputs = [_Bound(int(i in parameters)) for i in range(len(program.jaxpr.invars))]
    cost = _outputs(program.jaxpr, inputs)[0]
    return cost.broken or cost.root or ("a side effect" if program.jaxpr.effects else None)


def is_affine_in(jaxpr: Jaxpr, sums: int) -> bool:
    """Whether the first output is proven affine in its last inputs, which are `sums` in number."""
    # At degree two, no product of them passes, and the square of a root does.
    inputs = [_Bound()] * (len(jaxpr.invars) - sums) + [_Bound(2, squares=True)] * sums
    result = _outputs(jaxpr, inputs)[0]
    return not (result.broken or result.root)


def _outputs(jaxpr: Jaxpr, inputs: list[_Bound]) -> list[_Bound]:
    # Custom derivative rules are not followed: with one, the gradient is not the cost's own.
    return propagate(jaxpr, inputs, _bound, _Bound(), PLAIN_CALLS)


def _bound(eqn: JaxprEqn, operands: list[_Bound]) -> _Bound:
    name = eqn.primitive.name
    if broken := next((operand for operand in operands if operand.broken), None):
        return broken
    degrees = [operand.degree for operand in operands]
    if not any(degrees):
        return _Bound()
    first, power = operands[0], power_of(eqn)
    if first.root and power == 2:
        return _Bound(first.degree, squares=True)
    if root := next((operand.root for operand in operands if operand.root), None):
        return _Bound(broken=root)
    if (name == "sqrt" and first.squares) or (name == "abs" and first.degree == 1):
        return _Bound(2, root=name)
    if name in ("scan", "cond", "custom_linear_solve"):
        return _nested(eqn, operands)
    if power is not None:
        bound = _Bound(first.degree * power, squares=power == 2)
    elif name in _PRODUCTS:
        bound = _Bound(sum(degrees))
    elif name in LINEAR or (name in _LINEAR_IF and not degrees[_LINEAR_IF[name]]) or _widens(eqn):
        bound = _Bound(max(degrees), squares=first.squares and name in _SUMS)
    else:
        return _Bound(broken=name)
    return bound if bound.degree <= 2 else _Bound(broken=f"{name}, of degree {bound.degree}")


def _nested(eqn: JaxprEqn, operands: list[_Bound]) -> _Bound:
    """One bound for all the results of an operation that has jaxprs of its own."""
    name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
    if name == "scan":
        return _looped(eqn, bodies[0], operands)
    if name == "cond":
        return _loosest(*(bound for body in bodies for bound in _outputs(body, operands[1:])))
    if len(eqn.outvars) > 1 or any(operand.degree for operand in operands[:-1]):
        return _Bound(broken=name)
    inputs = ([_Bound()] * (len(body.invars) - 1) + operands[-1:] for body in bodies)
    return _loosest(*(bound for results in map(_outputs, bodies, inputs) for bound in results))


def _looped(eqn: JaxprEqn, body: Jaxpr, inputs: list[_Bound]) -> _Bound:
    """Goes round a scan until the bounds on what it carries stop rising."""
    end, count = unsliced(eqn)
    inputs = [_loosest(bound) for bound in inputs]
    while True:
        before, results = inputs[end - count : end], _outputs(body, inputs)
        carried = list(map(_loosest, before, results))
        overall = _loosest(*carried, *results)
        if overall.broken or carried == before:
            return overall
        inputs[end - count : end] = carried


def _loosest(*bounds: _Bound) -> _Bound:
    broken = next(filter(None, (bound.broken or bound.root for bound in bounds)), None)
    return _Bound(max((bound.degree for bound in bounds), default=0), broken=broken)


def power_of(eqn: JaxprEqn) -> int | None:
    """The whole, positive power to which the operation raises its first operand, if it does."""
    name, last = eqn.primitive.name, eqn.invars[-1]
    if name == "square" or (name == "mul" and eqn.invars[0] is last):
        return 2
    power = last.val if name == "pow" and isinstance(last, Literal) else None
    power = eqn.params["y"] if name == "integer_pow" else power
    return int(power) if power is not None and power > 0 and power % 1 == 0 else None


def _widens(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    source: Any = eqn.invars[0].aval
    target = eqn.params["new_dtype"]
    inexact = jnp.issubdtype(target, jnp.inexact)
    return inexact and jnp.finfo(target).nmant >= jnp.finfo(source.dtype).nmant
