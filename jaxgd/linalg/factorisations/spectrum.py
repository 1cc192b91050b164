"""The eigenvectors of a symmetric matrix, found after scaling it to a unit diagonal.

The scaling keeps a column in small units from being mistaken for a null direction.
"""

from typing import NamedTuple

import numpy as np

from jaxgd.core.backend import Array, namespace
from jaxgd.linalg.backend import divide


class Spectrum(NamedTuple):
    """`H = (scale vectors) diag(values) (scale vectors)ᵀ`, with `scale` multiplying the rows."""

    scale: Array  # (d,)
    values: Array  # (d,), rising
    vectors: Array  # (d, d), orthonormal
    kept: Array  # (d,), false for the null directions

    @property
    def lowest(self) -> float:
        return self.values[0]

    @property
    def highest(self) -> float:
        return self.values[-1]

    @property
    def rank(self) -> int:
        return int(self.kept.sum())

    @property
    def basis(self) -> Array:
        """The columns B, in H's own units, for which `BᵀHB = diag(values)`."""
        return self.vectors / self.scale[:, None]

    @property
    def root(self) -> Array:
        """R, with `RᵀR = H` apart from the null directions."""
        lengths = (abs(self.values) * self.kept) ** 0.5
        return lengths[:, None] * self.vectors.T * self.scale

    @property
    def null_space(self) -> np.ndarray:
        """Orthonormal columns, in H's own units."""
        null = self.vectors[:, ~self.kept]
        # Rounding noise in a column with small units would swamp the vector once unscaled.
        noise = 10 * max(abs(self.values[~self.kept]).max(initial=0), 1e-16 * self.highest)
        noise = min(noise / abs(self.values[self.kept]).min(initial=np.inf), 1e-5)
        involved = np.linalg.norm(null, axis=1) > noise
        orthonormal = np.zeros_like(null)
        orthonormal[involved] = np.linalg.qr((null / self.scale[:, None])[involved])[0]
        return orthonormal

    def solve(self, b: np.ndarray) -> np.ndarray:
        """The shortest x with `H x = b`, for a vector b."""
        basis = self.basis
        x = basis @ divide(b @ basis, self.values * self.kept)
        if self.kept.all():
            return x
        null = self.null_space
        return x - null @ (x @ null)

    def flat_part(self, b: np.ndarray) -> float:
        """The length of the part of `b / scale` that no x can account for."""
        return float(np.linalg.norm(b @ self.basis[:, ~self.kept]))


def decompose(matrix: Array, cut: float) -> Spectrum:
    """Scaled eigenvalues within `cut` of zero, relative to the highest, count as null."""
    scale, scaled = equilibrated(matrix)
    values, vectors = namespace(matrix).linalg.eigh(scaled)
    return Spectrum(scale, values, vectors, abs(values) > cut * values[-1])


def equilibrated(matrix: Array) -> tuple[Array, Array]:
    """A scale for each row and column, and the matrix with a unit diagonal that it gives."""
    scale = namespace(matrix).sqrt(abs(matrix.diagonal()))
    scale = scale + (scale == 0)
    return scale, matrix / scale / scale[:, None]


def least_squares(matrix: Array, b: Array, cut: float) -> Array:
    """Solves a square system that need not be symmetric, on the same scale as `decompose`."""
    scale, scaled = equilibrated(matrix)
    return namespace(matrix).linalg.pinv(scaled, rtol=cut) @ (b / scale) / scale
