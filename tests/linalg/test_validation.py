import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import cross_val_predict

from jaxgd.linalg import ridge, ridge_cv
from tests.linalg.references import awkward_problems, flat, refit_errors, table


@settings(max_examples=40)
@given(awkward_problems(most_rows=7, most_units=12))
def test_errors_equal_exact_refits(problem):
    X, y, intercept, weights = problem
    lams, each = [0, 1e-6, 10], np.arange(len(X))
    for folds, labels in (None, each), (each % 3, each % 3):
        cv = ridge_cv(X, y, lams, folds=folds, intercept=intercept, weights=weights)
        assert_allclose(cv.errors, refit_errors(X, y, lams, labels, intercept, weights), 1e-6)


def awkward(kind):
    (X, y), weights = table(6 if "wide" in kind else 10, 8 if "wide" in kind else 3), np.ones(10)
    if kind == "zero weight":
        weights[2] = 0
    elif kind == "column of one row":
        X[1:, 0] = 0
    elif kind == "outlying cell":
        X[3, 1] = 999_999_999
    elif kind == "outlying row":
        X[3] *= 1e8
    elif kind == "heavy row":
        weights[3] = 1e14
    elif kind == "wide with a repeated row":
        X[1] = X[0]
    return X, y, weights[: len(X)]


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        *("zero weight", "column of one row", "outlying cell", "outlying row", "heavy row"),
        *("wide", "wide with a repeated row"),
    ],
)
def test_leave_one_out_where_leverage_nears_one(kind, intercept):
    (X, y, weights), lams = awkward(kind), [0, 1e-15, 1]
    cv = ridge_cv(X, y, lams, intercept=intercept, weights=weights)
    assert_allclose(
        cv.errors, refit_errors(X, y, lams, np.arange(len(X)), intercept, weights), 1e-7
    )


def test_more_rows_with_their_own_column_than_can_be_refitted(tune):
    tune(refit_operations=0)
    X, y = table(30, 2)
    X, lams = np.c_[X, np.eye(30, 20)], [0, 1e-12, 1]
    cv, refits = (ridge_cv(X, y, lams, folds=folds, intercept=True) for folds in (None, 30))
    assert_allclose(cv.errors, refits.errors, rtol=1e-9)


@pytest.mark.parametrize("own_columns", [0, 10])
def test_every_outlier_is_refitted_however_many(tune, own_columns):
    tune(refit_operations=0)
    X, y = table(60, 14)
    X[range(12), range(12)] = 999_999_999
    X, lams = np.c_[X, np.eye(60, own_columns)[::-1]], [1e-3, 1]
    cv, refits = (ridge_cv(X, y, lams, folds=folds, intercept=True) for folds in (None, 60))
    assert_allclose(cv.errors, refits.errors, rtol=1e-7)


def test_it_agrees_with_scikit_learn():
    (X, y), lams = table(103, 7), np.geomspace(0.01, 100, 5)
    theirs = RidgeCV(lams, store_cv_results=True).fit(X, y)
    cv = ridge_cv(X, y, lams, intercept=True)
    assert_allclose(cv.errors, theirs.cv_results_.mean(0), rtol=1e-10)
    assert cv.lam == theirs.alpha_
    for k in 5, 13:
        errors = [np.mean((cross_val_predict(Ridge(lam), X, y, cv=k) - y) ** 2) for lam in lams]
        assert_allclose(ridge_cv(X, y, lams, folds=k, intercept=True).errors, errors, rtol=1e-10)


def test_folds_take_any_labels():
    (X, y), labels = table(9, 2), np.array([*"cabbacbac"])
    assert_allclose(ridge_cv(X, y, [1], folds=labels).errors, refit_errors(X, y, [1], labels))


def test_folds_resolve_errors_far_below_the_spread_of_y():
    X = table(30, 3)[0]
    y, lams = X @ [1, 2, 3] + 1e-7 * np.cos(np.arange(30)), [0, 1e-6]
    expected = refit_errors(X, y, lams, np.arange(30) // 10)
    assert_allclose(ridge_cv(X, y, lams, folds=3).errors, expected, rtol=1e-6)


@pytest.mark.parametrize("folds", [None, 4])
@pytest.mark.parametrize(("weight", "lams"), [(1e11, [1, 1e11]), (1, [1e-15, 2e-15])])
@pytest.mark.parametrize("d", [5, 50])
def test_the_model_is_ridge_at_the_chosen_lam(folds, weight, lams, d):
    X, y = table(20, d)
    options = {"intercept": True, "weights": weight * np.linspace(1, 2, 20)}
    cv = ridge_cv(X, y, lams, folds=folds, **options)
    assert cv.lam == lams[cv.errors.argmin()]
    assert_allclose(flat(cv.model), flat(ridge(X, y, cv.lam, **options)), rtol=1e-10)


@pytest.mark.parametrize("folds", [None, 3])
def test_many_targets_share_a_lam_or_choose_their_own(folds):
    X, y = table(30, 4, k=2)
    y[:, 1] = np.cos(np.arange(30))
    lams = np.geomspace(0.01, 1e4, 300)
    alone = [ridge_cv(X, target, lams, folds=folds, intercept=True) for target in y.T]
    own = ridge_cv(X, y, lams, folds=folds, intercept=True, per_target=True)
    assert own.lam.tolist() == [cv.lam for cv in alone] != [own.lam[0]] * 2
    assert_allclose(own.errors.T, [cv.errors for cv in alone], strict=True)
    assert_allclose(flat(own.model).T, [flat(cv.model) for cv in alone])
    shared = ridge_cv(X, y, lams, folds=folds, intercept=True)
    assert_allclose(shared.errors, own.errors.mean(1), strict=True)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("d", [15, 60])
def test_the_default_grid_finds_the_best_lam_in_any_units(unit, d):
    X, y = table(30, d)
    y += 5 * np.cos(np.arange(30))
    best = ridge_cv(X, y, np.geomspace(1e-12, 1e12, 2000)).errors.min()
    assert ridge_cv(unit * X, y).errors.min() == pytest.approx(best, rel=2e-3)


@pytest.mark.parametrize("folds", [None, 3])
def test_columns_too_faint_to_square_do_no_harm(folds):
    X, y = table(30, 6)
    X *= [1, 1, 1, 1e-100, 1e-158, 1e-250]
    found, expected = (ridge_cv(A, y, [0.1, 1], folds=folds) for A in (X, X[:, :3]))
    assert_allclose(found.errors, expected.errors, rtol=1e-12)
    assert_allclose(found.model.predict(X), expected.model.predict(X[:, :3]), rtol=1e-12)
