"""Penalties, groups, kernels, splitters and large sparse matrices."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import model_selection
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

import jaxgd
from jaxgd.linalg import kernel_ridge, kernel_ridge_cv, ridge, ridge_cv, ridge_path, summarize

pytestmark = pytest.mark.filterwarnings("ignore:The best λ")
rational = np.vectorize(Fraction, otypes=[object])


def exactly(X, y, lam, P, weights, intercept):
    """The coefficients and then any intercept, by elimination in rational numbers."""
    P = np.diag(P) if P.ndim == 1 else P
    X, P = (np.c_[X, np.ones(len(X))], np.pad(P, (0, 1))) if intercept else (X, P)
    X, y, P, weights = map(rational, (X, y, P * 1.0, weights))
    system = np.c_[(X.T * weights) @ X + Fraction(lam) * P, (X.T * weights) @ y]
    for i in range(len(system)):
        system[i] /= system[i, i]
        others = np.arange(len(system)) != i
        system[others] -= np.outer(system[others, i], system[i])
    return system[:, -1].astype(float)


def flat(model):
    return np.r_[model.coef, [] if model.intercept is None else model.intercept]


def differences(d, order=2):
    D = np.diff(np.eye(d), order, axis=0)
    return D.T @ D


def raw(seed, n, d, spread=3):
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-spread, spread, d)
    X = (rng.normal(size=(n, d)) + rng.choice([0, 1e4], d)) * scale
    return X, X @ (rng.normal(size=d) / scale) + rng.normal(size=n), rng


def test_a_zero_leaves_a_column_unpenalised():
    model = ridge([[1, 1], [1, 2], [1, 3]], [1, 2, 2], 1, penalty=[0, 1])
    assert_allclose(model.coef, [1, 1 / 3], rtol=1e-15)


@settings(max_examples=150)
@given(
    st.integers(0, 10**6), st.sampled_from([5, 20]), st.integers(-6, 10), st.booleans(),
    st.sampled_from(["diagonal", "differences", "low rank", "full"]),
)  # fmt: skip
def test_a_penalty_agrees_with_exact_arithmetic(seed, n, power, intercept, kind):
    X, y, rng = raw(seed, n, 6)
    L = rng.integers(-5, 6, (4 if kind == "low rank" else 8, 6))
    P = {"diagonal": np.r_[0, 10 ** rng.uniform(-6, 6, 4), 0], "differences": differences(6)}
    P, lam, weights = P.get(kind, L.T @ L), 10.0**power, rng.integers(1, 4, n) * 1.0
    expected = exactly(X, y, lam, P, weights, intercept)
    own = {"intercept": intercept, "penalty": P}
    model = ridge(X, y, lam, weights=weights, **own)
    scale = np.r_[np.linalg.norm(X, axis=0), [n**0.5] * intercept]
    size = abs(expected * scale).max()
    assert_allclose(flat(model) * scale, expected * scale, 0, size * (1e-14 if n > 6 else 1e-8))
    summary = summarize(X, y, weights=weights)
    for other in ridge_path(X, y, [lam], weights=weights, **own)[0], summary.ridge(lam, **own):
        assert_allclose(flat(other) * scale, expected * scale, 0, size * 1e-7)


def test_strong_smoothing_of_a_long_series_keeps_its_digits():
    y, P = 1e3 + np.cumsum(np.random.default_rng(0).normal(size=40)), differences(40)
    expected = exactly(np.eye(40), y, 1e13, P, np.ones(40), False)
    assert_allclose(ridge(np.eye(40), y, 1e13, penalty=sp.csr_array(P)).coef, expected, 1e-14)
    line = np.polyval(np.polyfit(np.arange(40), y, 1), np.arange(40))
    assert_allclose(ridge(np.eye(40), y, 1e30, penalty=P / 3).coef, line, 1e-11)


@pytest.mark.parametrize("n", [9000, 30])
def test_a_column_that_the_free_ones_explain_gets_no_coefficient(n):
    X, y, _ = raw(0, n, 3)
    model = ridge(np.c_[X, X[:, 0] * 3], y, 1e-9, penalty=[0, 0, 0, 1], intercept=True)
    assert_allclose(model.coef, [*ridge(X, y, 0, intercept=True).coef, 0], 1e-8, 1e-12)


def refitted(X, y, pairs, weights, **options):
    """The mean squared held-out error, with a fit for each split."""
    errors, total = 0, 0
    for train, test in pairs:
        model = ridge(X[train], y[train], weights=weights[train], **options)
        errors += weights[test] @ (model.predict(X[test]) - y[test]) ** 2
        total += weights[test].sum()
    return np.mean(errors) / total


SPLITTERS = {
    "leave one out": None,
    "shuffled": model_selection.KFold(4, shuffle=True, random_state=0),
    "in time": model_selection.TimeSeriesSplit(3),
}


@pytest.mark.parametrize("folds", SPLITTERS.values(), ids=SPLITTERS)
@pytest.mark.parametrize("d", [5, 50])
def test_held_out_errors_are_those_of_refits(folds, d):
    X, y, rng = raw(1, 24, d, spread=1)
    weights, pairs = (
        rng.integers(1, 4, 24) * 1.0,
        [*(folds or model_selection.LeaveOneOut()).split(X)],
    )
    for P in None, differences(d), np.arange(d) * 1.0:
        own = {"intercept": True, "penalty": P}
        cv = ridge_cv(X, y, [0.1, 30], folds=folds, weights=weights, **own)
        expected = [refitted(X, y, pairs, weights, lam=lam, **own) for lam in cv.lams]
        assert_allclose(cv.errors, expected, rtol=1e-7)


@pytest.mark.parametrize("folds", SPLITTERS.values(), ids=SPLITTERS)
@pytest.mark.parametrize("d", [9, 90])
def test_each_group_gets_the_lam_with_the_lowest_error(folds, d):
    rng, groups = np.random.default_rng(2), np.tile(["a", "c", "b"], d // 3)
    X = rng.normal(5, size=(40, d)) * np.tile([1e3, 1, 1e-3], d // 3)
    y = X @ (rng.normal(size=(d, 2)) * np.tile([1e-3, 0, 300], d // 3)[:, None]) + rng.normal(
        size=(40, 2)
    )
    weights, pairs = (
        rng.integers(0, 4, 40) * 1.0,
        [*(folds or model_selection.LeaveOneOut()).split(X)],
    )
    cv = ridge_cv(X, y, groups=groups, folds=folds, weights=weights, intercept=True)

    def error(lam):
        P = lam[np.searchsorted(cv.groups, groups)]
        return refitted(X, y, pairs, weights, lam=1, penalty=P, intercept=True)

    assert cv.groups == ("a", "b", "c")
    assert_allclose(cv.errors, error(cv.lam), rtol=1e-6)
    assert min(error(cv.lam * 1.5**step) for step in [*np.eye(3), *-np.eye(3)]) > 0.9999 * cv.errors
    assert cv.errors < ridge_cv(X, y, folds=folds, weights=weights, intercept=True).errors.min()
    alone = ridge_cv(X, y[:, 1], groups=groups, folds=folds)
    each = ridge_cv(X, y, groups=groups, folds=folds, per_target=True)
    assert_allclose(each.model.coef[:, 1], alone.model.coef)


def test_a_lam_on_the_edge_is_reported():
    X, y, _ = raw(0, 50, 3, spread=0)
    with pytest.warns(UserWarning, match="at the edge of lams"):
        cv = ridge_cv(X, y, [1e3, 1e4, 1e5], intercept=True)
    assert (cv.at_edge, "edge" in repr(cv)) == (True, True)
    assert not ridge_cv(X, y, [0, 1e4, 1e5], intercept=True).at_edge


def test_derivatives_reach_lam_and_the_weights_of_a_penalty():
    X, y, _ = raw(3, 30, 4, spread=0)

    def first(lam, P):
        return ridge(X, y, lam, penalty=P, intercept=True).coef[0]

    p, P = np.array([1.0, 0, 3, 9]), differences(4)
    slopes = jax.grad(first, (0, 1))(2.0, jnp.asarray(p))
    assert_allclose(slopes[0], (first(2.001, p) - first(1.999, p)) / 0.002, rtol=1e-3)
    assert_allclose(slopes[1] @ p, 2 * slopes[0], rtol=1e-4)
    model = jax.jit(lambda lam: ridge(X, y, lam, penalty=P, intercept=True))(2.0)
    assert_allclose(flat(model), flat(ridge(X, y, 2, penalty=P, intercept=True)), rtol=1e-5)


@pytest.mark.parametrize(
    ("P", "message"),
    [
        ([1, -1], "negative at column 1"),
        ([[1, 2], [2, 1]], "not positive semidefinite"),
        ([[0, 1], [1, 1]], "not positive semidefinite"),
        ([[1, -1], [0, 1]], r"not symmetric: it has -1 at row 0, column 1"),
        ([[1, np.nan], [0, 1]], "NaN"),
        ([[1, -1]], r"pass D\.T @ D"),
    ],
)
def test_a_bad_penalty_is_refused(P, message):
    for n in (3, 9000):
        with pytest.raises(ValueError, match=message):
            ridge(*raw(0, n, 2)[:2], 1, penalty=P)


def test_a_model_prints_its_names_and_predicts_by_them():
    frame = pd.DataFrame({"a": [1.0, 2, 4], "b": [0.0, 1, 0]})
    model = ridge(frame, 2 * frame.a - frame.b, 0, penalty=pd.Series({"b": 1, "a": 0}))
    assert repr(model) == "Linear(coef={'a': 2, 'b': -1}, intercept=None)"
    other = frame[["b", "a"]].assign(note="x")
    assert_allclose(model.predict(other), [2, 3, 8])
    assert model.predict(other.iloc[1]) == pytest.approx(3)
    fit = jaxgd.minimize(jaxgd.costs.least_squares, model, frame, frame.a)
    assert_allclose(fit.params.predict(other), frame.a, atol=1e-5)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        model.predict(frame[["a"]])


def test_kernel_ridge_equals_scikit_learns():
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(40, 3)), rng.normal(size=(40, 2)), rng.integers(0, 3, 40)
    for lam in 0.1, [0.1, 5]:
        theirs = KernelRidge(alpha=lam, kernel="rbf").fit(X, y, weights).predict(X[:5] + 1)
        ours = kernel_ridge(rbf_kernel(X), y, lam, weights=weights)
        assert_allclose(ours.predict(rbf_kernel(X[:5] + 1, X)), theirs, rtol=1e-9)


@pytest.mark.parametrize("folds", SPLITTERS.values(), ids=SPLITTERS)
@pytest.mark.parametrize("intercept", [False, True])
def test_a_linear_kernel_gives_ridge(folds, intercept):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(3, size=(30, 4)), rng.normal(9, size=(30, 2)), rng.integers(0, 3, 30)
    own = {"folds": folds, "intercept": intercept, "weights": weights, "per_target": True}
    ours, theirs = kernel_ridge_cv(X @ X.T, y, [0.1, 9], **own), ridge_cv(X, y, [0.1, 9], **own)
    assert_allclose(ours.errors, theirs.errors, rtol=1e-8)
    assert_allclose(ours.model.predict(X @ X.T), theirs.model.predict(X), rtol=1e-8)
    exact = kernel_ridge(X @ X.T, y, 0, intercept=intercept).predict(X @ X.T)
    assert_allclose(exact, ridge(X, y, 0, intercept=intercept).predict(X), rtol=1e-8)


def test_what_is_no_kernel_is_refused():
    x = np.arange(5.0)
    with pytest.raises(ValueError, match="K is not symmetric"):
        kernel_ridge(np.outer(x + 1, x + 2), x, 1)
    with pytest.raises(ValueError, match="not positive semidefinite"):
        kernel_ridge_cv(abs(x - x[:, None]), x)
    with pytest.raises(ValueError, match="between every two rows"):
        kernel_ridge(np.ones((5, 2)), x, 1)


def test_a_large_sparse_problem_meets_its_normal_equations():
    rng = np.random.default_rng(0)
    X, y = sp.random_array((20_000, 20_000), density=1e-4, rng=rng), rng.normal(size=20_000)
    w = ridge(X, y, 1).coef
    assert np.linalg.norm(X.T @ (y - X @ w) - w) < 1e-12 * np.linalg.norm(X.T @ y)
    P = sp.diags_array([-np.ones(19_999), np.ones(20_000), -np.ones(19_999)], offsets=[-1, 0, 1])
    with pytest.raises(ValueError, match="not positive semidefinite"):
        ridge(X, y, 1, penalty=P)


@pytest.mark.parametrize(
    "P", [None, np.arange(20.0), differences(20)], ids=["I", "vector", "matrix"]
)
def test_iteration_gives_the_closed_form(P, monkeypatch):
    X, y, rng = raw(0, 200, 20)
    X[:, 1:] *= rng.random((200, 19)) < 0.2
    X[:, 0], y = 1.7e9 + rng.normal(size=200), np.c_[y, rng.normal(size=200)]
    own = {"intercept": True, "weights": rng.random(200), "penalty": P}
    expected = ridge_cv(X, y, [1, 100], folds=3, per_target=True, **own)
    monkeypatch.setattr("jaxgd.linalg.iterative.is_needed", lambda *_: True)
    cv = ridge_cv(sp.csr_array(X), y, [1, 100], folds=3, per_target=True, **own)
    assert_allclose(cv.errors, expected.errors, rtol=1e-6)
    assert_allclose(cv.model.coef, expected.model.coef, rtol=1e-5)
    path = ridge_path(sp.csr_array(X), y[:, 0], [cv.lam[0]], **own)
    assert_allclose(path.coef[0], expected.model.coef[:, 0], rtol=1e-5)


def test_a_residual_that_is_too_large_is_an_error(monkeypatch):
    monkeypatch.setattr("jaxgd.linalg.iterative._ITERATIONS", 1)
    X = sp.random_array((17_000, 17_000), density=1e-4, rng=0)
    with pytest.raises(ValueError, match="left a relative residual"):
        ridge(X, np.ones(17_000), 1e-6)


@pytest.mark.parametrize("lam", [1e-3, 1e4, 1e14])
@pytest.mark.parametrize(
    "P", [differences(5), np.array([0, 1, 1e3, 0, 1e-3])], ids=["matrix", "vector"]
)
def test_many_rows_agree_with_exact_arithmetic(lam, P):
    X, y, _ = raw(4, 40, 5)
    model = ridge(np.tile(X, (100, 1)), np.tile(y, 100), lam, penalty=P, intercept=True)
    assert_allclose(flat(model), exactly(X, y, lam, P, np.full(40, 100.0), True), rtol=1e-9)
