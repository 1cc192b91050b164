"""Finds the sum over rows in a staged cost, so that its terms can be told apart."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgd.core.tracing.graphs import count, dependents, expanded, part, shape, variables
from jaxgd.core.tracing.staging import Program, Staged


def weighted(cost: Staged, parameters: range) -> tuple[Callable[..., Any], Any] | None:
    """`f(weights, *args)`, the cost with a weight on each term of its longest sum, and their
    shape. None if no sum depends on the inputs `parameters`.
    """
    found = _weighted(cost.program, parameters)
    if found is None:
        return None
    program, aval = found

    def call(weights: jax.Array, *args: Any) -> Any:
        return Staged(program, cost.constants, cost.literals)(*args, weights)

    return call, aval


def averaged_over(cost: Staged, parameters: range, *args: Any) -> float:
    """The count by which the cost divides its longest sum, or one if that is no mean."""
    jaxpr, at = _longest_sum(cost.program, parameters)
    if at is None:
        return 1
    total, varying = jaxpr.eqns[at], dependents(jaxpr, [jaxpr.invars[i] for i in parameters])
    # The terms may be divided before they are added, as well as after.
    on_path = dependents(jaxpr, total.outvars) | {total.invars[0]}
    factors = [
        (atom, 1 if eqn.primitive.name == "div" else -1)
        for eqn in jaxpr.eqns
        if eqn.primitive.name in ("mul", "div") and eqn.outvars[0] in on_path
        for atom in variables(eqn.invars)
        if atom not in varying and not shape(atom)
    ]
    scalars = part(jaxpr, jaxpr.invars, [atom for atom, _ in factors])
    program = Program(scalars, jax.tree.structure(scalars.outvars))
    values = Staged(program, cost.constants, cost.literals)(*args)
    divisors = [abs(np.float64(v)) ** power for v, (_, power) in zip(values, factors, strict=True)]
    weighted = [
        divisor
        for divisor, (atom, power) in zip(divisors, factors, strict=True)
        if power == 1 and any(atom in eqn.outvars and _is_sum(eqn) for eqn in jaxpr.eqns)
    ]
    counts = count(total.invars[0]), *shape(total.invars[0])[:1]
    # Dividing by twice the count is as common.
    means = (n for k in (1, 2) for n in counts if np.isclose(divisors, k * n, 1e-6).any())
    return next(means, weighted[0] if weighted else 1)


def _is_sum(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("reduce_sum", "dot_general") and count(eqn.outvars[0]) == 1


def _longest_sum(program: Program, parameters: range) -> tuple[Jaxpr, int | None]:
    """The jaxpr with its calls inlined, and the place in it of that sum."""
    jaxpr, _ = expanded(program.jaxpr, (), lambda eqn: eqn.primitive.name == "jit")
    value = part(jaxpr, jaxpr.invars, jaxpr.outvars[:1])
    varying = dependents(value, [jaxpr.invars[i] for i in parameters])
    sums = [
        (count(eqn.invars[0]), i)
        for i, eqn in enumerate(jaxpr.eqns)
        if _is_sum(eqn) and eqn.outvars[0] in varying
    ]
    return jaxpr, max(sums, default=(0, None))[1]


@functools.lru_cache(maxsize=512)
def _weighted(program: Program, parameters: range) -> tuple[Program, Any] | None:
    jaxpr, at = _longest_sum(program, parameters)
    if at is None:
        return None
    total = jaxpr.eqns[at]
    terms, *others = total.invars
    weights, product = Var(terms.aval), Var(terms.aval)
    (multiply,) = jax.make_jaxpr(jax.lax.mul)(terms.aval, terms.aval).eqns
    new = [
        multiply.replace(invars=[terms, weights], outvars=[product]),
        total.replace(invars=[product, *others]),
    ]
    eqns = [*jaxpr.eqns[:at], *new, *jaxpr.eqns[at + 1 :]]
    jaxpr = jaxpr.replace(invars=[*jaxpr.invars, weights], eqns=eqns)
    return Program(jaxpr, program.output), terms.aval
