import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from jaxgd.linalg import ridge, ridge_cv, ridge_path, summarize
from tests.linalg.references import table

X, y = table(6, 2)
FITS = {
    "ridge": lambda X, y, **options: ridge(X, y, 1, intercept=True, **options),
    "path": lambda X, y, **options: ridge_path(X, y, [1], **options),
    "leave-one-out": ridge_cv,
    "folds": lambda X, y, **options: ridge_cv(X, y, folds=2, **options),
    "summary": lambda X, y, **options: summarize(X, y, **options).ridge(1),
}


def spoiled(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoiled(X, (4, 1), np.nan)}, "X has NaN or infinity at row 4, column 1"),
        ({"X": spoiled(X, (0, 0), np.inf)}, "X has NaN or infinity at row 0, column 0"),
        ({"X": jnp.asarray(spoiled(X, (4, 1), -np.inf))}, "row 4, column 1"),
        ({"X": scipy.sparse.csr_array(spoiled(X, (4, 1), np.inf))}, "row 4, column 1"),
        ({"X": pd.DataFrame(spoiled(X, (4, 1), np.nan), columns=["a", "b"])}, r"1 \('b'\)"),
        ({"X": spoiled(np.ones((6, 9)), (2, 8), np.inf)}, "row 2, column 8"),
        ({"X": spoiled(X, (4, 1), np.nan), "weights": [1, 1, 1, 1, 0, 1]}, "row 4, column 1"),
        ({"y": spoiled(y, 3, np.inf)}, "y has NaN or infinity at row 3:"),
        ({"y": spoiled(X, (3, 1), np.nan)}, "y has NaN or infinity at row 3, column 1"),
        ({"weights": [1, 1, np.nan, 1, 1, 1]}, "weights is NaN or infinite at row 2"),
        ({"weights": [1, 1, 1, -1, 1, 1]}, "weights is negative at row 3"),
        ({"weights": np.zeros(6)}, "weight"),
        ({"weights": [1, 2]}, r"6 rows, but weights has shape \(2,\)"),
        ({"X": X[:0], "y": y[:0]}, "no rows"),
        ({"y": y[:5]}, r"6 rows, but y has shape \(5,\)"),
        ({"X": y}, r"X\[:, None\]"),
        ({"X": X[:, :0]}, "at least one column"),
        ({"X": X * 1j}, "X is complex"),
        ({"X": X * 1e200}, "too large or too small"),
        ({"X": 17 * 10**17 + np.arange(6)[:, None]}, "Column 0 of X .* Subtract an offset"),
        ({"X": np.broadcast_to(1.0, (20_000, 20_000)), "y": np.ones(20_000)}, "16,384.*minimize"),
    ],
)
def test_bad_data_are_refused_with_the_cause(fit, change, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"X": X, "y": y} | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ridge(X, y, -1), "lam is negative"),
        (lambda: ridge(X, y, jnp.asarray(np.nan)), "lam is NaN"),
        (lambda: ridge(X, y, None), "lam is NaN"),
        (lambda: ridge(X, y, "auto"), "lam must hold numbers"),
        (lambda: ridge(X, y, [1, 2]), "use ridge_path"),
        (lambda: ridge(X * 1e-200, y, 0), "too large or too small"),
        (lambda: ridge(X.T * 1e-200, y[:2], 0), "too large or too small"),
        (lambda: summarize(X * [1, 1e-200], y).ridge(0), "too large or too small"),
        (lambda: ridge_path(X, y, [1, -2]), "lams is negative at position 1"),
        (lambda: ridge_path(X, y, []), "one or more values"),
        (lambda: ridge_cv(X, y, 1.0), "one or more values"),
        (lambda: ridge_cv(X[:1], y[:1]), "at least two rows"),
        (lambda: ridge_cv(X, y, folds=1), "2 or more"),
        (lambda: ridge_cv(X, y, folds=2.5), "an integer"),
        (lambda: ridge_cv(X, y, folds=7), "only 6 rows"),
        (lambda: ridge_cv(X, y, folds=[0, 1]), "a label for each row"),
        (lambda: ridge_cv(X, y, folds=[0] * 6), "at least two folds"),
        (lambda: ridge_cv(X, y, folds=[0, 0, 1, 1, 1, np.nan]), "missing labels"),
        (lambda: ridge_cv(X, y, folds=[*"aabbb", None]), "missing labels"),
    ],
)
def test_bad_options_are_refused_with_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
