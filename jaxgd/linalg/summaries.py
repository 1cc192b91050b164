"""Ridge on data that pass by once, a block at a time."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgd.core.arrays import is_table
from jaxgd.core.linear import Linear, check_columns
from jaxgd.linalg import solvers
from jaxgd.linalg.backend import stop_unless_finite
from jaxgd.linalg.data import problems
from jaxgd.linalg.data.penalties import Penalty, read_penalty
from jaxgd.linalg.data.placement import answer_dtype, placed
from jaxgd.linalg.data.problems import Regression, grid
from jaxgd.linalg.factorisations.generalised import svd_of
from jaxgd.linalg.factorisations.svd import SVD
from jaxgd.linalg.held_out import validation
from jaxgd.linalg.results import Presentation, RidgeCV, RidgePath, checked_edges
from jaxgd.linalg.roots import Root, merge, uncentred

_MOST_SPARE_FOLDS = 1000  # a block may be short of rows, which other blocks then bring
_MERGED_AT_ONCE = 8  # a merge costs d³ however few rows it adds


@contextlib.contextmanager
def _solving() -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # a factorisation that fails hands over to the next
            yield
    except FloatingPointError:
        raise ValueError(problems.OUT_OF_RANGE) from None


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """All that ridge needs of some rows, in about d² numbers. `a + b` summarises the rows of both.

    The methods mean what the functions of the same name do, and return NumPy float64.

    Attributes:
        n_rows: The number of rows behind it.
        columns: The names of the columns, if X was a data frame.
    """

    n_rows: int
    columns: tuple[str, ...] | None
    _shapes: tuple[tuple[int, ...], tuple[int, ...]]  # of a row of X, and of y
    _folds: tuple[tuple[Root, ...], ...]  # each fold's roots, not all merged yet

    @classmethod
    def as_folds(cls, summaries: Iterable["Summary"]) -> "Summary":
        """The summary of all their rows, in which each of them is one fold."""
        parts = list(summaries)
        validation.check_two(len(parts), "folds")
        folds = tuple(sum(part._folds, ()) for part in parts)
        return replace(functools.reduce(_joined, parts), _folds=folds)

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        if len(self._folds) != len(other._folds):
            raise ValueError(
                f"One summary has {len(self._folds)} folds and the other {len(other._folds)}: "
                "summarise both with the same number."
            )
        total = _joined(self, other)
        folds = (a + b for a, b in zip(self._folds, other._folds, strict=True))
        return replace(total, _folds=tuple(_merged(fold, _MERGED_AT_ONCE) for fold in folds))

    def __radd__(self, other: int) -> "Summary":
        return self if other == 0 else NotImplemented  # for sum()

    @_solving()
    def ridge(self, lam: Any, *, intercept: bool = False, penalty: Any = None) -> Linear:
        lam = np.asarray(problems.penalty(lam, np.prod(self._shapes[1], dtype=int)), np.float64)
        return self._model(self._factorised(intercept, penalty), lam, intercept)

    @_solving()
    def ridge_path(self, lams: Any, *, intercept: bool = False, penalty: Any = None) -> RidgePath:
        lams = np.asarray(grid(lams), np.float64)
        coef, level, freedom = solvers.path(self._factorised(intercept, penalty), lams)
        stop_unless_finite(coef)
        return self._presentation(intercept).path(lams, coef, level, freedom)

    @_solving()
    def ridge_cv(
        self,
        lams: Any = None,
        *,
        intercept: bool = False,
        per_target: bool = False,
        penalty: Any = None,
    ) -> RidgeCV:
        """Cross-validation over the summary's own folds."""
        if len(self._folds) < 2:
            raise ValueError(
                "This summary has no folds: pass folds= to summarize, or use Summary.as_folds."
            )
        roots = [_root(fold, intercept) for fold in self._folds if fold]
        given, own = None if lams is None else grid(lams), self._penalty(penalty)
        svd, lams, errors = validation.across_folds(roots, given, bool(intercept), True, own)
        lam, errors = validation.choose(lams, errors, per_target and bool(self._shapes[1]))
        found = RidgeCV(lam, lams, errors, self._model(svd, lam, intercept))
        return checked_edges(found, given is not None)

    def __repr__(self) -> str:
        d, folds = self._shapes[0][0], len(self._folds)
        return f"Summary({self.n_rows:,} rows, {d} columns{f', {folds} folds' * (folds > 1)})"

    def _penalty(self, given: Any) -> Penalty | None:
        return read_penalty(given, self._shapes[0][0], self.columns)

    def _factorised(self, intercept: bool, penalty: Any) -> SVD:
        roots = sum(self._folds, ())
        if not roots:
            raise ValueError("This summary has no rows with any weight: there is nothing to fit.")
        return svd_of(_root(roots, intercept), True, self._penalty(penalty))

    def _presentation(self, intercept: bool) -> Presentation:
        return Presentation(bool(intercept), not self._shapes[1], self.columns)

    def _model(self, svd: SVD, lam: Any, intercept: bool) -> Linear:
        coef = svd.coef(lam)
        stop_unless_finite(coef)
        return self._presentation(intercept).model(coef, svd.centre.intercept(coef))


