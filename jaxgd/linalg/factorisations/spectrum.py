"""The eigenvectors of a symmetric matrix, found after scaling it to a unit diagonal.

The scaling keeps a column in small units from being mistaken for a null direction.
"""

from typing import NamedTuple

import numpy as np

from jaxgd.linalg.backend import Array, divide, namespace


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
    xp = namespace(matrix)
    scale = xp.sqrt(abs(matrix.diagonal()))
    scale = scale + (scale == 0)
    values, vectors = xp.linalg.eigh(matrix / scale / scale[:, None])
    return Spectrum(scale, values, vectors, abs(values) > cut * values[-1])
