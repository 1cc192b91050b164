"""Held-out errors for every λ, without refitting for each."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgd.linalg.backend import EPS, Array, divide, namespace, squares
from jaxgd.linalg.moments import recentred
from jaxgd.linalg.roots import Root, compress, merge
from jaxgd.linalg.rows import Rows, stage
from jaxgd.linalg.svd import SVD, factorise, times

_WIDTH = 512  # λ × targets handled at once, so that memory does not grow with the grid
_REFIT_BUDGET = 2**28  # in units of m² d


def check_two(count: int, what: str) -> None:
    if count < 2:
        raise ValueError(
            f"Cross-validation needs at least two {what} with some weight, and there are {count}."
        )


def choose(lams: np.ndarray, sums: np.ndarray, svd: SVD, per_target: bool) -> tuple[Any, Any]:
    """The best λ and the mean errors, from the sums of squared errors."""
    errors = sums / float(svd.centre.weight)
    errors = errors if per_target else errors.mean(1)
    return lams[errors.argmin(0)], errors


def across_folds(
    roots: Sequence[Root], lams: Array | None, intercept: bool, precise: bool
) -> tuple[SVD, np.ndarray, np.ndarray]:
    """The SVD of all the rows, the grid of λ, and the sums of squared held-out errors."""
    check_two(len(roots), "folds")
    svd = factorise(merge(roots, intercept, precise), precise)
    lams = grid_for(svd, lams)
    return svd, lams, fold_errors(roots, lams, intercept, precise)


def grid_for(svd: SVD, lams: Array | None) -> np.ndarray:
    """By default, from hardly shrinking the weakest direction to hardly fitting the strongest."""
    if lams is not None:
        return np.asarray(lams, np.float64)
    powers = np.asarray(svd.values) ** 2
    powers = powers[powers > 0] if powers.any() else np.ones(1)
    return np.geomspace(1e-5 * powers.min(), 1e3 * powers.max(), 100)


def fold_roots(rows: Rows, folds: Iterable[slice | np.ndarray]) -> list[Root]:
    """The root of each fold that has any weight."""
    subsets = (rows.subset(fold) for fold in folds)
    return [compress(recentred(part), scored=True) for part in subsets if part.count]


def fold_errors(
    folds: Sequence[Root],
    lams: np.ndarray,
    intercept: bool,
    precise: bool,
    rest: Sequence[Root] = (),
) -> np.ndarray:
    """The weighted sums of squared held-out errors, (λ, k). `rest` is never held out."""

    def errors(held: Root, training: Root) -> np.ndarray:
        svd = factorise(training, precise)
        return _in_pieces(lambda some: _score(svd, held, some), lams, held.y.shape[1])

    pairs = _splits(list(folds), list(rest), lambda roots: merge(roots, intercept, precise))
    return functools.reduce(np.add, (errors(*pair) for pair in pairs))


def _splits(
    folds: list[Root], rest: list[Root], merged: Callable[[list[Root]], Root]
) -> Iterator[tuple[Root, Root]]:
    """Each fold, and all else merged. Subtracting a fold from the total would lose digits."""
    if len(folds) <= 6:
        for i, fold in enumerate(folds):
            yield fold, merged(rest + folds[:i] + folds[i + 1 :])
        return
    left, right = folds[: len(folds) // 2], folds[len(folds) // 2 :]
    yield from _splits(left, [merged(rest + right)], merged)
    yield from _splits(right, [merged(rest + left)], merged)


@stage
def _score(svd: SVD, held: Root, lams: Array) -> Array:
    d, coordinates = len(svd.basis), svd.coordinates(lams[:, None, None])
    apart = (held.centre.origin - svd.centre.origin) + (held.centre.offset - svd.centre.offset)
    bias = apart[d:] - apart[:d] @ svd.basis @ coordinates
    residuals = held.y - times(held.X @ svd.basis, coordinates)
    return (residuals**2).sum(1) + held.leftover + held.centre.weight * bias**2


def _in_pieces(errors: Callable[[np.ndarray], Array], lams: np.ndarray, k: int) -> np.ndarray:
    size = max(1, _WIDTH // k)
    return np.concatenate([errors(lams[i : i + size]) for i in range(0, len(lams), size)])


def leave_one_out_errors(rows: Rows, svd: SVD, lams: np.ndarray) -> np.ndarray:
    """The weighted sums of squared errors, (λ, k), for recentred rows.

    A row's error is its residual over one minus its leverage. Where that cancels too far, as for
    a wild outlier, the row is held out like a fold.
    """
    (d, m), k = svd.basis.shape, svd.y.shape[1]
    # If the model can fit every row, every leverage at λ = 0 is exactly one: nothing is in doubt.
    saturated = np.count_nonzero(np.asarray(svd.values)) + rows.intercept >= rows.count
    doubts = []

    def by_leverage(rows: Rows) -> np.ndarray:
        def errors(some: np.ndarray) -> Array:
            sums, doubt = _by_leverage(rows, svd, some, saturated=bool(saturated))
            doubts.append(doubt)
            return sums

        return _in_pieces(errors, lams, k)

    errors = by_leverage(rows)
    if saturated or not any(doubts):
        return errors
    margins = np.asarray(_margins(rows, svd, lams.min(keepdims=True)))
    # Outliers have the smallest margins. Past them come rows that alone use a column, which the
    # formula gets right, and which can be too many to refit.
    most = max(8, _REFIT_BUDGET // (m * m * d + 2**18))
    worst = np.argsort(margins)[: min(most, np.count_nonzero(margins < 1))]
    others = np.delete(np.arange(rows.n), worst)
    raw = replace(rows, origin=None)
    held, rest = fold_roots(raw, worst[:, None]), fold_roots(raw, [others])
    refitted = fold_errors(held, lams, rows.intercept, True, rest)
    return refitted + by_leverage(rows.subset(others)) if rest else refitted


class _Leverage:
    """Splits residuals and leverages into their values at λ = 0 and what λ adds."""

    def __init__(self, rows: Rows, svd: SVD, lams: Array, saturated: bool = False) -> None:
        xp, powers = rows.xp, svd.values**2
        self.svd, self.saturated = svd, saturated
        self.mean_share = 1 / svd.centre.weight if rows.intercept else None
        self.to_unit = divide(svd.basis, svd.values.T)
        # At λ = 0, a row that only it can fit gives 0/0, and the limit is wanted.
        least = 1e-30 * xp.where(powers > 0, powers, xp.inf).min(initial=1.0)
        lams = xp.maximum(lams, least)
        self.shrinkage = lams / (powers + lams)  # (m, λ)
        self.noise = 4 * (svd.error + EPS * len(powers) ** 0.5)
        self.trusted = xp.minimum(1e8 * self.noise, 1e-3)

    def __call__(self, X: Array, y: Array, weights: Array | None) -> tuple[Array, Array, Array]:
        """U, the residuals at λ = 0, and one minus the leverages at each λ."""
        xp, svd, d = namespace(y), self.svd, X.shape[1]
        U, weight = X @ self.to_unit, 1.0 if weights is None else weights
        if self.mean_share is not None:
            U -= svd.centre.offset[:d] @ self.to_unit
        residual = y - svd.centre.offset[d:] - U @ svd.y
        powers = U * U
        share = 0 if self.mean_share is None else self.mean_share
        free = 1 - weight * (powers.sum(1, keepdims=True) + share)
        fitted = (free <= self.noise) | self.saturated
        quiet = (weight * residual**2 <= self.noise**2 * squares(svd.y)) | self.saturated
        margins = powers @ self.shrinkage
        margins *= weight
        margins += xp.where(fitted & (weight > 0), 0, free)
        return U, xp.where(fitted & quiet, 0, residual), margins


@stage
def _by_leverage(rows: Rows, svd: SVD, lams: Array, *, saturated: bool) -> tuple[Array, Array]:
    """The sums of squared errors, and the number of rows in doubt."""
    leverage, shape = _Leverage(rows, svd, lams, saturated), (len(lams), svd.y.shape[1])
    lost = (leverage.shrinkage[:, :, None] * svd.y[:, None]).reshape(-1, shape[0] * shape[1])

    def term(X: Array, y: Array, weights: Array | None) -> Any:
        U, residual, margins = leverage(X, y, weights)
        errors = (U @ lost).reshape(-1, *shape)
        errors += residual[:, None]
        errors /= margins[:, :, None]
        errors = errors.reshape(len(U), -1)
        doubt = (margins[:, lams.argmin()] < leverage.trusted).sum(dtype=np.float64)
        return squares(errors if weights is None else errors * weights**0.5), doubt

    sums, doubt = rows.sum(term, width=lost.shape[1], sparse=True)
    return sums.reshape(shape), doubt


@stage
def _margins(rows: Rows, svd: SVD, lam: Array) -> Array:
    """One minus each row's leverage, as a multiple of the least that can be trusted."""
    leverage = _Leverage(rows, svd, lam)
    return rows.each(lambda *block: leverage(*block)[2][:, 0] / leverage.trusted)
