"""Reads `over` into a value of each axis for each lane."""

import math
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from jaxgd.core.arrays import is_table

MOST_LANES = 10**8
_ALWAYS_FLOAT = ("learning_rate", "l1")
_NEVER_ABSENT = {"optimizer", "seed", "steps", "epochs", "batch_size"}


class Grid(NamedTuple):
    settings: dict[str, np.ndarray]  # a value for each lane
    shape: tuple[int, ...]  # one length for each axis; a list of exact points is one axis
    cost_axes: tuple[str, ...] = ()  # that go to the cost
    start_axes: tuple[str, ...] = ()  # that go to the start function
    each_axes: tuple[str, ...] = ()  # that count the entries of `each`

    @property
    def averaged(self) -> tuple[str, ...]:
        """The axes over which a setting is ranked by its mean."""
        return "seed", *(name for name in self.each_axes if name in self.varied_cost_axes)

    @property
    def varied_cost_axes(self) -> tuple[str, ...]:
        """Those along which the cost itself changes, so that its values cannot be compared."""
        names = (name for name in self.cost_axes if name != "seed")  # which is averaged over
        return tuple(name for name in names if classes([self.settings[name]], self.lanes).any())

    @property
    def lanes(self) -> int:
        return math.prod(self.shape)


def read(rates: Any, over: Any, each: Mapping[str, int]) -> Grid:
    """The product of any learning rates, the axes of `over` and `each`. The last varies fastest."""
    axes = [rates, *(over.values() if isinstance(over, Mapping) else ())]
    _check_size(tuple(map(_length, (axis for axis in axes if isinstance(axis, Iterable)))))
    factors = [] if rates is None else [{"learning_rate": column_of("learning_rate", rates)}]
    if isinstance(over, Mapping):
        factors += [{name: column_of(name, values)} for name, values in over.items()]
    elif over is not None:
        factors.append(_points(over))
    factors += [{name: np.arange(length)} for name, length in each.items()]
    names = [name for factor in factors for name in factor]
    if not names or not all(factors):
        raise ValueError(
            "There is nothing to sweep: pass several learning rates, over={...}, or an argument "
            "marked with jaxgd.each."
        )
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{twice} is given twice, as an argument and in over: keep one.")
    shape = tuple(len(next(iter(factor.values()))) for factor in factors)
    _check_size(shape)
    indices = np.unravel_index(np.arange(math.prod(shape)), shape)
    pairs = zip(factors, indices, strict=True)
    return Grid({name: v[i] for factor, i in pairs for name, v in factor.items()}, shape)


