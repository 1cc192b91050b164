import warnings

import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import config_context
from sklearn import linear_model as theirs
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_estimator,
)

import jaxgd
from jaxgd import sklearn as ours
from jaxgd.sklearn import GradientDescentRegressor

ALPHAS = np.geomspace(0.01, 1000, 21)


def problem(n=40, d=6, targets=(), seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, d)) * np.geomspace(0.3, 30, d) + 2
    y = X @ (random.normal(size=(d, *targets)).T / X.std(0)).T + 5
    return X, y + random.normal(size=y.shape), random.uniform(0.1, 3, n)


def assert_alike(a, b, X, *extra, rtol=1e-8):
    pairs = [(getattr(a, name), getattr(b, name)) for name in ("coef_", "intercept_", *extra)]
    for mine, other in [*pairs, (a.predict(X), b.predict(X))]:
        np.testing.assert_allclose(mine, other, rtol, rtol, strict=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [ours.Ridge(), ours.RidgeCV(), ours.RidgeCV(cv=3), GradientDescentRegressor()],
    ids=repr,
)
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 50
    check_dataframe_column_names_consistency(repr(estimator), estimator)


@pytest.mark.parametrize(
    ("mine", "other"),
    [
        (ours.Ridge, theirs.Ridge),
        (ours.RidgeCV, theirs.RidgeCV),
        (GradientDescentRegressor, theirs.Ridge),
    ],
)
def test_parameters_have_scikit_learns_names_and_defaults(mine, other):
    own = {"optimizer": None, "learning_rate": None}
    assert mine().get_params().items() <= (other().get_params() | own).items()


