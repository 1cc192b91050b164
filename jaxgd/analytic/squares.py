"""Proves a cost a weighted sum of squares, and finds its residuals in the jaxpr."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgd.analytic.proof import LINEAR, power_of
from jaxgd.core.backend import Array, Operator
from jaxgd.core.checks.inputs import parameter_inputs
from jaxgd.core.tracing import graphs
from jaxgd.core.tracing.jaxprs import PLAIN_CALLS, calls_out, equations
from jaxgd.core.tracing.staging import Program, Staged
from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import size, unflatten

# A residual keeps its identity through these, so that `(w * r) @ r` is a square and `r[0] * r[1]`
# is not.
_RELAYOUTS = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "conj"}
_RELAYOUTS |= {"convert_element_type"}
_PRODUCTS = {"mul", "dot_general"}
_SUMS = (LINEAR | _RELAYOUTS | {"abs"}) - {"neg", "imag", "fft"}


class Squares(NamedTuple):
    """`cost(w) = outer(residuals(w))`, where `outer` is a quadratic form plus a constant."""

    residuals: Callable[[Array], list[Array]]
    outer: Callable[[list[Array]], Array]

    def weigh(self, residuals: list[Array]) -> Callable[[list[Array]], list[Array]]:
        """The Hessian of `outer`: twice the weights."""
        return jax.linearize(jax.grad(self.outer), residuals)[1]

    def gauss_newton(self, w: Array) -> Operator:
        """`v ↦ 2 JᵀWJ v`, the Hessian without the curvature of the residuals."""
        residuals, jacobian = jax.linearize(self.residuals, w)
        if w.size * size(residuals) <= tuning().jacobian_entries:
            jacobian = functools.partial(
                _combined, jax.vmap(jacobian)(jnp.eye(w.size, dtype=w.dtype))
            )
        weigh, transposed = self.weigh(residuals), jax.linear_transpose(jacobian, w)
        return lambda v: transposed(weigh(jacobian(v)))[0]

    def residual_curvature(self, w: Array, v: Array) -> Array:
        """The rest of the Hessian, times `v`."""
        slopes = jax.grad(self.outer)(self.residuals(w))
        return jax.jvp(lambda w: jax.vjp(self.residuals, w)[1](slopes)[0], (w,), (v,))[1]


def _combined(columns: list[Array], v: Array) -> list[Array]:
    return [jnp.tensordot(v.astype(own.dtype), own, 1) for own in columns]


def is_sum_of_squares(cost: Staged, like: Any) -> bool:
    return _split(cost.program, parameter_inputs(cost, like)) is not None


def squares(cost: Staged, like: Any, *rest: Any) -> Squares:
    """Of a proven sum of squares, on flattened parameters. `rest` are its other arguments."""
    programs: Any = _split(cost.program, parameter_inputs(cost, like))
    inner, outer = (Staged(program, cost.constants, cost.literals) for program in programs)
    unread = optax.tree.zeros_like(like)
    return Squares(lambda w: inner(unflatten(w, like), *rest), lambda r: outer(unread, *rest, r))


def without_roots(cost: Staged) -> Staged:
    """The same cost, with `norm(r) ** 2` and a complex `abs(z) ** 2` written as sums of squares.

    As the user wrote them, they have no derivatives at zero, on which a Newton step can land.
    """
    return Staged(_without_roots(cost.program), cost.constants, cost.literals)


@functools.lru_cache(maxsize=512)
def _without_roots(program: Program) -> Program:
    if program.jaxpr.effects:
        return program
    jaxpr, _ = graphs.expanded(program.jaxpr, (), lambda eqn: eqn.primitive.name == "jit")
    makers = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}

    def simplified(eqn: JaxprEqn) -> JaxprEqn:
        squared = graphs.variables(eqn.invars[:1])
        if not (squared and power_of(eqn) == 2 and (root := makers.get(squared[0]))):
            return eqn
        name, inside = root.primitive.name, root.invars[:1]
        if name == "abs" and graphs.dtype(inside[0]).kind == "c":
            (call,) = jax.make_jaxpr(jax.jit(lambda z: (z * z.conj()).real))(inside[0].aval).eqns
        elif name == "sqrt" and _is_norm(root, makers):
            (call,) = jax.make_jaxpr(jax.jit(lambda x: x * 1))(inside[0].aval).eqns
        else:
            return eqn
        return call.replace(invars=inside, outvars=eqn.outvars)

    eqns = [*map(simplified, jaxpr.eqns)]
    if all(map(operator.is_, eqns, jaxpr.eqns)):
        return program
    return Program(jaxpr.replace(eqns=graphs.needed(eqns, (), jaxpr.outvars)), program.output)


@functools.lru_cache(maxsize=512)
def _split(program: Program, parameters: range) -> tuple[Program, Program] | None:
    """The residuals, and the cost as a function that takes them after its own arguments."""
    # Neither has a derivative in forward mode.
    if calls_out(program.jaxpr) or any(
        eqn.primitive.name == "custom_vjp_call" for eqn in equations(program.jaxpr)
    ):
        return None
    jaxpr, _ = graphs.expanded(
        program.jaxpr, (), lambda eqn: eqn.primitive.name in PLAIN_CALLS, share=True
    )
    varying = graphs.dependents(jaxpr, [jaxpr.invars[i] for i in parameters])
    if not (residuals := _residuals(jaxpr, varying)):
        return None
    inputs = [Var(v.aval) if v in varying else v for v in jaxpr.invars]
    inner = graphs.part(jaxpr, jaxpr.invars, residuals)
    outer = graphs.part(jaxpr, [*inputs, *residuals], jaxpr.outvars[:1])
    return Program(inner, jax.tree.structure(residuals)), Program(outer, jax.tree.structure(0))


def _residuals(jaxpr: Jaxpr, varying: set[Var]) -> list[Var] | None:
    """Goes back from the cost through sums. Every path must end at a square."""
    makers: dict[Any, JaxprEqn] = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}

    def varies(atoms: Any) -> list[Var]:
        return [atom for atom in atoms if isinstance(atom, Var) and atom in varying]

    def is_scaling(eqn: JaxprEqn) -> bool:
        name, constant = eqn.primitive.name, not varies(eqn.invars[1:])
        return (name in _PRODUCTS and len(varies(eqn.invars)) == 1) or (name == "div" and constant)

    def unscaled(v: Var, stop: str = "") -> Var:
        while (eqn := makers.get(v)) and eqn.primitive.name != stop:
            if not (is_scaling(eqn) or eqn.primitive.name in _RELAYOUTS | {"abs", "neg"}):
                break
            (v,) = varies(eqn.invars)
        return v

    found, pending, seen = {}, varies(jaxpr.outvars[:1]), set()
    while pending:
        if (term := pending.pop()) in seen:
            continue
        seen.add(term)
        if (eqn := makers.get(term)) is None:
            return None  # a parameter itself
        name, operands, power = eqn.primitive.name, varies(eqn.invars), power_of(eqn)
        if is_scaling(eqn) or (name in _SUMS and not (name == "sub" and varies(eqn.invars[1:]))):
            pending += operands
        elif power == 2 or (name in _PRODUCTS and len({*map(unscaled, operands)}) == 1):
            is_square = len({*operands}) == 1
            root = makers.get(residual := unscaled(operands[0], "dot_general" * is_square))
            if root and root.primitive.name == "sqrt" and _is_norm(root, makers):
                pending += root.invars
            else:
                found[residual] = None
        else:
            return None
    return [*found]


def _is_norm(root: JaxprEqn, makers: dict[Any, JaxprEqn]) -> bool:
    """Whether a square root is of a sum, so that its square is no one residual's."""
    eqn = makers.get(root.invars[0])
    while eqn and eqn.primitive.name in _RELAYOUTS:
        eqn = makers.get(eqn.invars[0])
    return eqn is not None and eqn.primitive.name in ("reduce_sum", "dot_general")
