"""Learns a λ for each group of columns, by L-BFGS on the held-out error.

Each error comes with its gradient in `log λ` for each group. That of a linear solve is one more
solve with the same factor, so nothing is compiled.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.core.backend import Array
from jaxgd.linalg.backend import cholesky, stop_unless_finite
from jaxgd.linalg.data.rows import Rows, dispatched
from jaxgd.linalg.factorisations.cholesky import Cholesky
from jaxgd.linalg.moments import Centre, measure
from jaxgd.linalg.roots import Root, as_root, weighted

Error = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""From each group's λ to the mean squared held-out error, and its gradient in their logarithms."""

_RESTARTS, _MOST_PROBED = 4, 8
_SMALL = 48  # rows of a matrix, up to which a call of NumPy takes longer than its factorisation
_JITTER = 1e-13  # of a diagonal, which keeps every Cholesky factorisation of the search defined


class Groups(NamedTuple):
    labels: np.ndarray  # sorted
    of_column: np.ndarray

    def totals(self, by_column: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_column, by_column)


def read_groups(given: Any, d: int) -> Groups:
    if np.shape(labels := np.asarray(given)) != (d,):
        raise ValueError(
            f"groups has shape {labels.shape}, and X has {d} columns: give each column a label. To "
            "hold out groups of rows, pass their labels as folds."
        )
    if any(label is None or label != label for label in labels.tolist()):
        raise ValueError("groups has a missing label: label every column.")
    return Groups(*np.unique(labels, return_inverse=True))