def summarize(X: Any, y: Any = None, *, weights: Any = None, folds: int | None = None) -> Summary:
    """Reads the rows once, in memory that does not grow with their number.

    Args:
        X: What `ridge` takes, a memory map included. Or, without `y`, an iterable of blocks,
            each `(X, y)` or `(X, y, weights)`.
        folds: A number of folds for `Summary.ridge_cv`. Rows are dealt to them in turn.
    """
    count = 1 if folds is None else problems.fold_count(folds)
    if y is not None:
        return _summarize_block(Regression.of(X, y, weights, intercept=True), count, 0)
    if weights is not None or hasattr(X, "shape") or is_table(X) or not isinstance(X, Iterable):
        raise ValueError("Pass X and y, or only an iterable of (X, y) or (X, y, weights) blocks.")
    total = None
    for number, block in enumerate(X):
        try:
            if not isinstance(block, tuple | list) or len(block) not in (2, 3):
                raise ValueError("Each block must be (X, y) or (X, y, weights).")
            problem = Regression.of(*block, intercept=True)
            part = _summarize_block(problem, count, 0 if total is None else total.n_rows)
            total = part if total is None else total + part
        except ValueError as error:
            raise ValueError(f"In block {number}: {error}") from None
    if total is None:
        raise ValueError("There were no blocks. An iterator is empty once it has been read.")
    return total


def _summarize_block(problem: Regression, count: int, rows_before: int) -> Summary:
    (n, d), k = problem.X.shape, problem.y.shape[1]
    if count > max(n, _MOST_SPARE_FOLDS):
        raise ValueError(f"folds is {count:,}, but X has only {n:,} rows: ask for fewer folds.")
    problems.check_size(d, f"X has {d:,} columns", "a summary's")
    with placed(problem, answer_dtype(problem, None)) as rows:
        rows, folds = replace(rows, precise=True), []
        for fold in range(count):
            roots = validation.fold_roots(rows, [slice((fold - rows_before) % count, None, count)])
            roots = jax.tree.map(np.array, tuple(roots))
            jax.tree.map(stop_unless_finite, roots)
            folds.append(roots)
    return Summary(n, problem.columns, ((d,), () if problem.one_target else (k,)), tuple(folds))


def _joined(a: Summary, b: Summary) -> Summary:
    """All but the folds of their sum."""
    check_columns(a.columns, b.columns)
    if a._shapes != b._shapes:
        raise ValueError(
            "Rows of X and y had shapes {} and {} before, and now have {} and {}: "
            "keep them the same.".format(*a._shapes, *b._shapes)
        )
    return replace(a, n_rows=a.n_rows + b.n_rows, columns=a.columns or b.columns)


@_solving()
def _merged(roots: tuple[Root, ...], at_least: int) -> tuple[Root, ...]:
    return (merge(roots, True),) if len(roots) >= at_least else roots


def _root(roots: tuple[Root, ...], intercept: bool) -> Root:
    root = merge(roots, True)
    return root if intercept else uncentred(root)
