"""Reads `folds`: which rows are held out in turn, and which are trained on."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgd.linalg.data.problems import Regression, fold_count

_UNLABELLED = "folds has missing labels, or labels of mixed types: label every row."


class Folds(NamedTuple):
    held: list[Any]  # a slice or the row numbers, for each
    training: list[np.ndarray] | None = None  # by default, all the rows of the other folds

    def pairs(self, n: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The numbers of the rows that each trains on, and of those that it holds out."""
        for i, held in enumerate(self.held):
            rows = np.arange(n)
            yield self.training[i] if self.training else np.delete(rows, held), rows[held]


def read_folds(folds: Any, problem: Regression) -> Folds:
    n = len(problem.y)
    if hasattr(folds, "get_n_splits"):
        folds = folds.split(problem.X, problem.y[:, 0] if problem.one_target else problem.y)
    folds = [*folds] if isinstance(folds, Iterator) else folds
    first = folds[0] if isinstance(folds, list | tuple) and folds else None
    if isinstance(first, list | tuple) and len(first) == 2 and np.ndim(first[0]):
        return _of_pairs(folds, n)
    return Folds(_split(folds, n))


def _of_pairs(pairs: Iterable[Any], n: int) -> Folds:
    def numbers(rows: Any) -> np.ndarray:
        try:
            return np.arange(n)[np.asarray(rows)]
        except IndexError as error:
            raise ValueError(f"A split in folds does not select rows of X: {error}.") from None

    held, training = ([numbers(pair[side]) for pair in pairs] for side in (1, 0))

    def is_partition(parts: Any) -> bool:
        return bool((np.bincount(np.concatenate(parts), minlength=n) == 1).all())

    is_plain = is_partition(held) and all(map(is_partition, zip(held, training, strict=True)))
    return Folds(held, None if is_plain else training)


def _split(folds: Any, n: int) -> list[slice] | list[np.ndarray]:
    """The rows of each fold, from a count of consecutive folds or a label for each row."""
    labels = np.asarray(folds)
    if labels.ndim == 0:
        count = fold_count(labels.item())
        if count > n:
            raise ValueError(f"folds is {count}, but X has only {n} rows: ask for fewer folds.")
        ends = [i * (n // count) + min(i, n % count) for i in range(count + 1)]
        return [slice(*pair) for pair in itertools.pairwise(ends)]
    if labels.shape != (n,):
        raise ValueError(
            f"X has {n} rows, but folds has shape {labels.shape}: give a count of folds, "
            "or a label for each row."
        )
    try:
        names, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
    except TypeError:
        raise ValueError(_UNLABELLED) from None
    if (names != names).any():
        raise ValueError(_UNLABELLED)
    return np.split(np.argsort(numbers, kind="stable"), counts.cumsum()[:-1])