def _length(axis: Any) -> int:
    """Without reading it. It is 1 for an iterator, and for what is no axis at all."""
    if isinstance(axis, range):  # whose len overflows
        return max(0, -((axis.start - axis.stop) // axis.step))
    return len(axis) if isinstance(axis, Sized) and getattr(axis, "ndim", 1) else 1


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_LANES:
        raise ValueError(
            f"The grid {shape} has {math.prod(shape):,} lanes, and the limit is {MOST_LANES:,}. "
            "Make it coarser, or pass a sample of exact points."
        )


def _points(over: Any) -> dict[str, np.ndarray]:
    """Points that name their optimizers may differ in their other names."""
    if is_table(over):
        import narwhals as nw

        table = nw.from_native(over, eager_only=True)
        nulls = {name: table[name].is_null().to_list() for name in table.columns}
        columns = table.to_dict(as_series=False)
        if "optimizer" in columns:
            pairs = {name: zip(own, nulls[name], strict=True) for name, own in columns.items()}
            columns = {n: [np.nan if null else v for v, null in own] for n, own in pairs.items()}
    elif isinstance(over, Sequence) and all(isinstance(point, Mapping) for point in over):
        for i, point in enumerate(over):
            if point.keys() != over[0].keys() and "optimizer" not in point.keys() & over[0].keys():
                raise ValueError(
                    f"Point {i} of over has {list(point)}, but point 0 has {list(over[0])}: "
                    'give every point the same names, or its own "optimizer".'
                )
        names = dict.fromkeys(name for point in over for name in point)
        columns = {name: [point.get(name, np.nan) for point in over] for name in names}
    else:
        raise TypeError(
            "over is a dict of axes for a grid, or a list of dicts or a data frame for exact "
            f"points, not {over!r:.60}."
        )
    free = columns.keys() - _NEVER_ABSENT if "optimizer" in columns else ()
    for name in columns.keys() & _NEVER_ABSENT:
        if any(map(is_absent, columns[name])):
            raise ValueError(f"Some points of over have no {name}: give it to all, or to none.")
    return {n: (with_gaps if n in free else column_of)(n, own) for n, own in columns.items()}


def is_absent(value: Any) -> bool:
    """NaN stands for a keyword that a lane's optimizer does not have."""
    return isinstance(value, float | np.floating) and value != value


def absent(column: np.ndarray) -> np.ndarray:
    return column != column if column.dtype != object else np.array([*map(is_absent, column)], bool)


def with_gaps(name: str, values: Sequence[Any]) -> np.ndarray:
    """As `column_of`, where some of the values may be absent."""
    given = np.array([not is_absent(value) for value in values])
    if given.all() or not given.any():
        return column_of(name, values) if given.all() else np.full(len(values), np.nan)
    own = column_of(name, [value for value in values if not is_absent(value)])
    column = np.full(len(values), np.nan, float if own.dtype.kind == "f" else object)
    column[given] = own
    return column


def column_of(name: str, values: Any) -> np.ndarray:
    """Numbers as a numeric array, and anything else as an array of objects."""
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values)):
        raise TypeError("sweep cannot run inside a JAX transformation: use jax.vmap on minimize.")
    if isinstance(values, np.ndarray | jax.Array) and values.ndim == 1:
        column = np.asarray(values)
    elif isinstance(values, range):
        column = np.arange(values.start, values.stop, values.step)
    elif is_distribution(values):
        raise TypeError(
            f"The axis {name!r} is a distribution. Draw from it with over=jaxgd.sample(...), or "
            "search it with jaxgd.tune."
        )
    elif (
        isinstance(values, Iterable) and not isinstance(values, str) and getattr(values, "ndim", 1)
    ):
        items = [v.item() if getattr(v, "shape", None) == () else v for v in values]
        flags = {isinstance(item, bool) for item in items}
        numeric = len(flags) == 1 and all(isinstance(item, numbers.Real) for item in items)
        column = np.array(items) if numeric else np.fromiter(items, object, len(items))
    else:
        raise TypeError(f"The axis {name!r} must be a list of values, not {values!r:.60}.")
    if not len(column):
        raise ValueError(f"The axis {name!r} is empty: give it at least one value.")
    if column.dtype.kind == "f" and np.isnan(column).any():
        raise ValueError(f"The axis {name!r} holds NaN: give it numbers only.")
    return column.astype(float) if name in _ALWAYS_FLOAT and column.dtype.kind in "iu" else column


def is_distribution(value: Any) -> bool:
    """One of SciPy's, frozen or of its newer kind."""
    return hasattr(value, "cdf") and (hasattr(value, "ppf") or hasattr(value, "icdf"))


def plain(value: Any) -> Any:
    """An entry of a column, as the Python value that the user wrote."""
    return value.item() if isinstance(value, np.generic) else value


def classes(columns: Iterable[np.ndarray], lanes: int) -> np.ndarray:
    """Numbers the lanes from zero, so that those equal in every column share a number."""
    combined = np.zeros(lanes, int)
    for column in columns:
        if column.dtype == object:
            seen: dict[Any, int] = {}
            column = np.array([seen.setdefault(_identity(v), len(seen)) for v in column])
        codes = np.unique(column, return_inverse=True)[1]
        combined = np.unique(combined * (codes.max(initial=0) + 1) + codes, return_inverse=True)[1]
    return combined


def _identity(value: Any) -> Hashable:
    if is_absent(value):
        return None
    try:
        return type(value), hash(value), value
    except TypeError:
        return id(value)


def members(numbers: np.ndarray) -> list[np.ndarray]:
    """The lanes of each class."""
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
