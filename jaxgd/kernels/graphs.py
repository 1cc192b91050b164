"""Cuts a jaxpr into the part that a kernel computes and the parts that XLA does."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxgd.core.tracing.jaxprs import shape


class UnsupportedError(Exception):
    """No kernel can do this, so XLA will."""


def count(atom: Any) -> int:
    return math.prod(shape(atom))


def is_vector(atom: Any) -> bool:
    """Scalars, columns and rows count too."""
    return 0 < count(atom) == max(shape(atom), default=1)


def variables(atoms: Iterable[Any]) -> list[Var]:
    """In order, each once."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def inlined(jaxpr: Jaxpr, calls: frozenset[str]) -> Jaxpr:
    """The same function without these calls, and with what it repeats computed once."""
    eqns: dict[Hashable, JaxprEqn] = {}

    def visit(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def rename(atoms: Sequence[Any]) -> list[Any]:
            return [names[atom] if isinstance(atom, Var) else atom for atom in atoms]

        for eqn in jaxpr.eqns:
            operands = rename(eqn.invars)
            if eqn.primitive.name in calls:
                called = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
                if getattr(called, "consts", ()):
                    raise UnsupportedError("a nested function that closes over an array")
                results = visit(getattr(called, "jaxpr", called), operands)
            else:
                fresh = eqn.replace(invars=operands, outvars=[Var(v.aval) for v in eqn.outvars])
                results = eqns.setdefault(_signature(fresh), fresh).outvars
            names.update(zip(eqn.outvars, results, strict=True))
        return rename(jaxpr.outvars)

    if jaxpr.effects:
        raise UnsupportedError("a side effect")
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    outputs = visit(jaxpr, inputs)
    return part(jaxpr.replace(eqns=list(eqns.values())), inputs, outputs)


def _signature(eqn: JaxprEqn) -> Hashable:
    key = eqn.primitive, *map(_identity, eqn.invars), *eqn.params.items()
    try:
        hash(key)
    except TypeError:
        return object()
    return key


def _identity(atom: Any) -> Hashable:
    if isinstance(atom, Literal) and not shape(atom):
        return atom.aval, np.asarray(atom.val).tobytes()
    return id(atom)


def part(jaxpr: Jaxpr, inputs: Sequence[Var], outputs: Sequence[Any]) -> Jaxpr:
    """The operations that lead from `inputs` to `outputs`."""
    given = set(inputs)
    wanted, eqns = set(variables(outputs)) - given, []
    for eqn in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(eqn.outvars):
            wanted |= set(variables(eqn.invars)) - given
            eqns.append(eqn)
    return jaxpr.replace(
        constvars=[],
        invars=list(inputs),
        outvars=list(outputs),
        eqns=eqns[::-1],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )


def dependents(jaxpr: Jaxpr, sources: Iterable[Var]) -> set[Var]:
    """`sources`, and every variable that is computed from one."""
    found = set(sources)
    for eqn in jaxpr.eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def operands(eqns: Sequence[JaxprEqn], outputs: Sequence[Any] = ()) -> list[Var]:
    """What these operations and outputs take from elsewhere."""
    made = {variable for eqn in eqns for variable in eqn.outvars}
    read = variables([*(atom for eqn in eqns for atom in eqn.invars), *outputs])
    return [variable for variable in read if variable not in made]
