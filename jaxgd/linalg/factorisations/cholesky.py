"""The cheap factorisation, with an estimate of how far to trust it."""

import functools
from typing import NamedTuple

import numpy as np

from jaxgd.core.backend import Array, namespace
from jaxgd.linalg.backend import cholesky, solve_lower, solve_upper, squares

_PROBES = 4


class Cholesky(NamedTuple):
    """`gram + λI = (scale lower) (scale lower)ᵀ`, with `scale` multiplying the rows."""

    scale: Array  # (d, 1)
    lower: Array  # (d, d)

    def half_solve(self, right: Array) -> Array:
        return solve_lower(self.lower, right / self.scale)

    def solve(self, right: Array) -> Array:
        return solve_upper(self.lower.T, self.half_solve(right)) / self.scale


def factor_and_solve(
    gram: Array, sizes: Array, lam: Array, right: Array
) -> tuple[Cholesky, Array, Array]:
    """The factor, the solution, and the scaled condition number: NaN or huge if singular."""
    xp, d = namespace(gram), len(gram)
    scale = xp.sqrt(sizes + lam)[:, None]
    matrix = lam * xp.eye(d) + gram
    matrix /= scale
    matrix /= scale.T
    factor = Cholesky(scale, cholesky(matrix))
    # Solving for a random vector leaves mostly the weakest direction, and shows how weak it is.
    probes = _probes(d)
    solved = factor.solve(xp.concatenate([probes * scale, right], axis=1))
    images = solved[:, :_PROBES] * scale
    inverse_norm = squares(images).sum() / abs((images * probes).sum())
    norm = xp.maximum(abs(matrix).sum(0).max(), 1)
    return factor, solved[:, _PROBES:], norm * inverse_norm


@functools.lru_cache(maxsize=8)
def _probes(d: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((d, _PROBES))
