"""Proves that a function treats its data row by row, apart from reductions over all the rows.

It compares two traces, on many rows and on few. A value's row axis is the one whose length differs
between them in proportion. An axis of `k` entries for each row has a row's entries side by side.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxgd.core.tracing.graphs import UnsupportedError, dtype, part, shape, unsliced, variables
from jaxgd.core.tracing.jaxprs import CALLS
from jaxgd.core.tracing.staging import structure

ELEMENTWISE = frozenset(
    {"abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh"}
    | {"bitcast_convert_type", "cbrt", "ceil", "clamp", "complex", "conj", "convert_element_type"}
    | {"copy", "cos", "cosh", "digamma", "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2"}
    | {"expm1", "floor", "ge", "gt", "imag", "integer_pow", "is_finite", "le", "lgamma", "log"}
    | {"log1p", "log2", "logistic", "lt", "max", "min", "mul", "name", "ne", "neg", "nextafter"}
    | {"not", "one_minus_square", "or", "pow", "random_clone", "random_fold_in", "random_unwrap"}
    | {"random_wrap", "real", "reduce_precision", "rem", "round", "rsqrt", "select_n", "sign"}
    | {"shift_left", "shift_right_arithmetic", "shift_right_logical", "sin", "sinh", "sqrt"}
    | {"square", "stop_gradient", "sub", "tan", "tanh", "xor"}
)
# These keep each row to itself, wherever its axis goes, or draw anew for each.
_ANY_AXIS = frozenset({"broadcast_in_dim", "transpose", "squeeze", "random_bits", "random_split"})
# These do so unless a parameter of theirs names the row axis.
_ALONG = frozenset(
    {"argmax", "argmin", "concatenate", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"}
    | {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "rev"}
    | {"sort", "split", "top_k", "unstack"}
)
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min", "dot_general": "sum"}


class Operation(NamedTuple):
    """One equation, as each trace has it."""

    many: JaxprEqn
    few: JaxprEqn
    axes: list[int | None]  # the row axis of each operand
    result_axes: list[int | None]
    reduction: str | None = None  # over the rows: "sum", "max" or "min"
    row_index: int | None = None  # for a gather: which part of its index is each row's own number

    @property
    def has_rows(self) -> bool:
        return any(axis is not None for axis in (*self.axes, *self.result_axes))

    @property
    def counts_rows(self) -> bool:
        is_iota = self.many.primitive.name == "iota"
        return is_iota and self.many.params["dimension"] == self.result_axes[0]


def row_axis(many: Any, few: Any, rows: tuple[int, int]) -> int | None:
    """Of two atoms, from the traces on these numbers of rows."""
    long, short = shape(many), shape(few)
    if long == short:
        return None
    differing = [i for i, pair in enumerate(zip(long, short, strict=False)) if pair[0] != pair[1]]
    if len(long) == len(short) and len(differing) == 1:
        each, rest = divmod(long[differing[0]], rows[0])
        if not rest and short[differing[0]] == each * rows[1]:
            return differing[0]
    raise UnsupportedError(f"a value of shape {long}")


def operations(
    many: Jaxpr, few: Jaxpr, rows: tuple[int, int], known: Sequence[Any] = ()
) -> list[Operation]:
    """Raises `UnsupportedError` where there is no proof. `known` are the first inputs' values."""
    if _wiring(many) != _wiring(few):
        raise UnsupportedError("code that depends on the number of rows")
    numbers = _RowNumbers(rows[0], dict(zip(many.invars, known, strict=False)))
    found = []
    for long, short in zip(many.eqns, few.eqns, strict=True):
        sides = (long.invars, short.invars), (long.outvars, short.outvars)
        axes = [[row_axis(*pair, rows) for pair in zip(*side, strict=True)] for side in sides]
        operation = Operation(long, short, axes[0], axes[1])
        found.append(_classified(operation, rows, numbers) if operation.has_rows else operation)
        numbers.follow(operation)
    return found


def _wiring(jaxpr: Jaxpr) -> list[Any]:
    made = (variable for eqn in jaxpr.eqns for variable in eqn.outvars)
    places = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}
    read = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
    wires = [None if isinstance(atom, Literal) else places[atom] for atom in read]
    return [*(eqn.primitive for eqn in jaxpr.eqns), *wires]


def _classified(operation: Operation, rows: tuple[int, int], numbers: "_RowNumbers") -> Operation:
    eqn, name = operation.many, operation.many.primitive.name
    if all(axis is None for axis in operation.result_axes):
        if name in _REDUCTIONS:
            return operation._replace(reduction=_REDUCTIONS[name])
    elif name == "gather" and (own := _own_row_index(operation, numbers)) is not None:
        return operation._replace(row_index=own)
    elif _is_row_wise(operation, rows):
        return operation
    raise UnsupportedError(f"{eqn.primitive.name} across the rows")


