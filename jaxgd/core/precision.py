"""Keeps products at true float32 accuracy, and refuses data that 32 bits cannot hold."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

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


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """For jaxgd's own code, which broadcasts, mixes dtypes, and marks what is unknown with NaN.

    The user's functions are traced outside it, so JAX's strict modes still apply to them.
    """
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        yield


def narrow(array: np.ndarray, name: str) -> np.ndarray:
    """`array` in the dtype that JAX will give it. Raises if it would lose its meaning."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype or not array.size:
        return array.astype(dtype, copy=False).view()  # JAX remembers conversions by identity
    narrowed = cast(array, dtype, name)
    if array.ndim and dtype.kind != "c":
        _refuse_blurred_columns(array.reshape(len(array), -1), name)
    return narrowed


def cast(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Raises if a value overflows."""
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
    return narrowed


def survives_narrowing(values: np.ndarray) -> bool:
    """Whether each of these floats keeps its size, and they stay apart, in JAX's dtype."""
    try:
        narrowed = narrow(values, "")
    except ValueError:
        return False
    return not ((abs(narrowed) < np.finfo(narrowed.dtype).tiny) & (values != 0)).any()


def blurred_columns(table: np.ndarray) -> np.ndarray:
    """The indices of the columns whose range is so narrow that float32 may blur it."""
    # A few rows show most columns to be well spread, which saves a pass over the data.
    doubtful = np.flatnonzero(_blur(table[:: max(1, len(table) // _SAMPLE)]) >= 0)
    return doubtful[_blur(table[:, doubtful]) > 0]


def _refuse_blurred_columns(table: np.ndarray, name: str) -> None:
    for column in blurred_columns(table):
        values = table[np.isfinite(table[:, column]), column]
        if np.abs(values.astype(np.float32) - values).max() > _MOST_ROUNDING * np.ptp(values):
            refuse_blurred(f"Column {column} of {name}" if table.shape[1] > 1 else name, values)


def refuse_blurred(name: str, values: np.ndarray) -> NoReturn:
    raise ValueError(
        f"{name} runs from {values.min()} to {values.max()}, and float32 cannot tell such values "
        f"apart. Subtract an offset or rescale, or {_FLOAT64}."
    )


def _blur(table: np.ndarray) -> np.ndarray:
    """For each column: 1 if float32 may blur its values, -1 if not, and 0 if they are all one."""
    low, high = np.fmin.reduce(table).astype(float), np.fmax.reduce(table).astype(float)
    with np.errstate(invalid="ignore"):
        size, spread = np.maximum(-low, high), high - low
    rounding = size * 2.0**-24 + 2.0**-149
    return np.where(spread > 1e-14 * size, np.where(rounding > _MOST_ROUNDING * spread, 1, -1), 0)