def learn(
    error: Error, groups: Groups, sizes: np.ndarray, lams: Any
) -> tuple[np.ndarray, float, Any]:
    """The best λ of each group, their error, and their bounds. `sizes` is the diagonal of XᵀX."""
    from scipy.optimize import minimize

    usual = groups.totals(sizes) / groups.totals(np.ones(len(sizes)))
    usual, least = usual + (usual == 0), np.full(len(usual), np.inf)
    np.minimum.at(least, groups.of_column, np.where(sizes > 0, sizes, np.inf))
    bounds = np.array([1e-8 * np.minimum(least, usual), 1e5 * (groups.totals(sizes) + usual)])
    if lams is not None:
        bounds = np.array([bounds[0].clip(lams.min(), lams.max()), np.full_like(usual, lams.max())])
    if not bounds.all():
        raise ValueError("With groups, lams gives the range of each λ: give it a positive value.")
    # Far from its own scale a group's λ has no gradient, so each starts in proportion to that.
    starts = (np.clip(share * usual, *bounds) for share in 10.0 ** np.arange(-4, 3, 1.5))
    lowest, start = min(((error(own)[0], own) for own in starts), key=lambda pair: pair[0])
    stop_unless_finite(lowest)
    if not lowest:
        return start, lowest, bounds

    def logarithm(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = error(np.exp(z))
        return np.log(value), gradient / value

    def descend(start: np.ndarray) -> tuple[np.ndarray, float]:
        limits = {"maxiter": 200, "ftol": 1e-8, "gtol": 1e-6}
        end = minimize(logarithm, np.log(start), jac=True, bounds=np.log(bounds).T, options=limits)
        at_bound = [np.isclose(end.x, np.log(bound), 0, 1e-9) for bound in bounds]
        return np.select(at_bound, bounds, np.exp(end.x)), float(np.exp(end.fun))

    # A step may have carried a group onto such a plateau, so it is also tried back at its scale.
    lam, lowest = descend(start)
    for _ in range(_RESTARTS):
        far = np.flatnonzero((lam > 30 * groups.totals(sizes)) | (lam < 1e-3 * least))
        parts = np.array_split(far, min(len(far), _MOST_PROBED)) if len(far) else []
        masks = [np.isin(np.arange(len(lam)), part) for part in parts]
        trials = [
            np.where(m, np.clip(s * usual, *bounds), lam) for m in masks for s in (0.03, 0.5, 8)
        ]
        values = [error(own)[0] for own in trials]
        if not min(values, default=lowest) < lowest * (1 - 1e-6):
            break
        lam, lowest = descend(trials[int(np.argmin(values))])
    return lam, lowest, bounds


def fold_error(pairs: Iterable[tuple[Root, Root]], groups: Groups) -> Error:
    splits = [_Split(held, training, groups) for held, training in map(jax.device_get, pairs)]
    count = sum(split.weight for split in splits) * splits[0].y.shape[1]

    def error(lams: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradients = zip(*(split.error(lams) for split in splits), strict=True)
        return sum(values) / count, groups.totals(np.array(gradients).sum(0)) / count

    return error


class _Split:
    def __init__(self, held: Root, training: Root, groups: Groups) -> None:
        d, (X, y, _, centre, _) = held.X.shape[1], training
        apart = (held.centre.origin - centre.origin) + (held.centre.offset - centre.offset)
        apart = held.centre.weight**0.5 * apart[None]
        self.X, self.y = np.r_[held.X, apart[:, :d]], np.r_[held.y, apart[:, d:]]
        self.leftover, self.weight = held.leftover.sum(), float(held.centre.weight)
        self.training, self.groups, self.is_wide = training, groups, len(X) < d
        self.kernel = _GroupKernel(X, groups) if self.is_wide else None
        self.gram, self.cross = (None, None) if self.is_wide else (X.T @ X, X.T @ y)

    def error(self, lams: np.ndarray) -> tuple[float, np.ndarray]:
        """The sum of squares, and each column's share of its gradient."""
        X, lam = self.training.X, lams[self.groups.of_column, None]
        if self.kernel is not None:
            solve = _solver(self.kernel(lams), 1.0)
            coef = X.T @ solve(self.training.y) / lam
        else:
            solve = _solver(self.gram, lam[:, 0])
            coef = solve(self.cross)
        residual = self.y - self.X @ coef
        pull = self.X.T @ residual
        adjoint = pull - X.T @ solve(X @ (pull / lam)) if self.is_wide else lam * solve(pull)
        return (residual**2).sum() + self.leftover, 2 * (adjoint * coef).sum(1)


def leave_one_out_error(rows: Rows, groups: Groups) -> Error:
    """For recentred rows."""
    return (_wide_leave_one_out if rows.wide else _tall_leave_one_out)(rows, groups)


def _tall_leave_one_out(rows: Rows, groups: Groups) -> Error:
    centre, gram, cross, *_ = jax.device_get(measure(rows))
    count = centre.weight * cross.shape[1]

    def error(lams: np.ndarray) -> tuple[float, np.ndarray]:
        lam = lams[groups.of_column]
        solve = _solver(gram, lam)
        value, slopes = jax.device_get(
            _by_leverage(rows, centre, solve(np.eye(rows.d)), solve(cross))
        )
        return value / count, groups.totals(2 * lam * slopes) / count

    return error


@dispatched
def _by_leverage(rows: Rows, centre: Centre, inverse: Array, coef: Array) -> tuple[Array, Array]:
    """The sum of squared errors, and half its derivative in each column's λ."""
    d, offset = rows.d, centre.offset

    def term(X: Array, y: Array, weights: Array | None) -> tuple[Array, Array]:
        X, weight = X - offset[:d], 1.0 if weights is None else weights
        V = X @ inverse
        margin = 1 - weight * ((V * X).sum(1)[:, None] + rows.intercept / centre.weight)
        errors = (y - offset[d:] - X @ coef) / margin
        shares = weight * errors / margin
        by_margin = (shares * errors * weight).sum(1) @ (V * V)
        return (weight * errors**2).sum(), ((V.T @ shares) * coef).sum(1) - by_margin

    return rows.sum(term)


def _wide_leave_one_out(rows: Rows, groups: Groups) -> Error:
    root, weights = jax.device_get((as_root(rows), rows.chosen_weights))
    weights = np.ones((rows.n, 1)) if weights is None else np.asarray(weights, float)[:, None]
    used = weights[:, 0] > 0
    # From the used rows, once weighted, to those of the root.
    turn = weighted(np.eye(rows.n), weights, rows.intercept)[0][:, used] / weights[used].T ** 0.5
    kernel, count = _GroupKernel(root.X, groups), weights.sum() * root.y.shape[1]

    def error(lams: np.ndarray) -> tuple[float, np.ndarray]:
        solve = _solver(kernel(lams), 1.0)
        across, dual = solve(turn), solve(root.y)
        margin = np.einsum("ij,ij->j", turn, across)[:, None]
        errors = turn.T @ dual / margin
        shares = errors / margin
        slope = across @ (shares @ dual.T - (shares * errors).sum(1)[:, None] * across.T)
        return (errors**2).sum() / count, 2 * kernel.products(slope) / lams / count

    return error


class _GroupKernel:
    """`X diag(1 / λ) Xᵀ`. With few groups, each group's own part is kept."""

    def __init__(self, X: np.ndarray, groups: Groups) -> None:
        self.X, self.groups, count = X, groups, len(groups.labels)
        own = (X[:, groups.of_column == group] for group in range(count))
        is_small = count * len(X) <= 8 * X.shape[1] and count <= 64
        self.parts = np.array([part @ part.T for part in own]) if is_small else None

    def __call__(self, lams: np.ndarray) -> np.ndarray:
        if self.parts is None:
            return (self.X / lams[self.groups.of_column]) @ self.X.T
        return np.tensordot(1 / lams, self.parts, 1)

    def products(self, matrix: np.ndarray) -> np.ndarray:
        """Its inner product with each group's part."""
        if self.parts is None:
            return self.groups.totals((self.X * (matrix @ self.X)).sum(0))
        return np.tensordot(self.parts, matrix, 2)


def _solver(gram: Any, added: Any) -> Callable[[Any], np.ndarray]:
    """For `gram + diag(added)`."""
    stop_unless_finite(gram.diagonal())
    matrix = gram.copy()
    matrix.flat[:: len(gram) + 1] += added + _JITTER * gram.diagonal()
    if len(matrix) <= _SMALL:
        return functools.partial(np.linalg.solve, matrix)
    return Cholesky(np.ones((1, 1)), cholesky(matrix)).solve
