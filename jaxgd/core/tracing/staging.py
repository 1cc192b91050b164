"""Turns a user's function into data, so that one compiled loop serves every run of the same code.

JAX caches by a function's identity. That recompiles for each fresh lambda, and goes stale when a
closed-over value changes. `stage` traces afresh each time, and splits the result into a structure,
which is the cache key, and the numbers in it, which become arguments.
"""

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tracing.graphs import as_function, expanded


@dataclass(frozen=True, eq=False)
class Program:
    """The structure of a function. Equal structures are one object, so identity is the key."""

    jaxpr: Jaxpr  # takes the constants, then the literals, then the arguments' leaves
    output: Any  # the tree structure of the result


@pytree
class Staged:
    """A function as a pytree. Call it with arguments shaped like those that it was staged on."""

    program: Program = static()
    constants: tuple[Any, ...]  # arrays that it closed over
    literals: tuple[Any, ...]  # its float scalars, in one vector for each dtype

    def __call__(self, *args: Any) -> Any:
        scalars = [scalar for vector in self.literals for scalar in jnp.unstack(vector)]
        run = as_function(self.program.jaxpr)
        return self.program.output.unflatten(run(*self.constants, *scalars, *jax.tree.leaves(args)))

    @property
    def result(self) -> Any:
        """The shapes and dtypes that a call returns."""
        return self.program.output.unflatten(v.aval for v in self.program.jaxpr.outvars)

    @property
    def first_argument(self) -> int:
        """Where the arguments' leaves begin among the jaxpr's inputs."""
        return len(self.constants) + sum(vector.shape[0] for vector in self.literals)


def stage(function: Callable[..., Any], *args: Any) -> Staged:
    """Traces `function` on arguments of these shapes and dtypes."""
    try:
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "A function hands a traced value to NumPy or to plain Python, where JAX cannot follow "
            "it. Use jax.numpy: jnp.exp for np.exp or math.exp, jnp.where for an if, and "
            "jnp.asarray(a)[i] for a[i]. The error above this one shows the line."
        ) from error
    # Every cache would keep alive the arrays that a `jit` has closed over.
    whole, constants = expanded(closed.jaxpr, closed.consts, _embeds_arrays)
    jaxpr, literals = _open(whole, len(constants))
    output = jax.tree.structure(shapes)
    program = _programs((structure(jaxpr), output)).setdefault("only", Program(jaxpr, output))
    # While JAX's own conversion of a NumPy array lives, JAX reuses it, even if the array changes.
    own = (c if isinstance(c, jax.Array) else np.array(c) for c in constants)
    return Staged(program, tuple(own), literals)


@functools.lru_cache(maxsize=512)
def _programs(key: Hashable) -> dict[str, Program]:
    return {}


def _embeds_arrays(eqn: JaxprEqn) -> bool:
    called = eqn.params["jaxpr"] if eqn.primitive.name == "jit" else None
    return called is not None and bool(called.consts or any(map(_embeds_arrays, called.eqns)))


def _open(jaxpr: Jaxpr, constants: int) -> tuple[Jaxpr, tuple[np.ndarray, ...]]:
    """The jaxpr with its float literals as inputs after its constants, and those literals."""
    found: dict[Any, list[tuple[Var, Any]]] = {}

    def lift(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return atom
        aval: Any = atom.aval
        if aval.shape or not jnp.issubdtype(aval.dtype, jnp.inexact):
            return atom
        variable = Var(aval)
        found.setdefault(aval.dtype, []).append((variable, atom.val))
        return variable

    # An exponent is structure: XLA turns `x ** 2.0` into a product, and the degree proof reads it.
    eqns = [
        eqn if eqn.primitive.name == "pow" else eqn.replace(invars=[lift(v) for v in eqn.invars])
        for eqn in jaxpr.eqns
    ]
    lifted = [variable for pairs in found.values() for variable, _ in pairs]
    inputs = [*jaxpr.invars[:constants], *lifted, *jaxpr.invars[constants:]]
    literals = tuple(np.array([v for _, v in pairs], dtype) for dtype, pairs in found.items())
    return jaxpr.replace(invars=inputs, eqns=eqns), literals


def structure(jaxpr: Jaxpr, rules: bool = True) -> Hashable:
    """A key that is equal for two jaxprs only if they compute and differentiate alike."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {variable: i for i, variable in enumerate(inputs)}

    def name(atom: Any) -> Hashable:
        return (atom.aval, _digest(atom.val)) if isinstance(atom, Literal) else numbers[atom]

    key: list[Hashable] = [variable.aval for variable in inputs]
    for eqn in jaxpr.eqns:
        key.append((eqn.primitive, _parameters(eqn, jaxpr, rules), *map(name, eqn.invars)))
        # This flag changes what an equation draws, and not the equation.
        draws = eqn.primitive.name in ("random_bits", "random_split")
        if draws and not jax.config.values["jax_threefry_partitionable"]:
            key.append("legacy threefry")
        for variable in eqn.outvars:
            numbers[variable] = len(numbers)
    return (*key, *map(name, jaxpr.outvars))


def _parameters(eqn: JaxprEqn, within: Jaxpr, rules: bool) -> Hashable:
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return tuple((name, _parameter(value, rules)) for name, value in eqn.params.items())
    # A derivative rule is a fresh Python closure in every trace, so key on what it computes.
    return _parameter(eqn.params["call_jaxpr"], rules), rules and _derivative(eqn, within)


_nested: weakref.WeakKeyDictionary[Any, dict[bool, Hashable]] = weakref.WeakKeyDictionary()


def _parameter(value: Any, rules: bool) -> Hashable:
    if isinstance(getattr(value, "jaxpr", value), Jaxpr):
        known = _nested.setdefault(value, {})
        if rules not in known:
            constants = map(_digest, getattr(value, "consts", ()))
            known[rules] = structure(getattr(value, "jaxpr", value), rules), *constants
        return known[rules]
    if isinstance(value, tuple | list):
        return tuple(_parameter(item, rules) for item in value)
    return value if isinstance(value, Hashable) else object()  # never equal, so never stale


def _derivative(eqn: JaxprEqn, within: Jaxpr) -> Hashable:
    inputs = list(dict.fromkeys(v for v in eqn.invars if isinstance(v, Var)))
    alone = within.replace(constvars=[], invars=inputs, outvars=eqn.outvars, eqns=[eqn])

    def pull_back(*args: Any) -> Any:
        # A rule has no derivative in what it closed over, and those values come first.
        fixed = eqn.invars[: eqn.params["num_consts"]]
        moving = {i: arg for i, arg in enumerate(args) if inputs[i] not in fixed}
        run = as_function(alone)
        result, back = jax.vjp(lambda m: run(*(m.get(i, a) for i, a in enumerate(args))), moving)
        return back(result)

    try:
        closed = jax.make_jaxpr(pull_back)(*(variable.aval for variable in inputs))
    except Exception:  # the run itself reports a rule that is broken where it matters
        return object()
    return structure(closed.jaxpr, rules=False), *map(_digest, closed.consts)


def _digest(value: Any) -> Hashable:
    if isinstance(value, Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return hashlib.blake2b(np.asarray(value).tobytes()).digest()
