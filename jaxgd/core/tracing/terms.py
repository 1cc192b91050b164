"""Finds the sum over rows in a staged cost, so that its terms can be told apart."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Var

from jaxgd.core.tracing.graphs import count, dependents, expanded, part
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


@functools.lru_cache(maxsize=512)
def _weighted(program: Program, parameters: range) -> tuple[Program, Any] | None:
    jaxpr, _ = expanded(program.jaxpr, (), lambda eqn: eqn.primitive.name == "jit")
    value = part(jaxpr, jaxpr.invars, jaxpr.outvars[:1])
    varying = dependents(value, [jaxpr.invars[i] for i in parameters])
    sums = [
        (count(eqn.invars[0]), i)
        for i, eqn in enumerate(jaxpr.eqns)
        if eqn.primitive.name in ("reduce_sum", "dot_general")
        and count(eqn.outvars[0]) == 1
        and eqn.outvars[0] in varying
    ]
    if not sums:
        return None
    _, at = max(sums)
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