@given(
    st.sampled_from([4, 40]),
    st.sampled_from([(), (1,), (3,)]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
def test_ridge_and_leave_one_out_match(n, targets, intercept, weighted, seed):
    X, y, weights = problem(n, 6, targets, seed)
    data = X, y, weights if weighted else None
    alpha = np.array([1, 5, 20]) if targets == (3,) else 2.0
    a, b = (library.Ridge(alpha, fit_intercept=intercept).fit(*data) for library in (ours, theirs))
    assert_alike(a, b, X)
    options = {"fit_intercept": intercept, "alpha_per_target": targets == (3,) and seed % 2 == 1}
    a, b = (library.RidgeCV(ALPHAS, **options).fit(*data) for library in (ours, theirs))
    assert_alike(a, b, X, "alpha_", "best_score_", rtol=1e-6)


@pytest.mark.parametrize("targets", [(), (2,)])
@pytest.mark.parametrize(
    ("cv", "scoring"),
    [
        (None, "r2"),
        (None, "neg_mean_squared_error"),
        (None, "neg_root_mean_squared_error"),
        (4, None),
        (TimeSeriesSplit(2), "neg_mean_absolute_error"),
    ],
)
def test_splits_and_scorings_match(cv, scoring, targets):
    data = problem(targets=targets)
    fits = (lib.RidgeCV(ALPHAS[::3], cv=cv, scoring=scoring).fit(*data) for lib in (ours, theirs))
    assert_alike(*fits, data[0], "alpha_", "best_score_")


def test_groups_reach_the_splitter():
    (X, y, _), groups = problem(), np.arange(40) % 5
    mine = ours.RidgeCV(cv=GroupKFold(5)).fit(X, y, groups=groups)
    other = theirs.RidgeCV(cv=GroupKFold(5).split(X, y, groups)).fit(X, y)
    assert_alike(mine, other, X, "alpha_", "best_score_")


def test_a_scorer_that_takes_no_weights():
    X, y, weights = problem()

    def scorer(estimator, X, y):
        return -np.mean(abs(estimator.predict(X) - y))

    with warnings.catch_warnings(action="ignore"):
        mine, other = (
            module.RidgeCV(ALPHAS, cv=3, scoring=scorer).fit(X, y, weights)
            for module in (ours, theirs)
        )
    assert (mine.alpha_, mine.best_score_) == pytest.approx((other.alpha_, other.best_score_))


def test_splits_as_masks():
    X, y, _ = problem()
    splits = [(np.arange(40) % 3 != k, np.arange(40) % 3 == k) for k in range(3)]
    mine, other = (module.RidgeCV(ALPHAS, cv=splits).fit(X, y) for module in (ours, theirs))
    assert (mine.alpha_, mine.best_score_) == pytest.approx((other.alpha_, other.best_score_))


def test_groups_are_routed_through_a_pipeline():
    X, y, _ = problem()
    with config_context(enable_metadata_routing=True):
        mine, other = (
            make_pipeline(module.RidgeCV(ALPHAS, cv=GroupKFold(3))).fit(
                X, y, groups=np.arange(40) % 5
            )[-1]
            for module in (ours, theirs)
        )
    assert (mine.alpha_, mine.best_score_) == pytest.approx((other.alpha_, other.best_score_))


def test_sparse_and_float32_input():
    X, y, _ = problem()
    sparse = scipy.sparse.coo_array(X * (X > 3))
    assert_alike(ours.Ridge().fit(sparse, y), theirs.Ridge().fit(sparse.toarray(), y), sparse)
    X, y = np.float32(X), np.float32(y)
    assert_alike(ours.Ridge().fit(X, y), theirs.Ridge().fit(X, y), X, rtol=1e-4)


@pytest.mark.parametrize("estimator", [ours.Ridge(), GradientDescentRegressor(tol=1e-8)], ids=repr)
def test_a_grid_search_over_a_pipeline_matches(estimator):
    X, y, _ = problem(d=3)

    def search(last):
        pipeline = make_pipeline(PolynomialFeatures(interaction_only=True), last)
        grid = {f"{pipeline.steps[-1][0]}__alpha": [0.1, 10, 1000]}
        return GridSearchCV(pipeline, grid, cv=3).fit(pd.DataFrame(X), y)

    mine, other = search(estimator), search(theirs.Ridge())
    scores = (found.cv_results_["mean_test_score"] for found in (mine, other))
    np.testing.assert_allclose(*scores, atol=1e-6)
    np.testing.assert_allclose(mine.predict(X), other.predict(X), atol=1e-5)


@settings(max_examples=10)
@given(st.integers(8, 200), st.integers(1, 12), st.booleans(), st.booleans())
def test_descent_lands_on_ridge_from_raw_columns(n, d, intercept, weighted):
    X, y, weights = problem(n, d)
    data = X, 1e6 * y, weights if weighted else None
    mine = GradientDescentRegressor(3.0, fit_intercept=intercept, tol=1e-9).fit(*data)
    assert mine.status_ is jaxgd.Status.CONVERGED
    assert_alike(mine, theirs.Ridge(3.0, fit_intercept=intercept).fit(*data), X, rtol=1e-6)


def test_descent_spares_a_constant_column_and_an_offset():
    X = np.c_[1.7e9 + np.arange(5), np.full(5, 0.1)]
    model = GradientDescentRegressor(0).fit(X, [1, 3, 5, 7, 9])
    np.testing.assert_allclose(model.coef_, [2, 0], rtol=1e-4)


def test_descent_without_a_penalty_shares_out_a_repeated_column():
    X, y, _ = problem(d=3)
    X = np.c_[X, X[:, 0]]
    mine = GradientDescentRegressor(0, tol=1e-8).fit(X, y)
    assert_alike(mine, theirs.LinearRegression().fit(X, y), X, rtol=1e-6)


def test_descent_warns_when_slow_and_raises_when_it_diverges():
    X, y, _ = problem()
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        slow = GradientDescentRegressor(optimizer=optax.sgd, learning_rate=1e-6).fit(X, y)
    assert (slow.status_, slow.n_iter_) == (jaxgd.Status.MAX_STEPS, 100_000)
    with pytest.raises(jaxgd.ConvergenceError, match="diverged"):
        GradientDescentRegressor(learning_rate=5.0).fit(X, y)


@pytest.mark.parametrize(
    ("estimator", "words"),
    [
        (ours.Ridge(-1), "negative"),
        (GradientDescentRegressor(-1), "negative"),
        (ours.RidgeCV(scoring="neg_mean_absolute_error"), "cv=5"),
        (ours.RidgeCV(cv=3, alpha_per_target=True), "leave-one-out"),
    ],
)
def test_bad_settings_are_refused(estimator, words):
    with pytest.raises(ValueError, match=words):
        estimator.fit(*problem())