def _is_row_wise(operation: Operation, rows: tuple[int, int]) -> bool:
    eqn, _, axes, (out, *_), *_ = operation
    name, params, axis = eqn.primitive.name, eqn.params, axes[0] if axes else None
    if name in ELEMENTWISE | _ANY_AXIS | {"iota", "stack", "dot_general"}:
        return True
    if name in _ALONG:
        named = [params[n] for n in ("axis", "axes", "dimension", "dimensions") if n in params]
        return axis not in np.ravel(named or [len(shape(eqn.invars[0])) - 1])
    if name in CALLS | {"scan", "while", "cond"}:
        return _has_row_wise_bodies(operation, rows)
    if name == "gather":
        return _gathers_within_rows(operation)
    if axis is None or out is None:
        return False
    before, after = shape(eqn.invars[0]), shape(eqn.outvars[0])
    if name == "reshape":
        return not params["dimensions"] and math.prod(before[:axis]) == math.prod(after[:out])
    if name == "conv_general_dilated":
        is_batch = axis == params["dimension_numbers"].lhs_spec[0]
        return is_batch and axes[1] is None and params["batch_group_count"] == 1
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name.startswith("reduce_window"):
        is_one_row = params["window_dimensions"][axis] == 1 and not any(params["padding"][axis])
        return is_one_row and before[axis] == after[axis]
    if name == "dynamic_update_slice":
        return shape(eqn.invars[1])[axis] == before[axis]
    return name in ("slice", "dynamic_slice") and before[axis] == after[axis]


def _has_row_wise_bodies(operation: Operation, rows: tuple[int, int]) -> bool:
    """They run as the trace on few rows has them, so nothing in them may depend on the count."""
    many, few = operation.many, operation.few
    if many.params.get("length") != few.params.get("length") and unsliced(many)[1]:
        return False  # a scan that carries something from row to row
    for long, short in zip(*(jaxprs_in_params(eqn.params) for eqn in (many, few)), strict=True):
        if long.constvars or not _same_literals(long.outvars, short.outvars):
            return False
        for inner in operations(long, short, rows):
            if inner.reduction or inner.counts_rows:
                return False
            if not _same_literals(inner.many.invars, inner.few.invars):
                return False
            if not inner.has_rows and not _same_code(long, inner):
                return False
    return True


def _same_code(within: Jaxpr, operation: Operation) -> bool:
    def key(eqn: JaxprEqn) -> Any:
        alone = part(within.replace(eqns=[eqn]), variables(eqn.invars), eqn.outvars)
        return structure(alone, rules=False)

    return key(operation.many) == key(operation.few)


def _same_literals(many: Sequence[Any], few: Sequence[Any]) -> bool:
    pairs = ((a.val, b.val) for a, b in zip(many, few, strict=True) if isinstance(a, Literal))
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _gathers_within_rows(operation: Operation) -> bool:
    eqn, (table, index) = operation.many, operation.axes
    dimensions, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    if table is None:  # as an embedding does
        return index != len(shape(eqn.invars[1])) - 1
    if table in dimensions.operand_batching_dims:
        return True
    return index is None and sizes[table] == shape(eqn.invars[0])[table]


def _own_row_index(operation: Operation, numbers: "_RowNumbers") -> int | None:
    """For a gather such as `logits[jnp.arange(n), labels]`."""
    eqn, (table, index) = operation.many, operation.axes
    indexed = eqn.params["dimension_numbers"].start_index_map
    if (
        index is None
        or table is None
        or table not in indexed
        or shape(eqn.invars[0])[table] != numbers.rows
    ):
        return None
    place = indexed.index(table)
    is_one_row = eqn.params["slice_sizes"][table] == 1
    return place if is_one_row and place in numbers.places(eqn.invars[1], index) else None


class _RowNumbers:
    """Follows the values whose entries equal the number of their row."""

    def __init__(self, rows: int, known: dict[Any, Any]) -> None:
        self.rows, self.known = rows, known
        self.whole: set[Any] = set()
        self.negative: set[Any] = set()  # tests of whether those are below zero, and so false
        self.columns: dict[Any, list[int]] = {}  # the places on the last axis, if only some

    def holds(self, atom: Any, axis: int | None) -> bool:
        if axis is None or shape(atom)[axis] != self.rows:
            return False
        if (value := self._value(atom)) is not None:
            return bool((np.moveaxis(value, axis, -1) == np.arange(self.rows)).all())
        return atom in self.whole

    def _value(self, atom: Any) -> np.ndarray | None:
        value = np.asarray(atom.val) if isinstance(atom, Literal) else self.known.get(atom)
        return value if isinstance(value, np.ndarray) else None

    def places(self, atom: Any, axis: int) -> Sequence[int]:
        if self.holds(atom, axis):
            return range(shape(atom)[-1])
        return () if isinstance(atom, Literal) else self.columns.get(atom, ())

    def follow(self, operation: Operation) -> None:
        eqn, _, axes, (out, *_), *_ = operation
        name, result = eqn.primitive.name, eqn.outvars[0]
        if out is None or (dtype(result) not in (np.int32, np.int64) and name != "lt"):
            return
        held = [self.holds(*pair) for pair in zip(eqn.invars, axes, strict=True)]
        if operation.counts_rows or (
            name in ("broadcast_in_dim", "reshape", "convert_element_type") and held[0]
        ):
            self.whole.add(result)
        elif name == "lt" and held[0] and isinstance(eqn.invars[1], Literal):
            self.negative.update([result] * (not np.any(eqn.invars[1].val)))
        elif name == "select_n" and held[1]:
            test = self._value(eqn.invars[0])
            is_false = eqn.invars[0] in self.negative if test is None else not test.any()
            self.whole.update([result] * is_false)
        elif name == "concatenate" and shape(result)[eqn.params["dimension"] :] == (len(held),):
            self.columns[result] = [i for i, holds in enumerate(held) if holds]
