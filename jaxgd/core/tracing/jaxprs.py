"""Reads facts off a staged function without running it."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxgd.core.tracing.graphs import count, shape
from jaxgd.core.tracing.staging import Program

PLAIN_CALLS = frozenset({"jit", "closed_call", "remat2", "checkpoint"})
CALLS = PLAIN_CALLS | {"custom_jvp_call", "custom_vjp_call"}
_COSTLY = frozenset(
    {"exp", "log", "log1p", "expm1", "tanh", "logistic", "pow", "erf", "sin", "cos"}
)
_CHOICES = frozenset({"max", "min", "clamp", "gt", "ge", "lt", "le"})
_UNKNOWN_TRIPS = 30


def propagate[Fact](
    jaxpr: Jaxpr,
    inputs: Sequence[Fact],
    rule: Callable[[JaxprEqn, list[Fact]], Fact],
    constant: Fact,
    through: frozenset[str] = CALLS,
) -> list[Fact]:
    """Carries one fact for each value from the inputs to the outputs.

    `rule` gives the fact about an operation's results from the facts about its operands. Calls
    named in `through` are followed inside, and `constant` is the fact about a constant.
    """
    facts: dict[Any, Fact] = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Fact:
        return constant if isinstance(atom, Literal) else facts.get(atom, constant)

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if eqn.primitive.name in through:
            results = propagate(
                next(jaxprs_in_params(eqn.params)), operands, rule, constant, through
            )
        else:
            results = [rule(eqn, operands)] * len(eqn.outvars)
        facts.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


@functools.lru_cache(maxsize=512)
def calls_out(jaxpr: Jaxpr) -> bool:
    """Whether it runs Python or a foreign library."""
    return bool(jaxpr.effects) or any(
        eqn.primitive.name in ("pure_callback", "ffi_call")
        or any(map(calls_out, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


@functools.lru_cache(maxsize=512)
def is_piecewise(program: Program, parameters: range) -> bool:
    """Whether the parameters pass through a ReLU or another choice, which can be exactly flat."""
    found = []

    def varies(eqn: JaxprEqn, operands: list[bool]) -> bool:
        nested = (own for body in jaxprs_in_params(eqn.params) for own in equations(body))
        inside = {own.primitive.name for own in (eqn, *nested)}
        smooth = bool(inside & _COSTLY) and eqn.primitive.name in CALLS  # as softplus is
        found.append(any(operands) and bool(inside & _CHOICES) and not smooth)
        return any(operands) and eqn.primitive.name != "stop_gradient"

    inputs = [i in parameters for i in range(len(program.jaxpr.invars))]
    propagate(program.jaxpr, inputs, varies, False, PLAIN_CALLS)
    return any(found)


@functools.lru_cache(maxsize=512)
def length(jaxpr: Jaxpr) -> int:
    """How many equations one evaluation goes through."""
    nested = ((eqn, inner) for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params))
    return len(jaxpr.eqns) + sum(_trips(eqn) * length(inner) for eqn, inner in nested)


def _trips(eqn: JaxprEqn) -> int:
    return {"scan": eqn.params.get("length", 1), "while": _UNKNOWN_TRIPS}.get(eqn.primitive.name, 1)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All of them, those of nested jaxprs included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


class Effort(NamedTuple):
    """A rough count of what one evaluation takes."""

    operations: int
    values: int  # how many numbers it makes on the way


@functools.lru_cache(maxsize=512)
def effort(program: Program) -> Effort:
    return _effort(program.jaxpr)


def _effort(jaxpr: Jaxpr) -> Effort:
    operations = values = 0
    for eqn in jaxpr.eqns:
        inner = [_effort(called) for called in jaxprs_in_params(eqn.params)]
        if inner:
            operations += _trips(eqn) * sum(part.operations for part in inner)
            values += _trips(eqn) * sum(part.values for part in inner)
            continue
        made = sum(map(count, eqn.outvars))
        read = max(map(count, eqn.invars), default=0)
        operations += max(read, made * _operations_each(eqn))
        values += made
    return Effort(operations, values)


def _operations_each(eqn: JaxprEqn) -> int:
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return math.prod(shape(eqn.invars[0])[axis] for axis in summed)
    if eqn.primitive.name == "conv_general_dilated":
        kernel = shape(eqn.invars[1])
        return math.prod(kernel) // kernel[eqn.params["dimension_numbers"].rhs_spec[0]]
    return 10 if eqn.primitive.name in _COSTLY else 1
