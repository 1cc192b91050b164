from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxgd.core.arrays import as_array, column_names, first_non_finite, is_table

frames = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def test_arrays_pass_through_without_a_copy():
    for array in np.arange(3), jnp.arange(3), np.ones(3, jnp.bfloat16):
        assert as_array(array, "X") is array
        assert not is_table(array)


@frames
def test_large_integers_lose_nothing(library):
    values = [2**60 + 1, 2**60 + 2]
    assert as_array(values, "X").tolist() == values
    assert as_array(library.Series(values), "X").tolist() == values
    assert as_array(library.DataFrame({"t": values}), "X")[:, 0].tolist() == values


@frames
def test_mixed_columns_become_floats_and_nulls_become_nan(library):
    frame = library.DataFrame(
        {"a": [1, None], "b": [True, False], "c": [None, True], "d": [Decimal("0.5"), None]}
    )
    assert is_table(frame)
    assert column_names(frame) == ("a", "b", "c", "d")
    expected = [[1, 1, np.nan, 0.5], [np.nan, 0, 1, np.nan]]
    np.testing.assert_array_equal(as_array(frame, "X"), np.array(expected), strict=True)


@pytest.mark.parametrize(
    "value",
    [
        [1, None],
        np.ma.masked_equal([1, -999], -999),
        pd.Series([1, None], dtype="Int64"),
        pd.Series([True, None], dtype="boolean"),
        pd.Series([1, pd.NA], dtype=object),
        pd.DataFrame({"a": [1, None]}, dtype="Float64"),
        pd.DataFrame({"a": [1, None]}, dtype="double[pyarrow]"),
    ],
)
def test_every_spelling_of_missing_becomes_nan(value):
    np.testing.assert_array_equal(as_array(value, "y").ravel(), np.array([1, np.nan]), strict=True)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pd.DataFrame({"a": [1], "city": ["Oslo"]}), "Column 'city' of X must hold numbers"),
        (pl.DataFrame({"a": [1], "city": ["Oslo"]}), "Column 'city' of X must hold numbers"),
        (pd.DataFrame({"a": [1, "n/a"]}), "Column 'a' of X .* 'n/a' at row 1"),
        (pl.LazyFrame({"a": [1]}), "collect"),
        ([[1, 2], [3, "four"]], "X must hold numbers, but has 'four' at row 1, column 1"),
        ([[1, 2], [3]], "rows of X differ in length"),
        (np.array([1], "timedelta64[s]"), "X must hold numbers"),
    ],
)
def test_what_is_not_numeric_is_refused_by_name(value, message):
    with pytest.raises(ValueError, match=message):
        as_array(value, "X")


@pytest.mark.parametrize("xp", [np, jnp])
def test_first_non_finite(xp):
    assert first_non_finite(xp.array([[1, 2], [3, np.inf], [np.nan, 0]])) == (1, 1)
    assert first_non_finite(xp.array(np.nan)) == ()
    assert first_non_finite(xp.arange(3)) is None
