"""Finds the sum over rows in a staged cost, so that its terms can be told apart."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxgd.core.tracing.jaxprs import shape
from jaxgd.core.tracing.staging import Program, Staged, inlined


def weighted(cost: Staged, parameters: range) -> tuple[Callable[..., Any], Any] | None:
    """`f(weights, *args)`, the cost with a weight on each term of its longest sum, and weights
    of one. None if no sum depends on the inputs `parameters`.
    """
    found = _weighted(cost.program, parameters)
    if found is None:
        return None
    program, aval = found

    def call(weights: jax.Array, *args: Any) -> Any:
        return Staged(program, cost.constants, cost.literals)(*args, weights)

    return call, jnp.ones(aval.shape, aval.dtype)


@functools.lru_cache(maxsize=512)
def _weighted(program: Program, parameters: range) -> tuple[Program, Any] | None:
    jaxpr, _ = inlined(program.jaxpr, (), lambda eqn: eqn.primitive.name == "jit")
    varying, needed = {jaxpr.invars[i] for i in parameters}, {*_variables(jaxpr.outvars[:1])}
    for eqn in jaxpr.eqns:
        varying.update(eqn.outvars if varying.intersection(_variables(eqn.invars)) else ())
    for eqn in reversed(jaxpr.eqns):
        needed.update(_variables(eqn.invars) if needed.intersection(eqn.outvars) else ())
    sums = [
        (math.prod(shape(eqn.invars[0])), i)
        for i, eqn in enumerate(jaxpr.eqns)
        if eqn.primitive.name in ("reduce_sum", "dot_general")
        and math.prod(shape(eqn.outvars[0])) == 1
        and eqn.outvars[0] in varying
        and eqn.outvars[0] in needed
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


def _variables(atoms: Any) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]
