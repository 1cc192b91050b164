"""The SVD of a root under a penalty `wᵀPw`, by a change of variables to the identity penalty.

The directions that have no penalty are fitted first, as an intercept is. It runs on the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.linalg import backend
from jaxgd.linalg.backend import EPS, squares
from jaxgd.linalg.data.penalties import Penalty
from jaxgd.linalg.data.rows import Rows
from jaxgd.linalg.factorisations.svd import RANK_CUT, SVD, factorise, factorise_rows
from jaxgd.linalg.moments import Centre
from jaxgd.linalg.roots import Root, compress


class _Variables(NamedTuple):
    """`w = T u`, where the penalty is the sum of squares of `u` after its first `free` entries."""

    free: int
    of_columns: Callable[[np.ndarray], np.ndarray]  # X -> X T
    of_sizes: Callable[[np.ndarray], np.ndarray]  # a bound on that, for a vector
    back: Callable[[np.ndarray], np.ndarray]  # u -> T u


def svd_of_rows(rows: Rows, penalty: Penalty | None) -> SVD:
    """Of recentred rows."""
    return svd_of(compress(rows), rows.precise, penalty) if penalty else factorise_rows(rows)


def svd_of(root: Root, precise: bool, penalty: Penalty | None) -> SVD:
    if penalty is None or not len(root.X):
        return factorise(root, precise)
    root = jax.device_get(root)
    backend.stop_unless_finite(root.X)
    d, lengths = root.X.shape[1], np.sqrt(squares(root.X))
    change = (
        _by_scaling(penalty.values) if penalty.is_diagonal else _by_elimination(penalty, lengths)
    )
    Z, f = change.of_columns(root.X), change.free
    # What cancels in a new column leaves the rounding of the old ones.
    mixes = f > 0 or not penalty.is_diagonal
    noise = change.of_sizes(root.centre.rounding(d) + mixes * RANK_CUT * lengths)
    free = _factorised(Z[:, :f], np.c_[Z[:, f:], root.y], noise[:f], root, precise)
    fitted = free.coef(np.zeros(()))
    left = np.c_[Z[:, f:], root.y] - Z[:, :f] @ fitted
    if (used := free.values[:, 0] > 0).any():  # what is left has as many dimensions fewer
        taken = Z[:, :f] @ (free.basis[:, used] / free.values[used].T)
        left = np.linalg.qr(taken, "complete")[0][:, used.sum() :].T @ left
    fitted, noise = fitted[:, : d - f], noise[f:] + noise[:f] @ abs(fitted[:, : d - f])
    rest = _factorised(left[:, : d - f], left[:, d - f :], noise, root, precise)
    zeros = np.zeros((d - f, len(free.values)))
    return SVD(
        change.back(np.block([[free.basis, -fitted @ rest.basis], [zeros, rest.basis]])),
        np.r_[free.values, rest.values],
        np.r_[free.y[:, d - f :], rest.y],
        root.centre,
        np.maximum(free.error, rest.error),
        rest.least_lam,
        np.r_[0 * free.values, 1 + 0 * rest.values],
    )


def _factorised(X: np.ndarray, y: np.ndarray, noise: np.ndarray, root: Root, precise: bool) -> SVD:
    """A column is dependent if the others explain it to within its `noise`."""
    centre = Centre(np.float64(1), noise * (2 / EPS), noise * 0)  # whose `rounding` that is
    if not X.size:
        return SVD(X[:0].T, np.zeros((0, 1)), y[:0], centre, root.error)
    if len(X) > X.shape[1]:
        rotation, X = np.linalg.qr(X)
        y = rotation.T @ y
    return factorise(Root(X, y, root.leftover, centre, root.error), precise)


def _by_scaling(weights: np.ndarray) -> _Variables:
    order = np.argsort(weights > 0, kind="stable")
    scale = (weights + (weights == 0))[order] ** -0.5

    def of_columns(X: np.ndarray) -> np.ndarray:
        return X[..., order] * scale

    def back(u: np.ndarray) -> np.ndarray:
        return (u * scale[:, None])[np.argsort(order)]

    return _Variables(int((weights == 0).sum()), of_columns, of_columns, back)


def _by_elimination(penalty: Penalty, lengths: np.ndarray) -> _Variables:
    """With the columns at one length, the pivots keep `T` from mixing the long into the short."""
    lengths = np.where(lengths > 0, lengths, lengths[lengths > 0].min(initial=1.0))
    _, triangle, order = backend.pivoted_qr(penalty.root / lengths)
    (rank, d), pivots = triangle.shape, triangle.diagonal()
    unit = np.r_[triangle / pivots[:, None], np.eye(d)[rank:]]
    T = backend.solve_upper(unit, np.eye(d)) / np.r_[pivots, np.ones(d - rank)]
    T = np.roll(T[np.argsort(order)] / lengths[:, None], d - rank, axis=1)
    return _Variables(d - rank, lambda X: X @ T, lambda sizes: sizes @ abs(T), T.__matmul__)
