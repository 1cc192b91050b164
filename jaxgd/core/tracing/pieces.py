"""Evaluates a staged function a few rows at a time, where `rows.py` proves that exact."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxgd.core.keys import is_key
from jaxgd.core.tracing.graphs import UnsupportedError, as_function, expanded, part, shape
from jaxgd.core.tracing.jaxprs import PLAIN_CALLS
from jaxgd.core.tracing.rows import ELEMENTWISE, Operation, operations, row_axis
from jaxgd.core.tracing.staging import Staged

Arguments = Callable[[jax.Array], Any]
"""From the numbers of some rows to the function's arguments, with only those rows of the data."""


class Pieces:
    """From a function's traces on all the rows and on a piece. It gives the scalar results.

    Every number in the function is that of the first trace, so that a mean divides by all the
    rows. A reduction that needs the result of another, as a variance does, takes a further pass.
    """

    def __init__(self, many: Staged, few: Staged, rows: tuple[int, int]) -> None:
        """Raises `UnsupportedError` if it cannot be done exactly."""
        self.rows, self.result = rows, many.result
        try:
            self._prove(many, few, PLAIN_CALLS)
        except UnsupportedError:  # as in `logsumexp`, a derivative rule may hide a reduction
            self._prove(many, few, PLAIN_CALLS | {"custom_jvp_call"})

    def _prove(self, many: Staged, few: Staged, calls: frozenset[str]) -> None:
        (self.jaxpr, self.constants), (short, _) = _flat(many, calls), _flat(few, calls)
        rows = self.rows
        if len(self.jaxpr.invars) != len(short.invars):
            raise UnsupportedError("code that depends on the number of rows")
        self.operations = operations(self.jaxpr, short, rows, self.constants)
        inputs = zip(self.jaxpr.invars[: len(self.constants)], short.invars, strict=False)
        self.constant_axes = [row_axis(*pair, rows) for pair in inputs]

    @property
    def is_one_sum(self) -> bool:
        """Whether the rows only add up, in one pass, and a row's term ignores its place."""
        reads_place = any(axis is not None for axis in self.constant_axes)
        for operation in self.operations:
            axes = zip(operation.many.invars, operation.axes, strict=True)
            reads_place |= any(isinstance(x, Literal) and axis is not None for x, axis in axes)
            reads_place |= operation.counts_rows
        only_sums = {operation.reduction for operation in self.operations} <= {None, "sum"}
        return only_sums and len(self._passes()) <= 1 and not reads_place

    def __call__(self, arguments: Arguments) -> Any:
        """Results that are not scalars are None."""
        count, totals = -(-self.rows[0] // self.rows[1]), {}
        for due in self._passes():
            wanted = [operation.many.outvars[0] for operation in due]
            piece = functools.partial(self._evaluate, arguments, dict(totals), wanted)
            partials = lax.map(jax.checkpoint(piece), jnp.arange(count, dtype=jnp.int32))  # pyright: ignore
            for operation, variable, partial in zip(due, wanted, partials, strict=True):
                total = getattr(jnp, str(operation.reduction))(partial, axis=0)
                totals[variable] = total.astype(partial.dtype)
        scalars = iter(self._evaluate(arguments, totals, self.jaxpr.outvars, jnp.int32(0)))
        return jax.tree.map(lambda like: None if like.shape else next(scalars), self.result)

    def _passes(self) -> list[list[Operation]]:
        after: dict[Any, int] = {}  # how many passes each value waits for
        passes: dict[int, list[Operation]] = {}
        for operation in self.operations:
            operands = (atom for atom in operation.many.invars if isinstance(atom, Var))
            waits = max((after.get(atom, 0) for atom in operands), default=0)
            if operation.reduction:
                passes.setdefault(waits, []).append(operation)
            after |= dict.fromkeys(operation.many.outvars, waits + bool(operation.reduction))
        return [passes[number] for number in sorted(passes)]

    def _evaluate(self, arguments: Arguments, totals: Any, wanted: Any, piece: Any) -> list[Any]:
        """The `wanted` values on one piece. The last piece overlaps the one before."""
        rows, size = self.rows
        first = jnp.minimum(piece * size, rows - size)

        def sliced(value: Any, axis: int | None) -> Any:
            if axis is None:
                return value
            each = value.shape[axis] // rows
            return lax.dynamic_slice_in_dim(value, first * each, size * each, axis)

        given = jax.tree.leaves(arguments(first + jnp.arange(size, dtype=jnp.int32)))
        inputs = [*map(sliced, self.constants, self.constant_axes), *given]
        values = dict(zip(self.jaxpr.invars, inputs, strict=True)) | totals

        def read(atom: Any, axis: int | None = None) -> Any:
            if isinstance(atom, Literal):
                return sliced(jnp.asarray(atom.val, atom.aval.dtype), axis)  # pyright: ignore
            return values[atom]

        needed = {*map(id, part(self.jaxpr, [*self.jaxpr.invars, *totals], wanted).eqns)}
        for operation in (each for each in self.operations if id(each.many) in needed):
            operands = [*map(read, operation.many.invars, operation.axes)]
            results = _on_piece(self.jaxpr, operation, operands, piece, first, size)
            values.update(zip(operation.many.outvars, results, strict=True))
        return [*map(read, wanted)]


def _flat(staged: Staged, calls: frozenset[str]) -> tuple[Jaxpr, list[Any]]:
    """Without these calls, or what only results other than scalars need. And its leading inputs."""
    jaxpr, hoisted = expanded(staged.program.jaxpr, (), lambda eqn: eqn.primitive.name in calls)
    scalars = [scalar for vector in staged.literals for scalar in vector]
    outputs = [atom for atom in jaxpr.outvars if not shape(atom)]
    return part(jaxpr, jaxpr.invars, outputs), [*hoisted, *staged.constants, *scalars]


def _on_piece(
    within: Jaxpr, operation: Operation, operands: list[Any], piece: Any, first: Any, size: int
) -> list[Any]:
    name, out = operation.many.primitive.name, operation.result_axes[0]
    if not operation.has_rows or name in ELEMENTWISE:
        eqn = operation.few if operation.has_rows else operation.many
        return _bind(within, eqn.replace(params=operation.many.params), operands)
    pairs = [*zip(operands, operation.axes, strict=True)]
    if operation.reduction:
        operands = [_masked(x, axis, piece * size - first, size, operation) for x, axis in pairs]
    else:  # each piece draws its own random numbers
        operands = [_folded(x, piece) if is_key(x) and axis is None else x for x, axis in pairs]
    if operation.row_index is not None:
        operands[1] = operands[1].at[..., operation.row_index].add(-first)
    results = _bind(within, operation.few, operands)
    if operation.counts_rows:
        return [results[0] + (first * (results[0].shape[out] // size)).astype(results[0].dtype)]
    return results


def _masked(x: Any, axis: int | None, seen: Any, size: int, operation: Operation) -> Any:
    """Without the rows that the piece before has had. They change no maximum or minimum."""
    if axis is None or operation.reduction != "sum":
        return x
    place = lax.broadcasted_iota(np.int32, x.shape, axis)
    return lax.select(place >= seen * (x.shape[axis] // size), x, jnp.zeros_like(x))


def _folded(keys: Any, piece: Any) -> Any:
    return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), piece).reshape(keys.shape)


def _bind(within: Jaxpr, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    inputs: list[Any] = [Var(atom.aval) for atom in eqn.invars]
    alone = within.replace(eqns=[eqn.replace(invars=inputs)])
    return as_function(part(alone, inputs, eqn.outvars))(*operands)
