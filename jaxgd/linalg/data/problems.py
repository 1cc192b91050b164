"""Checks what the user passed, and says what is wrong with it."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer, eval_context

from jaxgd.core.arrays import as_array, column_names, first_non_finite
from jaxgd.core.backend import Array

LARGEST = 16_384  # for the smaller of the row and column counts: 2 GB for each square matrix
OUT_OF_RANGE = (
    "The data are too large or too small: their squares, or the answer, do not fit in "
    "floating point. Rescale X, y or the weights."
)


class Regression(NamedTuple):
    X: Array  # (n, d)
    y: Array  # (n, k)
    weights: Array | None  # (n,)
    intercept: bool
    one_target: bool  # whether y came as a vector
    columns: tuple[str, ...] | None

    @classmethod
    def of(cls, X: Any, y: Any, weights: Any = None, *, intercept: bool = False) -> "Regression":
        """Checks all that can be checked without reading X and y."""
        columns = column_names(X)
        X, y = real(X, "X"), real(y.toarray() if hasattr(y, "toarray") else y, "y")
        if X.ndim != 2 or not X.shape[1]:
            raise ValueError(
                f"X has shape {X.shape}, but needs rows and at least one column. "
                "For a single feature, pass X[:, None]."
            )
        n = X.shape[0]
        if y.ndim not in (1, 2) or len(y) != n or 0 in y.shape[1:]:
            raise ValueError(
                f"X has {n} rows, but y has shape {y.shape}: y needs shape ({n},), "
                f"or ({n}, k) for k targets."
            )
        if weights is not None:
            weights = real(weights, "weights")
            if weights.shape != (n,):
                raise ValueError(
                    f"X has {n} rows, but weights has shape {weights.shape}: give one to each row."
                )
            refuse_negative(weights, "weights", "row")
        targets = y.reshape(n, 1) if y.ndim == 1 else y
        return cls(X, targets, weights, bool(intercept), y.ndim == 1, columns)

    def check_solvable(self) -> None:
        n, d = self.X.shape
        if not n:
            raise ValueError("X has no rows: there is nothing to fit.")
        if not hasattr(self.X, "toarray"):
            check_size(min(n, d), f"X has {n:,} rows and {d:,} columns", "one of the two")
        if self.weights is None or isinstance(self.weights, Tracer):
            return
        with eval_context():
            if not self.weights.any():
                raise ValueError("All weights are zero: give at least one row some weight.")

    def blame(self, matrix: str = "X") -> ValueError:
        """Why an answer came out NaN or infinite."""
        for name, array in (matrix, self.X), ("y", self.y):
            if found := _first_non_finite(array):
                row, column = found
                if name == matrix and self.columns:
                    column = f"{column} ({self.columns[column]!r})"
                place = "" if name == "y" and self.one_target else f", column {column}"
                return ValueError(
                    f"{name} has NaN or infinity at row {row}{place}: fill it in or drop the row."
                )
        return ValueError(OUT_OF_RANGE)


def check_size(size: int, cause: str, what: str) -> None:
    if size > LARGEST:
        raise ValueError(
            f"{cause}, and the closed form needs {what} to be at most {LARGEST:,}. "
            "Use jaxgd.minimize with jaxgd.costs.least_squares instead."
        )


def penalty(lam: Any, k: int) -> Array:
    """One λ, or one for each of `k` targets."""
    lam = _penalties(lam, "lam")
    if lam.shape not in ((), (k,)):
        raise ValueError(
            f"lam has shape {lam.shape}: give one number, or one for each of y's {k} columns. "
            "To try several values, use ridge_path."
        )
    return lam


def grid(lams: Any) -> Array:
    lams = _penalties(lams, "lams")
    if lams.ndim != 1 or not len(lams):
        raise ValueError(f"lams has shape {lams.shape}: give a list of one or more values of λ.")
    return lams


def fold_count(folds: Any) -> int:
    if not isinstance(folds, int | np.integer) or folds < 2:
        raise ValueError(f"folds is {folds!r}, but a count of folds is an integer of 2 or more.")
    return int(folds)


def _penalties(value: Any, name: str) -> Array:
    array = real(value, name)
    refuse_negative(array, name, "position")
    return array if isinstance(array, jax.Array) else array.astype(np.float64)


def real(value: Any, name: str) -> Array:
    array = value.tocsr() if hasattr(value, "tocsr") else as_array(value, name)
    if array.dtype.kind == "c":
        raise ValueError(f"{name} is complex, and ridge needs real numbers.")
    if hasattr(array, "tocsr"):
        from scipy.sparse import csr_array

        return csr_array(array)  # on which * multiplies entries, as it does in NumPy
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize == 8:
        _refuse_blurred_integers(array, name)
    return array


def _refuse_blurred_integers(array: np.ndarray, name: str) -> None:
    if not array.size or not array.ndim or max(int(array.max()), -int(array.min())) <= 2**53:
        return
    for column, values in enumerate(array.reshape(len(array), -1).T):
        low, high = int(values.min()), int(values.max())
        size = max(high, -low)
        if size > 2**53 and 0 < high - low < size >> 26:
            raise ValueError(
                f"Column {column} of {name} runs from {low} to {high}, and float64 would blur "
                "such integers. Subtract an offset first."
            )


def refuse_negative(array: Array, name: str, unit: str) -> None:
    if isinstance(array, Tracer) or not array.size:
        return
    with eval_context():
        if array.min() >= 0 and array.max() < np.inf:
            return
        index, cause = first_non_finite(array), "NaN or infinite"
        if index is None:
            index, cause = (int((array < 0).argmax()),), "negative"
    place = f" at {unit} {index[0]}" if array.ndim else ""
    raise ValueError(f"{name} is {cause}{place}: it must be finite, and zero or more.")


def _first_non_finite(matrix: Array) -> tuple[int, ...] | None:
    if isinstance(matrix, jax.Array):
        return first_non_finite(matrix)
    size = max(1, 2**22 // matrix.shape[1])
    for start in range(0, matrix.shape[0], size):
        block = matrix[start : start + size]
        if found := first_non_finite(block.toarray() if hasattr(block, "toarray") else block):
            return start + found[0], found[1]
    return None
