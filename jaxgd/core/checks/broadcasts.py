"""Catches `(n,) - (n, 1)`, which JAX turns into an n×n array without a word."""

import functools
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxgd.core.tracing.graphs import shape
from jaxgd.core.tracing.jaxprs import propagate
from jaxgd.core.tracing.staging import Program

_BINARY = frozenset({"add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"})


class _Origin(NamedTuple):
    varies: bool = False  # it depends on the parameters
    parameter: bool = False  # it is a parameter itself, such as a bias
    expanded: bool = False  # the cost made it from a vector, by adding an axis


@functools.lru_cache(maxsize=512)
def refuse_accidental_broadcast(program: Program, parameters: range) -> None:
    """Raises where a vector meets a column that the cost did not itself make with `[:, None]`."""
    count = len(program.jaxpr.invars)
    inputs = [_Origin(i in parameters, i in parameters) for i in range(count)]
    propagate(program.jaxpr, inputs, _origin, _Origin())


def _origin(eqn: JaxprEqn, operands: list[_Origin]) -> _Origin:
    varies = any(operand.varies for operand in operands)
    shapes = [shape(atom) for atom in eqn.invars]
    result = shape(eqn.outvars[0]) if eqn.outvars else ()
    if eqn.primitive.name in ("broadcast_in_dim", "reshape") and len(shapes[0]) == 1:
        return operands[0]._replace(expanded=True)
    if eqn.primitive.name in _BINARY and len(result) == 2 and result[0] > 1:
        n = result[0]
        by_shape = dict(zip(shapes, operands, strict=True))
        row, column = by_shape.get((1, n)), by_shape.get((n, 1))
        if row and column and row.expanded and not column.expanded and not row.parameter and varies:
            raise ValueError(
                f"The cost combines shapes ({n},) and ({n}, 1), which broadcast to ({n}, {n}). "
                "Give both the same shape, with .ravel() for example. If you do mean every pair, "
                "make the column inside the cost, from a JAX vector: jnp.asarray(v)[:, None]."
            )
    same = [operand for operand, size in zip(operands, shapes, strict=True) if size == result]
    return _Origin(varies, expanded=any(operand.expanded for operand in same))
