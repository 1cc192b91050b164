"""Turns what users call data into numeric arrays."""

import numbers
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_PLAIN = (np.ndarray, np.generic, jax.Array, list, tuple, dict, int, float, type(None))


def is_table(value: Any) -> bool:
    """Whether `value` is a data frame or a series."""
    if isinstance(value, _PLAIN):
        return False
    import narwhals as nw

    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    return isinstance(wrapped, nw.DataFrame | nw.LazyFrame | nw.Series)


def column_names(value: Any) -> tuple[str, ...] | None:
    """The columns of a data frame, and None for anything else."""
    if not is_table(value):
        return None
    import narwhals as nw

    table = nw.from_native(value, allow_series=True)
    return tuple(map(str, table.columns)) if isinstance(table, nw.DataFrame) else None


def row_labels(value: Any) -> tuple[str, ...] | None:
    """The labels of a pandas series, which may be a row of a frame, and None for anything else."""
    if not is_table(value) or column_names(value) is not None:
        return None
    import narwhals as nw

    index = nw.maybe_get_index(nw.from_native(value, allow_series=True))
    return None if index is None else tuple(map(str, index))


def select_columns(value: Any, places: list[int]) -> Any:
    """Of a frame, or the entries of a series."""
    import narwhals as nw

    table: Any = nw.from_native(value, allow_series=True)
    return (table[places] if isinstance(table, nw.Series) else table[:, places]).to_native()


def numeric_columns(value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Those of a frame or a series, each with the subscript that selects it."""
    if not is_table(value):
        return
    import narwhals as nw

    table = nw.from_native(value, allow_series=True)
    if isinstance(table, nw.Series) and table.dtype.is_numeric():
        yield "", _from_series(table, "")
    elif isinstance(table, nw.DataFrame):
        numeric = (column for column in table.iter_columns() if column.dtype.is_numeric())
        yield from ((f"[{column.name!r}]", _from_series(column, "")) for column in numeric)


def as_array(value: Any, name: str) -> Any:
    """`value` as a numeric NumPy array, with NaN for what is missing. JAX arrays pass through."""
    if isinstance(value, jax.Array):
        return value
    if is_table(value):
        return _from_table(value, name)
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, as_array(value.data, name))
    if isinstance(value, list | tuple) and any(isinstance(v, jax.Array) for v in value[:64]):
        return jax.numpy.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"The rows of {name} differ in length: give every row the same number of values."
        ) from error
    if array.dtype.kind in "biufc" or jax.numpy.issubdtype(array.dtype, jax.numpy.floating):
        return array
    # One string in a list turns every number beside it into text, so look at the originals.
    return _from_objects(np.asarray(value, object) if array.dtype.kind in "US" else array, name)


def first_non_finite(array: Any) -> tuple[int, ...] | None:
    """The index of the first NaN or infinity, in row order, or None."""
    xp: Any = jax.numpy if isinstance(array, jax.Array) else np
    finite = xp.isfinite(array)
    if finite.all():
        return None
    return tuple(int(i) for i in np.unravel_index(int(finite.argmin()), finite.shape))


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    for index, entry in np.ndenumerate(array):
        is_number = isinstance(entry, numbers.Number | np.bool_) and array.dtype.kind == "O"
        if entry is not None and not is_number:
            axes = zip(("row", "column"), index, strict=False)
            place = ", ".join(f"{axis} {i}" for axis, i in axes)
            raise ValueError(
                f"{name} must hold numbers, but has {entry!r:.60}{place and ' at '}{place}: "
                "convert it to a number or leave it out."
            )
    return array.astype(np.float64)


def _from_table(value: Any, name: str) -> np.ndarray:
    import narwhals as nw

    table = nw.from_native(value, allow_series=True)
    if isinstance(table, nw.LazyFrame):
        raise ValueError(f"{name} is a lazy frame: collect it first.")
    if isinstance(table, nw.Series):
        return _from_series(table, name)
    if set(table.schema.dtypes()) in ({nw.Float64()}, {nw.Float32()}):
        matrix = table.to_numpy()  # often without a copy
        if matrix.dtype != object:  # as it is of pandas's nullable and Arrow columns
            return matrix
    columns = [_from_series(c, f"Column {c.name!r} of {name}") for c in table.iter_columns()]
    return np.stack(columns).T if columns else np.empty(table.shape)


def _from_series(series: Any, name: str) -> np.ndarray:
    import narwhals as nw

    if series.dtype == nw.Object:
        entries = series.to_numpy().copy()
        entries[series.is_null().to_numpy()] = None
        return _from_objects(entries, name)
    if not (series.dtype.is_numeric() or series.dtype == nw.Boolean):
        raise ValueError(
            f"{name} must hold numbers, but its type is {series.dtype}: "
            "convert it to numbers or leave it out."
        )
    if series.null_count() or series.dtype in (nw.Decimal, nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    return series.to_numpy()
