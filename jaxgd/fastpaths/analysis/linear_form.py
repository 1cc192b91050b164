"""Proves from its jaxpr that a cost is a linear model's, and splits it around the sum over rows.

The form is `after(Σ row(X @ w, columns, scalars))`. `row` is elementwise. X and the columns, such
as y, are data. `w`, the scalars (an intercept is one) and `after` (the mean and the penalty) may
be any functions of the parameters and the settings.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxgd.core.tracing import graphs
from jaxgd.core.tracing.graphs import UnsupportedError, count, dtype, is_vector, part, shape
from jaxgd.core.tracing.jaxprs import CALLS, PLAIN_CALLS
from jaxgd.core.tracing.staging import Program, Staged
from jaxgd.fastpaths.analysis.elementwise import DTYPES, evaluate, is_elementwise


@dataclass(frozen=True, eq=False)
class Row:
    """One row's share of the sum, and of its derivatives."""

    jaxpr: Jaxpr
    learned: tuple[int, ...]  # the scalars that depend on the parameters

    def __call__(self, z: Any, columns: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        """The derivative in z, the loss, and the derivative in each learned scalar."""
        # A scalar's derivative is linear in sums over the rows, so each row has a share in it.
        return evaluate(self.jaxpr, [z, *columns, *scalars], lambda _, summands: summands)

    @functools.cached_property
    def lossless(self) -> "Row":
        """The same derivatives, with NaN for a loss that then takes no time."""
        slope, loss, *others = self.jaxpr.outvars
        nan = jax.make_jaxpr(lambda: dtype(loss).type("nan"))().jaxpr.outvars[0]
        return Row(part(self.jaxpr, self.jaxpr.invars, [slope, nan, *others]), self.learned)


class Sums(NamedTuple):
    gradient: jax.Array  # in w
    others: jax.Array  # the loss, then its derivative in each learned scalar


@dataclass(frozen=True, eq=False)
class LinearForm:
    position: int  # where X is among the inputs of the cost's jaxpr
    before: Program  # the cost's arguments -> (w, columns, scalars)
    row: Row
    after: Program  # the cost's arguments, then the sum -> the cost's result

    @property
    def shape(self) -> tuple[int, ...]:
        """That of X."""
        return shape(self.before.jaxpr.invars[self.position])

    def matrix(self, cost: Staged, *args: Any) -> Any:
        """X, which is one of the cost's arguments or an array that it closes over."""
        if self.position < cost.first_argument:
            return cost.constants[self.position]
        return jax.tree.leaves(args)[self.position - cost.first_argument]

    def __call__(self, cost: Staged, sums: Callable[..., Sums], *args: Any) -> Any:
        """`cost(*args)`, differentiable once. `sums(w, columns, scalars)` goes over the rows."""
        w, columns, scalars = dataclasses.replace(cost, program=self.before)(*args)
        columns = [column.ravel() for column in columns]
        scalars = [scalar.reshape(()) for scalar in scalars]
        fixed = jax.lax.stop_gradient((w.ravel(), columns, scalars))
        learned = [scalars[i] for i in self.row.learned]
        total = _with_derivatives(sums(*fixed), w.ravel(), learned)
        return dataclasses.replace(cost, program=self.after)(*args, total)


@jax.custom_jvp
def _with_derivatives(sums: Sums, w: jax.Array, learned: list[jax.Array]) -> jax.Array:
    return sums.others[0]


@_with_derivatives.defjvp
def _with_derivatives_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (gradient, (total, *slopes)), (_, along, moves) = primals[0], tangents
    rest = sum(slope * move for slope, move in zip(slopes, moves, strict=True))
    return total, jnp.sum(gradient * along) + rest


def recognise(program: Program, parameters: range, settings: int) -> LinearForm:
    """Both count the jaxpr's inputs. From `settings` on, they may differ between lanes."""
    jaxpr = graphs.inlined(program.jaxpr, PLAIN_CALLS)
    inputs, value = list(jaxpr.invars), part(jaxpr, jaxpr.invars, jaxpr.outvars[:1])
    learned = graphs.dependents(value, [inputs[i] for i in parameters])
    varying = learned | graphs.dependents(value, inputs[settings:])

    X, w, z = _only(_product(eqn, learned, set(inputs) - varying) for eqn in value.eqns)
    predicted = graphs.dependents(value, [z])
    losses, total = _only(_sum(eqn, predicted, count(z)) for eqn in value.eqns)
    if z in _made(part(value, [*inputs, total], value.outvars)):
        raise UnsupportedError("the predictions are used outside the sum")

    edge = [v for v in [*inputs, *_made(value)] if count(v) == 1 or v not in varying]
    rows = part(value, [z, *edge], [losses])
    taken = [v for v in graphs.operands(rows.eqns) if v is not z]
    columns, scalars = ([v for v in taken if (count(v) > 1) == wide] for wide in (True, False))
    if any(v in varying or not is_vector(v) or count(v) != count(z) for v in columns):
        raise UnsupportedError("the rows take more from the parameters than one product")
    if not predicted.isdisjoint(scalars) or any(dtype(v) not in DTYPES for v in taken):
        raise UnsupportedError("the rows take a value that a kernel cannot")
    moving = [i for i, v in enumerate(scalars) if v in learned and dtype(v).kind == "f"]
    if any(dtype(v) != dtype(z) for v in (X, w, total)):
        raise UnsupportedError("the rows are not all in one precision")
    row = _row(part(rows, [z, *columns, *scalars], [losses]), len(columns), tuple(moving))

    ahead = jax.tree.flatten((w, columns, scalars))
    before = Program(part(jaxpr, inputs, ahead[0]), ahead[1])
    after = Program(part(jaxpr, [*inputs, total], jaxpr.outvars), program.output)
    return LinearForm(inputs.index(X), before, row, after)


def _made(jaxpr: Jaxpr) -> list[Var]:
    return [variable for eqn in jaxpr.eqns for variable in eqn.outvars]


def _only(candidates: Any) -> Any:
    found = [candidate for candidate in candidates if candidate]
    if len(found) != 1:
        raise UnsupportedError("not just one product with the data, and one sum over its rows")
    return found[0]


def _product(eqn: JaxprEqn, learned: set[Var], data: set[Var]) -> tuple[Any, Any, Any] | None:
    """X, w and their product, if that is what the operation computes."""
    if eqn.primitive.name != "dot_general" or not all(isinstance(v, Var) for v in eqn.invars):
        return None
    summed, batched = eqn.params["dimension_numbers"]
    if batched[0] or dtype(eqn.outvars[0]) != np.float32:
        return None
    for X, w, axes in zip(eqn.invars, eqn.invars[::-1], summed, strict=True):
        if X in data and w in learned and tuple(axes) == (1,) and shape(X)[1:] == (count(w),):
            return X, w, eqn.outvars[0]
    return None


def _sum(eqn: JaxprEqn, predicted: set[Var], rows: int) -> tuple[Any, Any] | None:
    if eqn.primitive.name != "reduce_sum" or eqn.outvars[0] not in predicted:
        return None
    losses, total = eqn.invars[0], eqn.outvars[0]
    whole = count(losses) == rows and not shape(total)
    return (losses, total) if whole else None


def _row(rows: Jaxpr, width: int, learned: tuple[int, ...]) -> Row:
    """Differentiates the losses, a function of z, `width` columns and the scalars."""
    # A custom backward rule need not be linear, so it cannot be applied before the mean is known.
    if not all(map(is_elementwise, graphs.inlined(rows, CALLS - {"custom_vjp_call"}).eqns)):
        raise UnsupportedError("a row's loss is not elementwise")
    losses = graphs.as_function(rows)
    places = [0, *(1 + width + i for i in learned)]

    def with_slopes(*inputs: Any) -> Any:
        def of(moved: dict[int, Any]) -> Any:
            return losses(*(moved.get(i, given) for i, given in enumerate(inputs)))[0]

        loss, back = jax.vjp(of, {i: inputs[i] for i in places})
        slope, *others = jax.tree.leaves(back(jnp.ones_like(loss)))
        return slope, loss, *others

    traced = jax.make_jaxpr(with_slopes)(*(variable.aval for variable in rows.invars))
    jaxpr = graphs.inlined(traced.jaxpr, CALLS)
    slope = part(jaxpr, jaxpr.invars, jaxpr.outvars[:1])
    rest = [eqn for eqn in jaxpr.eqns if eqn.primitive.name != "reduce_sum"]
    if traced.consts or not all(map(is_elementwise, [*slope.eqns, *rest])):
        raise UnsupportedError("the derivative of a row's loss is not elementwise")
    return Row(jaxpr, learned)
