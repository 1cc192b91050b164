"""Reads the `P` of a penalty `λ wᵀPw`."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgd.core.arrays import row_labels
from jaxgd.core.backend import Array
from jaxgd.linalg.backend import cholesky
from jaxgd.linalg.data.problems import check_size, real, refuse_negative
from jaxgd.linalg.factorisations.spectrum import decompose, equilibrated

_DENSE_UP_TO = 4096
_NULL = 1e-14  # an eigenvalue of the scaled matrix, beside its highest, that is only rounding


@dataclass(frozen=True, eq=False)
class Penalty:
    """A weight for each column, or a symmetric matrix, which may be sparse. In float64."""

    values: Array
    eps: float  # of the numbers as they were given

    @property
    def is_diagonal(self) -> bool:
        return self.values.ndim == 1

    @property
    def diagonal(self) -> np.ndarray:
        return self.values if self.is_diagonal else self.values.diagonal()

    @functools.cached_property
    def dense(self) -> np.ndarray:
        """The weights, or the matrix."""
        if not self.is_diagonal:
            check_size(self.values.shape[0], f"penalty has shape {self.values.shape}", "its side")
        return self.values.toarray() if hasattr(self.values, "toarray") else self.values

    @functools.cached_property
    def root(self) -> np.ndarray:
        """For a matrix: `L` of full row rank, with `LᵀL = P`. Raises if there is none."""
        used = self.diagonal > 0
        spectrum = decompose(self.dense[np.ix_(used, used)], _NULL)
        self._refuse_below_zero(spectrum.lowest / spectrum.highest)
        kept = spectrum.kept & (spectrum.values > 0)
        root = np.zeros((kept.sum(), len(used)))
        root[:, used] = spectrum.root[kept]
        return root

    def check(self) -> None:
        """Raises unless it is positive semidefinite, and is quicker than `root`."""
        if self.is_diagonal:
            return
        if hasattr(self.values, "toarray") and len(self.diagonal) > _DENSE_UP_TO:
            self._seek_negative_curvature()
            return
        scaled = equilibrated(self.dense)[1]
        scaled.flat[:: len(scaled) + 1] += 100 * self.eps
        if np.isnan(cholesky(scaled)[-1, -1]):
            _ = self.root

    def _seek_negative_curvature(self) -> None:
        from scipy.sparse import csr_array, diags_array
        from scipy.sparse.linalg import lobpcg

        scale: Any = diags_array((self.diagonal + (self.diagonal == 0)) ** -0.5)
        scaled = scale @ csr_array(self.values) @ scale
        guess = np.random.default_rng(0).normal(size=(len(self.diagonal), 2))
        with warnings.catch_warnings(action="ignore"):  # any Rayleigh quotient is a bound
            lowest = lobpcg(scaled, guess, largest=False, maxiter=100)[0].min()
        self._refuse_below_zero(lowest / abs(scaled).sum(0).max())

    def _refuse_below_zero(self, lowest: float) -> None:
        if lowest < -100 * self.eps:
            raise _indefinite(
                f"its lowest eigenvalue is {lowest:.2g} times its highest, once scaled"
            )


def read_penalty(given: Any, d: int, columns: tuple[str, ...] | None) -> Penalty | None:
    if given is None:
        return None
    labels, values = row_labels(given), checked_shape(given, d)
    if labels and columns and set(labels) == set(columns):
        values = values[[labels.index(name) for name in columns]]
    eps = eps_of(values)
    is_sparse = hasattr(values, "toarray")
    values = values.astype(float) if is_sparse else np.asarray(values, float)
    if values.ndim == 1:
        refuse_negative(values, "penalty", "column")
        return Penalty(values, eps)
    if not np.isfinite(values.data if is_sparse else values).all():
        raise ValueError("penalty holds NaN or infinity: give it finite numbers.")
    diagonal = values.diagonal()
    refuse_asymmetric(values, "penalty", eps, "For a penalty ‖D w‖², pass D.T @ D.")
    off_diagonal = (values != 0).sum(0) - (diagonal != 0)
    if (wrong := (diagonal < 0) | ((diagonal == 0) & (off_diagonal > 0))).any():
        raise _indefinite(f"its diagonal is {diagonal[wrong][0]:g} in column {wrong.argmax()}")
    return Penalty((values + values.T) / 2 if off_diagonal.any() else diagonal.copy(), eps)


def checked_shape(given: Any, d: int) -> Array:
    if (values := real(given, "penalty")).shape not in ((d,), (d, d)):
        raise ValueError(
            f"penalty has shape {values.shape}, and X has {d} columns: give a weight for each, or "
            f"a {d}×{d} matrix. For a penalty ‖D w‖², pass D.T @ D."
        )
    return values


def eps_of(array: Array) -> float:
    """Of its dtype. Integers count as float64."""
    return float(jnp.finfo(array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else float).eps)


def refuse_asymmetric(matrix: Array, name: str, eps: float, remedy: str) -> None:
    """Beyond rounding, on the scale of each entry's own row and column."""
    scale = np.sqrt(abs(matrix.diagonal()))
    scale = 1 / np.where(scale > 0, scale, scale.max() or 1)
    apart = abs(matrix - matrix.T)
    apart = apart * scale * scale[:, None]
    if apart.max() > eps**0.5:
        i, j = divmod(int(apart.argmax()), len(scale))
        raise ValueError(
            f"{name} is not symmetric: it has {matrix[i, j]:.6g} at row {i}, column {j}, and "
            f"{matrix[j, i]:.6g} at row {j}, column {i}. {remedy}"
        )


def _indefinite(cause: str) -> ValueError:
    return ValueError(
        f"penalty is not positive semidefinite: {cause}. It would reward some coefficients. For "
        "a penalty ‖D w‖², pass D.T @ D."
    )
