"""Exact leave-one-out: a row's error is its residual over its margin, one minus its leverage.

Both are split into their value at λ = 0 and what λ adds. For a row that the model can fit exactly
the first parts are zero, and the ratio of the second keeps its digits however small λ is.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.core.backend import Array, namespace
from jaxgd.core.tuning import tuning
from jaxgd.linalg.backend import EPS, divide, squares
from jaxgd.linalg.data.penalties import Penalty
from jaxgd.linalg.data.rows import Rows, Term, dispatched
from jaxgd.linalg.factorisations.svd import SVD, factorise
from jaxgd.linalg.held_out.validation import fold_errors, fold_roots, in_pieces
from jaxgd.linalg.roots import merge


def leave_one_out_errors(
    rows: Rows, svd: SVD, lams: np.ndarray, penalty: Penalty | None = None
) -> np.ndarray:
    """The weighted mean squared errors, (λ, k), for recentred rows and their SVD.

    A row whose margin is lost in rounding, such as a wild outlier, is held out like a fold.
    """
    count, doubts = rows.count, []

    def by_formula(rows: Rows) -> np.ndarray:
        def errors(some: np.ndarray) -> Array:
            shares, doubt = jax.device_get(_by_formula(rows, svd, some, count))
            doubts.append(doubt)
            return shares

        return in_pieces(errors, lams, svd)

    errors = by_formula(rows)
    if not any(doubts) and (penalty is None or np.isfinite(errors).all()):
        return errors
    trust = np.asarray(_trust(rows, svd, lams.min(keepdims=True)))
    # Outliers have the smallest margins. Past them come rows that alone use some column, which
    # the formula gets right, and which can be too many to refit.
    d, m = svd.basis.shape
    most, raw = max(8, tuning().refit_operations // (m * m * d + 2**18)), replace(rows, origin=None)
    worst = np.argsort(trust)[: np.count_nonzero(trust < 1)]
    if len(worst) > most and _each_adds_rank(raw, worst[most:], svd):
        worst = worst[:most]
    others = np.delete(np.arange(rows.n), worst)
    held, rest = fold_roots(raw, worst[:, None]), fold_roots(raw, [others])
    refitted = fold_errors(held, lams, rows.intercept, True, rest, penalty) if held else 0
    refitted = refitted / float(svd.centre.weight)
    return refitted + (by_formula(rows.subset(others)) if rest else np.zeros_like(errors))


def _each_adds_rank(rows: Rows, some: np.ndarray, svd: SVD) -> bool:
    """Whether these rows have a leverage of exactly one, unlike outliers."""
    rest = fold_roots(rows, [np.delete(np.arange(rows.n), some)])
    left = factorise(merge(rest, rows.intercept, True), True)
    return bool(np.count_nonzero(svd.values) - np.count_nonzero(left.values) >= len(some))


@dispatched
def _by_formula(rows: Rows, svd: SVD, lams: Array, count: int) -> tuple[Array, Array]:
    """These rows' share of the mean squared errors, and the number of rows in doubt."""
    # If the model can fit every row, every margin at λ = 0 is exactly zero: nothing is in doubt.
    saturated = (svd.values > 0).sum() + rows.intercept >= count
    formula, k = _formula(svd, lams, rows.intercept, saturated), svd.y.shape[1]

    def term(X: Array, y: Array, weights: Array | None) -> Any:
        errors, trust = formula(X, y, weights)
        errors = errors.reshape(len(y), -1)
        errors = errors if weights is None else errors * weights**0.5
        return squares(errors), (trust < 1).sum(dtype=np.float64)

    sums, doubt = rows.sum(term, width=len(lams) * k, sparse=True)
    return sums.reshape(-1, k) / svd.centre.weight, doubt * ~saturated


@dispatched
def _trust(rows: Rows, svd: SVD, lams: Array) -> Array:
    formula = _formula(svd, lams, rows.intercept, False)
    return rows.each(lambda *block: formula(*block)[1])


def _formula(svd: SVD, lams: Array, intercept: bool, saturated: Array) -> Term:
    """From a block, to its errors (rows, λ, k) and each row's least margin over the least safe."""
    xp, powers, (d, m), k = namespace(svd.y), svd.values**2, svd.basis.shape, svd.y.shape[1]
    to_unit, offset = divide(svd.basis, svd.values.T), svd.centre.offset
    # At λ = 0, a row that is fitted exactly gives 0/0, and the limit is wanted.
    lams = xp.maximum(lams, 1e-30 * xp.where(powers > 0, powers, 1).min(initial=1.0))
    # The share of each direction that each λ gives up, after a first column for all of it.
    given_up = xp.concatenate([xp.ones((m, 1)), svd.penalised * lams / (powers + lams)], axis=1)
    unexplained = (given_up[:, :, None] * svd.y[:, None]).reshape(m, (len(lams) + 1) * k)
    noise = 4 * (svd.error + EPS * m**0.5)

    def formula(X: Array, y: Array, weights: Array | None) -> tuple[Array, Array]:
        weight = 1.0 if weights is None else weights
        if hasattr(X, "toarray"):
            U = X @ to_unit - offset[:d] @ to_unit
        else:
            U = (X - offset[:d] if intercept else X) @ to_unit
        added = (U @ unexplained).reshape(len(y), -1, k)
        U *= U
        margins = U @ given_up
        margins *= weight
        residual = y - offset[d:] - added[:, 0]
        margin = 1 - margins[:, :1] - weight * intercept / svd.centre.weight
        fitted = ((margin <= noise) | saturated) & (weight > 0)
        quiet = (weight * residual**2 <= noise**2 * squares(svd.y)) | saturated
        errors, margins = added[:, 1:], margins[:, 1:]
        errors += xp.where(fitted & quiet, 0, residual)[:, None]
        margins += xp.where(fitted, 0, margin)
        trust = margins[:, lams.argmin()] / xp.minimum(1e8 * noise, 1e-3)
        return errors / margins[:, :, None], trust

    return formula
