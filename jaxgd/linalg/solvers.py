"""Ridge by the cheapest method that the data allow."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxgd.core.backend import Array, namespace
from jaxgd.core.tuning import tuning
from jaxgd.linalg.backend import EPS, divide, otherwise, squares
from jaxgd.linalg.data.penalties import Penalty
from jaxgd.linalg.data.rows import Rows, dispatched
from jaxgd.linalg.factorisations.cholesky import factor_and_solve
from jaxgd.linalg.factorisations.generalised import svd_of, svd_of_rows
from jaxgd.linalg.factorisations.refinement import Estimate, penalty_times, refine
from jaxgd.linalg.factorisations.svd import SVD, by_pivoted_qr, factorise_rows
from jaxgd.linalg.moments import Moments, measure, recentred
from jaxgd.linalg.roots import SMALLEST, Root, as_root, easy, from_moments

Model = tuple[Array, Array]  # coef (..., d, k) and intercept (..., k)

_SMALL = 2**14  # entries of X, up to which the last digits cost next to nothing
_FLOAT32_TOLERANCE = 3e-8


def solve_penalised(penalty: Penalty, rows: Rows, lam: Array) -> Model:
    """On data that are not being traced."""
    rows = recentred(rows)
    if (rows.wide and penalty.is_diagonal) or lam.ndim or rows.n * rows.d <= _SMALL:
        return polished(rows, svd_of_rows(rows, penalty), lam, penalty)
    penalty.check()
    moments = measure(rows)
    attempt = _primal(rows, moments, lam, penalty.dense, rough=False)

    def carefully() -> Model:
        root = as_root(rows) if rows.wide else from_moments(rows, moments)
        return polished(rows, svd_of(root, rows.precise, penalty), lam, penalty)

    return otherwise(attempt, carefully)


def solve(rows: Rows, lam: Array) -> Model:
    """For one λ, or one for each target."""
    if lam.ndim:
        return solve_by_svd(rows, lam)[0]
    rows = recentred(rows)
    if rows.wide:
        root = as_root(rows)
        attempt = _dual(root, lam, precise=rows.precise)
        return otherwise(attempt, lambda: polished(rows, by_pivoted_qr(root), lam))
    if _rough_pays(rows):
        attempt = _primal(rows, measure(rows, rough=True), lam, rough=True)
        return otherwise(attempt, lambda: _solve_tall(rows, lam))
    return _solve_tall(rows, lam)


def solve_by_svd(rows: Rows, lam: Array) -> tuple[Model, SVD]:
    rows = recentred(rows)
    svd = factorise_rows(rows)
    return polished(rows, svd, lam), svd


def solve_path(rows: Rows, lams: Array, penalty: Penalty | None = None) -> tuple[Any, SVD]:
    svd = svd_of_rows(recentred(rows), penalty)
    return path(svd, lams), svd


@dispatched
def path(svd: SVD, lams: Array) -> tuple[Array, Array, Array]:
    """Coefficients, intercepts and the degrees of freedom of the coefficients."""
    coef, powers = svd.coef(lams[:, None, None]), svd.values**2
    return coef, svd.centre.intercept(coef), divide(powers, powers + lams * svd.penalised).sum(0)


def _rough_pays(rows: Rows) -> bool:
    if rows.xp is np or rows.precise:
        return False
    return rows.n * rows.d**2 >= tuning().rough_gram_operations and 16 * rows.y.shape[1] <= rows.d


def _solve_tall(rows: Rows, lam: Array) -> Model:
    moments = measure(rows)
    return otherwise(
        _primal(rows, moments, lam, rough=False),
        lambda: polished(rows, by_pivoted_qr(from_moments(rows, moments)), lam),
    )


@dispatched
def _primal(
    rows: Rows, moments: Moments, lam: Array, penalty: Array | None = None, *, rough: bool
) -> tuple[Model, Array]:
    """Cholesky on the normal equations, refined if they are not well conditioned."""
    xp, centre = rows.xp, moments.centre
    gram, sizes, shift = moments.gram, moments.sizes, lam
    if penalty is not None:
        added = lam * (penalty if penalty.ndim == 2 else xp.diag(penalty))
        gram, sizes, shift = gram + added, sizes + added.diagonal(), 0.0
    factor, coef, condition = factor_and_solve(gram, sizes, shift, moments.cross)
    scale = factor.scale[:, 0]
    good = (condition < (1e3 if rough else 1e10)) & (scale.min() ** 2 > SMALLEST)
    if rows.intercept:
        good &= condition * (centre.rounding(rows.d) / scale).max() ** 2 < 0.01
    start = Estimate.of(coef, centre, EPS * condition)
    error, rate = start.error, 10 * start.error
    if rough:
        error, rate, tolerance = 1.0, None, _FLOAT32_TOLERANCE
    elif not rows.precise:
        tolerance = _FLOAT32_TOLERANCE
    elif rows.n * rows.d > _SMALL:
        tolerance = 1e3 * EPS
    else:
        error, tolerance = error * start.imbalance(rows, centre, factor.scale) / 1e3, EPS
    start = start._replace(error=xp.where(good, error, 0))

    def refined() -> Estimate:
        how: Any = {"rate": rate, "tolerance": tolerance, "penalty": penalty}
        return refine(rows, centre, lam, start, factor.solve, factor.scale, **how)

    end = otherwise((start, start.error <= tolerance), refined)
    return (end.coef, end.intercept(centre)), good & (end.error <= tolerance) if rough else good


@dispatched
def _dual(root: Root, lam: Array, *, precise: bool) -> tuple[Model, Array]:
    """`w = Xᵀ (XXᵀ + λI)⁻¹ y`, for fewer rows than columns."""
    xp, X = namespace(root.X), root.X
    if not len(X):  # one row, and an intercept that fits it
        return (X.T @ root.y, root.centre.intercept(X.T @ root.y)), xp.asarray(True)
    kernel = X @ X.T
    factor, shares, condition = factor_and_solve(kernel, kernel.diagonal(), lam, root.y)
    coef = X.T @ shares
    floor = xp.maximum(100 * condition * root.centre.rounding(X.shape[1]).max() ** 2, SMALLEST)
    good = easy(condition, precise) & (factor.scale.min() ** 2 > floor)
    return (coef, root.centre.intercept(coef)), good


def polished(rows: Rows, svd: SVD, lam: Array, penalty: Penalty | None = None) -> Model:
    """The SVD's solution, refined to the last digit unless it is near enough already."""
    if penalty is None or not np.ndim(svd.penalised):
        return _polished(rows, svd, lam, None)
    # Where rounding has given the matrix a trace of a penalty on a free direction, it has none.
    is_free = (svd.penalised == 0)[:, 0] & (svd.values > 0)[:, 0]
    free = svd.basis[:, is_free] / svd.values[is_free].T
    if np.max(lam) * abs(free.T @ penalty_times(penalty.dense, free)).max(initial=0) > 1e-3:
        return (coef := svd.coef(lam)), svd.centre.intercept(coef)
    return _polished(rows, svd, lam, penalty.dense)


@dispatched
def _polished(rows: Rows, svd: SVD, lam: Array, penalty: Array | None) -> Model:
    xp, centre, coef = rows.xp, svd.centre, svd.coef(lam)
    if not rows.precise or not len(svd.values):
        return coef, centre.intercept(coef)
    rows = replace(rows, origin=centre.origin if rows.intercept else None)
    start = Estimate.of(coef, centre, xp.ones(()))
    scale, rate = xp.sqrt((svd.basis * svd.basis) @ svd.values**2), 10 * svd.error
    if penalty is not None:  # the basis is not orthonormal, and only the steps show its error
        scale, rate = xp.sqrt(rows.sum(lambda X, *_: squares(X)))[:, None], None

    def refined() -> Estimate:
        how: Any = {"rate": rate, "tolerance": EPS, "penalty": penalty}
        return refine(rows, centre, lam, start, lambda right: svd.solve(right, lam), scale, **how)

    is_near = easy(svd.error / EPS, True) & (rows.n * rows.d > _SMALL)
    end = otherwise((start, is_near & (penalty is None or penalty.ndim == 1)), refined)
    return end.coef, end.intercept(centre)
