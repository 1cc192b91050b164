"""Rewrites jaxprs: inlines their calls, and cuts them into parts."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var


class UnsupportedError(Exception):
    """No kernel can do this, so XLA will."""


def as_function(jaxpr: Jaxpr) -> Callable[..., Any]:
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))  # pyright: ignore


def shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def dtype(atom: Any) -> Any:
    return getattr(atom.aval, "dtype", None)


def count(atom: Any) -> int:
    return math.prod(shape(atom))


def is_vector(atom: Any) -> bool:
    """Scalars, columns and rows count too."""
    return 0 < count(atom) == max(shape(atom), default=1)


def variables(atoms: Iterable[Any]) -> list[Var]:
    """In order, each once."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def expanded(
    jaxpr: Jaxpr, constants: Any, wanted: Callable[[JaxprEqn], bool], share: bool = False
) -> tuple[Jaxpr, list[Any]]:
    """With the body of each `wanted` call in its place, and its constants as its leading inputs.

    With `share`, what it repeats is computed once.
    """
    hoisted, changes = dict(zip(jaxpr.constvars, constants, strict=True)), {}
    if share or any(map(wanted, jaxpr.eqns)):
        inliner = _Inliner(wanted, share, hoisted, {})
        changes["outvars"] = inliner.visit(jaxpr, [*hoisted, *jaxpr.invars])
        changes["eqns"] = [*inliner.eqns.values()]
    whole = jaxpr.replace(constvars=[], invars=[*hoisted, *jaxpr.invars], **changes)
    return whole, [*hoisted.values()]


class _Inliner(NamedTuple):
    """A recursive closure would be a cycle, and keep JAX's stale copies of NumPy arrays alive."""

    wanted: Callable[[JaxprEqn], bool]
    share: bool
    hoisted: dict[Var, Any]
    eqns: dict[Hashable, JaxprEqn]

    def visit(self, body: Jaxpr, inputs: list[Any]) -> list[Any]:
        names = dict(zip([*body.constvars, *body.invars], inputs, strict=True))

        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [names[atom] if isinstance(atom, Var) else atom for atom in atoms]

        for eqn in body.eqns:
            if self.wanted(eqn):
                called = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
                inner = getattr(called, "jaxpr", called)
                own = [Var(variable.aval) for variable in inner.constvars]
                self.hoisted.update(zip(own, getattr(called, "consts", ()), strict=True))
                results = self.visit(inner, own + renamed(eqn.invars))
            else:
                outputs = [Var(variable.aval) for variable in eqn.outvars]
                fresh = eqn.replace(invars=renamed(eqn.invars), outvars=outputs)
                key = _signature(fresh) if self.share else len(self.eqns)
                results = self.eqns.setdefault(key, fresh).outvars
            names.update(zip(eqn.outvars, results, strict=True))
        return renamed(body.outvars)


def inlined(jaxpr: Jaxpr, calls: frozenset[str]) -> Jaxpr:
    """The same function for a kernel: without these calls, or anything repeated or unused."""
    own = [None] * len(jaxpr.constvars)
    whole, constants = expanded(jaxpr, own, lambda eqn: eqn.primitive.name in calls, share=True)
    if jaxpr.effects or len(constants) > len(own):
        raise UnsupportedError("a side effect, or a nested function that closes over an array")
    return part(whole, whole.invars, whole.outvars)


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


def needed(eqns: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Any]) -> list[Any]:
    """The operations that lead from `inputs` to `outputs`."""
    given = set(inputs)
    wanted, kept = set(variables(outputs)) - given, []
    for eqn in reversed(eqns):
        if not wanted.isdisjoint(eqn.outvars):
            wanted |= set(variables(eqn.invars)) - given
            kept.append(eqn)
    return kept[::-1]


def unsliced(scan: JaxprEqn) -> tuple[int, int]:
    """How many operands a scan passes whole to its body, and how many of those it carries."""
    body = scan.params["jaxpr"].jaxpr

    def whole(outside: Any, inside: Any) -> int:
        return sum(shape(a) == shape(b) for a, b in zip(outside, inside, strict=True))

    return whole(scan.invars, body.invars), whole(scan.outvars, body.outvars)


def cpu_branch(platforms: Sequence[Any]) -> int:
    """Which branch of `lax.platform_dependent` a CPU takes. None is the default's."""
    return next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)


def part(jaxpr: Jaxpr, inputs: Sequence[Var], outputs: Sequence[Any]) -> Jaxpr:
    return jaxpr.replace(
        constvars=[],
        invars=list(inputs),
        outvars=list(outputs),
        eqns=needed(jaxpr.eqns, inputs, outputs),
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
