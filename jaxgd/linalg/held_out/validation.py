"""Cross-validation over folds, with one factorisation for each fold and none for each λ."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgd.core.backend import Array
from jaxgd.linalg.data.penalties import Penalty
from jaxgd.linalg.data.rows import Rows, dispatched
from jaxgd.linalg.factorisations.generalised import svd_of
from jaxgd.linalg.factorisations.svd import SVD, times
from jaxgd.linalg.held_out.folds import Folds
from jaxgd.linalg.moments import recentred
from jaxgd.linalg.roots import Root, compress, merge


def check_two(count: int, what: str) -> None:
    if count < 2:
        raise ValueError(
            f"Cross-validation needs at least two {what} with some weight, and there are {count}."
        )


def choose(lams: np.ndarray, errors: np.ndarray, per_target: bool) -> tuple[Any, Any]:
    """The best λ, and the errors that it was chosen by."""
    errors = errors if per_target else errors.mean(1)
    return lams[errors.argmin(0)], errors


def across_folds(
    roots: Sequence[Root],
    lams: Array | None,
    intercept: bool,
    precise: bool,
    penalty: Penalty | None = None,
) -> tuple[SVD, np.ndarray, np.ndarray]:
    """The SVD of all the rows, the grid of λ, and the mean squared held-out errors."""
    check_two(len(roots), "folds")
    svd = svd_of(merge(roots, intercept, precise), precise, penalty)
    lams = grid_for(svd, lams)
    errors = fold_errors(roots, lams, intercept, precise, penalty=penalty)
    return svd, lams, errors / float(svd.centre.weight)


def root_pairs(rows: Rows, folds: Folds) -> Iterator[tuple[Root, Root]]:
    """For each split, the roots of the rows that it holds out and of those that it trains on."""
    if folds.training is None:
        check_two(len(roots := fold_roots(rows, folds.held)), "folds")
        yield from _splits(roots, [], lambda some: merge(some, rows.intercept, rows.precise))
        return
    for training, held in folds.pairs(rows.n):
        if len(pair := fold_roots(rows, [held, training])) < 2:
            raise ValueError("A split in folds has no rows with any weight on one of its sides.")
        yield pair[0], pair[1]


def across_pairs(
    pairs: Iterable[tuple[Root, Root]], lams: np.ndarray, precise: bool, penalty: Penalty | None
) -> np.ndarray:
    """The mean squared errors over all the rows that are held out."""
    found = [(_pair_errors(*pair, lams, precise, penalty), pair[0].centre.weight) for pair in pairs]
    return np.sum([errors for errors, _ in found], 0) / sum(float(weight) for _, weight in found)


def grid_for(svd: SVD, lams: Array | None) -> np.ndarray:
    """By default, from hardly shrinking the weakest direction to hardly fitting the strongest."""
    if lams is not None:
        return np.asarray(lams, np.float64)
    powers = np.asarray(svd.values) ** 2 * np.asarray(svd.penalised)
    powers = powers[powers > 0] if powers.any() else np.ones(1)
    return np.geomspace(max(1e-5 * powers.min(), 1e-30 * powers.max()), 1e3 * powers.max(), 100)


def fold_roots(rows: Rows, folds: Iterable[slice | np.ndarray]) -> list[Root]:
    """The root of each fold that has any weight."""
    subsets = (rows.subset(fold) for fold in folds)
    return [compress(recentred(part), scored=True) for part in subsets if part.count]


def fold_errors(
    folds: Sequence[Root],
    lams: Array,
    intercept: bool,
    precise: bool,
    rest: Sequence[Root] = (),
    penalty: Penalty | None = None,
) -> np.ndarray:
    """The weighted sums of squared held-out errors, (λ, k). `rest` is never held out."""
    pairs = _splits(list(folds), list(rest), lambda roots: merge(roots, intercept, precise))
    return functools.reduce(np.add, (_pair_errors(*pair, lams, precise, penalty) for pair in pairs))


def _pair_errors(
    held: Root, training: Root, lams: Array, precise: bool, penalty: Penalty | None
) -> np.ndarray:
    svd = svd_of(training, precise, penalty)
    held = jax.device_get(held) if penalty else held
    return in_pieces(lambda some: _score(svd, held, some), lams, svd)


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


@dispatched
def _score(svd: SVD, held: Root, lams: Array) -> Array:
    d, coordinates = len(svd.basis), svd.coordinates(lams[:, None, None])
    apart = (held.centre.origin - svd.centre.origin) + (held.centre.offset - svd.centre.offset)
    bias = apart[d:] - apart[:d] @ svd.basis @ coordinates
    residuals = held.y - times(held.X @ svd.basis, coordinates)
    return (residuals**2).sum(1) + held.leftover + held.centre.weight * bias**2


def in_pieces(errors: Callable[[np.ndarray], Array], lams: np.ndarray, svd: SVD) -> np.ndarray:
    """`errors` for a few λ at a time, so that memory does not grow with the grid."""
    m, k = svd.y.shape
    size = max(1, max(512, 2 * m) // k)
    return np.concatenate([errors(lams[i : i + size]) for i in range(0, len(lams), size)])
