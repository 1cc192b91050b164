"""Keeps products at true float32 accuracy, and refuses data that 32 bits cannot hold."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_FLOAT64 = 'turn on float64 with jax.config.update("jax_enable_x64", True)'
_SAMPLE = 32
_MOST_ROUNDING = 1e-3  # as a share of a column's range


def matmul_precision() -> Any:
    """The user's choice, or else the one that keeps a GPU from rounding products to TF32."""
    # A CPU's products are true float32 already, and "highest" makes small ones 8 times slower.
    accurate = None if jax.default_backend() == "cpu" else "highest"
    return getattr(jax.config, "jax_default_matmul_precision") or accurate  # noqa: B009


@contextlib.contextmanager
def accurate_products() -> Iterator[None]:
    with jax.default_matmul_precision(matmul_precision()):
        yield


def narrow(array: np.ndarray, name: str) -> np.ndarray:
    """`array` in the dtype that JAX will give it. Raises if it would lose its meaning."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype or not array.size:
        return array.astype(dtype, copy=False).view()  # JAX remembers conversions by identity
    with np.errstate(over="raise", invalid="ignore"):
        try:
            narrowed = array.astype(dtype)
        except FloatingPointError:
            narrowed = None
    if narrowed is None or (dtype.kind in "iu" and (narrowed != array).any()):
        raise ValueError(
            f"{name} has values as large as {np.nanmax(np.abs(array)):.3g}, which do not fit in "
            f"{dtype}. Subtract an offset or rescale, or {_FLOAT64}."
        )
    if array.ndim and dtype.kind != "c":
        _refuse_blurred_columns(array.reshape(len(array), -1), name)
    return narrowed


def _refuse_blurred_columns(table: np.ndarray, name: str) -> None:
    # A few rows show most columns to be well spread, which saves a pass over the data.
    doubtful = np.flatnonzero(_blur(table[:: max(1, len(table) // _SAMPLE)]) >= 0)
    for column in doubtful[_blur(table[:, doubtful]) > 0]:
        values = table[np.isfinite(table[:, column]), column]
        if np.abs(values.astype(np.float32) - values).max() > _MOST_ROUNDING * np.ptp(values):
            place = f"Column {column} of {name}" if table.shape[1] > 1 else name
            raise ValueError(
                f"{place} runs from {values.min()} to {values.max()}, and float32 cannot tell "
                f"such values apart. Subtract an offset or rescale, or {_FLOAT64}."
            )


def _blur(table: np.ndarray) -> np.ndarray:
    """For each column: 1 if float32 may blur its values, -1 if not, and 0 if they are all one."""
    low, high = np.fmin.reduce(table).astype(float), np.fmax.reduce(table).astype(float)
    with np.errstate(invalid="ignore"):
        size, spread = np.maximum(-low, high), high - low
    rounding = size * 2.0**-24 + 2.0**-149
    return np.where(spread > 1e-14 * size, np.where(rounding > _MOST_ROUNDING * spread, 1, -1), 0)
