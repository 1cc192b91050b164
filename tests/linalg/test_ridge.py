import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from benchmarks import nist_linear
from jaxgd.linalg import ridge, ridge_cv, ridge_path, solvers
from tests.linalg.references import assert_same_model, awkward_problems, exact, flat, table

STEPS = np.arange(5)[:, None]
UNITS = np.c_[1e4 * np.array([1, 2, 3, 4]), 1e-4 * np.array([1, -1, 1, -1])]


@pytest.mark.usefixtures("dtype")
@pytest.mark.parametrize(
    ("X", "y", "lam", "intercept", "expected"),
    [
        ([[1, 1], [1, 2], [1, 3]], [1, 2, 2], 1, False, [3 / 8, 7 / 12]),
        (1.7e9 + STEPS, [1, 3, 5, 7, 9], 0, True, [2, 1 - 3.4e9]),
        (17 * 10**11 + STEPS, [1, 3, 5, 7, 9], 0, True, [2, 1 - 3.4e12]),
        (UNITS, [2, 1, 4, 3], 0, False, [1e-4, 1e4]),
        ([[1, 1], [2, 2], [3, 3]], [2, 4, 6], 0, False, [1, 1]),
        ([[1, 1], [2, 2], [3, 3]], [2, 4, 6], 1e-300, False, [1, 1]),
        ([[0.1, 1], [0.1, 2], [0.1, 4]], [3, 5, 9], 0, True, [0, 2, 1]),
        ([[0.3, 1], [0.1 + 0.2, 2], [0.3, 4]], [3, 5, 9], 0, True, [0, 2, 1]),
        ([[1, 2, 2]], [9], 0, False, [1, 2, 2]),
        ([[1, 2, 2]], [9], 0, True, [0, 0, 0, 9]),
        ([[0, 0], [0, 0]], [1, 2], 0, False, [0, 0]),
        ([[True], [False]], [3, 1], 0, True, [2, 1]),
    ],
)
def test_known_answers(X, y, lam, intercept, expected):
    model = ridge(X, y, lam, intercept=intercept)
    assert type(model.coef) is np.ndarray
    assert model.coef.dtype == np.float64
    for found in model, ridge_path(X, y, [lam], intercept=intercept)[0]:
        assert_allclose(flat(found), expected, rtol=1e-13, atol=1e-16)


@pytest.mark.parametrize("array", [np.float32, lambda a: jnp.asarray(a, np.float32)])
def test_columns_in_very_different_units_in_float32(array):
    assert_allclose(ridge(array(UNITS), array([2, 1, 4, 3]), 0).coef, [1e-4, 1e4], rtol=2e-7)


@settings(max_examples=150)
@given(awkward_problems(), st.sampled_from([0, 1e-9, 1, 1e6]))
def test_ridge_and_its_path_equal_exact_arithmetic(problem, lam):
    X, y, intercept, weights = problem
    expected, options = (
        exact(X, y, lam, intercept, weights),
        {"intercept": intercept, "weights": weights},
    )
    assert_same_model(flat(ridge(X, y, lam, **options)), expected, X, intercept, 1e-9)
    path = ridge_path(X, y, [3, lam], **options)
    assert_same_model(flat(path[1]), expected, X, intercept, 1e-8)


@pytest.mark.parametrize("name", nist_linear.NAMES)
@pytest.mark.usefixtures("data")
def test_nist_problems_reach_their_ceiling(name):
    X, y, certified = nist_linear.load(name)
    ceiling = nist_linear.digits(exact(X, y, 0), certified)
    assert nist_linear.digits(ridge(X, y, 0).coef, certified) > ceiling - 0.5
    if (X[:, 0] == 1).all():
        found = np.roll(flat(ridge(X[:, 1:], y, 0, intercept=True)), 1)
        assert nist_linear.digits(found, certified) > ceiling - 0.5


@pytest.mark.parametrize(("degree", "tolerance"), [(3, 1e-12), (6, 1e-11), (9, 1e-12)])
def test_large_problems_keep_their_digits_as_conditioning_worsens(degree, tolerance):
    x = np.arange(20.0)[:, None]
    X, y = x ** np.arange(degree + 1), np.cos(x[:, 0])
    model = ridge(np.tile(X, (3000, 1)), np.tile(y, 3000), 0)
    assert_same_model(model.coef, exact(X, y, 0), X, False, tolerance)


def test_well_conditioned_data_are_read_once(monkeypatch):
    for slower in "refine", "by_pivoted_qr":
        monkeypatch.delattr(solvers, slower)
    X, y = table(5000, 10)
    expected = np.linalg.lstsq(np.c_[X, np.ones(5000)], y)[0]
    assert_allclose(flat(ridge(X, y, 0, intercept=True)), expected, rtol=1e-10)


def test_many_columns_in_very_different_units():
    X, y = table(100, 60)
    units = 2.0 ** np.random.default_rng(0).integers(-40, 40, 60)
    for lam, model in zip([0, 1], ridge_path(X * units, y, [0, 1]), strict=True):
        stacked = np.r_[X, np.diag(lam / units)]
        lengths = np.linalg.norm(stacked, axis=0)
        expected = np.linalg.lstsq(stacked / lengths, np.r_[y, np.zeros(60)])[0]
        assert_allclose(model.coef * units * lengths, expected, atol=1e-11 * abs(expected).max())


def test_king_county_gives_the_shortest_solution(data):
    frame = pd.read_csv(data / "real/kc_house_data.csv").drop(columns=["id", "date"])
    y = frame.pop("price")
    found = pd.Series(ridge(frame, y, 0, intercept=True).coef, frame.columns)
    rest = frame.drop(columns="sqft_living")
    Z = (rest - rest.mean()) / rest.std()
    expected = pd.Series(np.linalg.lstsq(Z, y - y.mean())[0], rest.columns) / rest.std()
    parts = ["sqft_above", "sqft_basement"]
    expected["sqft_living"] = expected[parts].sum() / 3
    expected[parts] -= expected["sqft_living"]
    assert_allclose(found, expected[frame.columns], rtol=1e-10)


def test_a_sum_of_large_rounded_columns_is_still_a_dependency():
    start, length, noise = np.random.default_rng(0).random((3, 200))
    start, length = 1.7e9 + 1e7 * start, 100 * length
    model = ridge(np.c_[start, start + length, length], 3 * length + noise, 0, intercept=True)
    assert_allclose(model.coef, [-1, 1, 2], atol=0.01)


def test_a_million_float32_rows_give_the_float64_answer():
    rng = np.random.default_rng(0)
    X = 100 + rng.random((10**6, 1), np.float32) + 1e-3 * rng.random((10**6, 4), np.float32)
    y = X @ np.float32([1, -2, 3, 4])
    Z, target = X.astype(float), y.astype(float)
    expected = np.linalg.lstsq(Z - Z.mean(0), target - target.mean())[0]
    coef = ridge(jnp.asarray(X), jnp.asarray(y), 0, intercept=True).coef
    assert_allclose(coef, expected, rtol=1.2e-7)


@pytest.mark.parametrize("d", [3, 20])
def test_integer_weights_repeat_rows(d):
    X, y = table(8, d)
    counts = [0, 1, 2, 3, 1, 1, 5, 2]
    repeated = ridge(X.repeat(counts, 0), y.repeat(counts), 0.5, intercept=True)
    assert_allclose(flat(ridge(X, y, 0.5, intercept=True, weights=counts)), flat(repeated), 1e-11)


@pytest.mark.parametrize("k", [1, 3])
def test_many_targets_with_one_lam_or_one_each(k):
    X, y = table(12, 4, k=k)
    for lam in 2.0, np.arange(k):
        model = ridge(X, y, lam, intercept=True)
        each = [exact(X, y[:, j], float((lam * np.ones(k))[j]), True) for j in range(k)]
        assert_allclose(flat(model), np.transpose(each), rtol=1e-12, strict=True)
    path = ridge_path(X, y, [1, 2], intercept=True)
    assert (path.coef.shape, path.intercept.shape) == ((2, 4, k), (2, k))
    assert_allclose(path.predict(X)[1], ridge(X, y, 2, intercept=True).predict(X), strict=True)


@pytest.mark.parametrize("d", [4, 30])
def test_degrees_of_freedom_are_the_trace_of_the_hat_matrix(d):
    X, lams = table(10, d)[0], [0, 0.5, 1e9]
    X[:, 0] = X[:, 1]
    traces = [ridge(X, np.eye(10), lam, intercept=True).predict(X).trace() for lam in lams]
    freedom = ridge_path(X, X[:, 0], lams, intercept=True).degrees_of_freedom
    assert_allclose(freedom, traces, rtol=1e-10)
    assert freedom[0] == min(d, 10)


def test_a_jax_matrix_gives_jax_output_in_the_promoted_dtype(dtype):
    X, y = table(6, 2)
    narrow = jnp.asarray(X, np.float32), jnp.asarray(y, np.float32)
    for model, expected in [
        (ridge(*narrow, 1.0), np.float32),
        (ridge(narrow[0], y, 1), dtype),
        (ridge(jnp.eye(2, dtype=int), jnp.arange(2), 1), dtype),
        (ridge_path(*narrow, [1.0])[0], np.float32),
        (ridge_cv(*narrow).model, np.float32),
    ]:
        assert isinstance(model.coef, jax.Array)
        assert model.coef.dtype == expected
    assert jnp.zeros(1).dtype == dtype


@pytest.mark.parametrize("library", [pd, pl])
def test_a_model_from_a_frame_matches_columns_by_name(library):
    frame = library.DataFrame({"a": [1, 2, 3, 5], "b": [0.5, 0, 1, 1]})
    y = 2 * frame["a"] - frame["b"]
    for model in ridge(frame, y, 0), ridge_path(frame, y, [0])[0], ridge_cv(frame, y, [0]).model:
        assert_allclose(model.predict(frame), y, rtol=1e-13)
        assert_allclose(model.predict(frame[["b", "a"]]), y, rtol=1e-13)


@pytest.mark.parametrize("kind", [scipy.sparse.csc_matrix, scipy.sparse.coo_array])
@pytest.mark.parametrize("shape", [(600, 30), (30, 600)])
def test_sparse_equals_dense(kind, shape, tune):
    tune(densified_entries=0)
    X = kind(scipy.sparse.random_array(shape, density=0.03, rng=0))
    weights, y = np.random.default_rng(0).random((2, shape[0]))
    for fit in [
        lambda X: ridge(X, y, 0),
        lambda X: ridge(X, y, 0.1, intercept=True, weights=weights),
        lambda X: ridge_path(X, y, [0, 1], intercept=True),
        lambda X: ridge_cv(X, y, [0.1, 1], intercept=True, weights=weights),
        lambda X: ridge_cv(X, y, [0.1, 1], folds=3, intercept=True),
    ]:
        for found, expected in zip(*map(jax.tree.leaves, (fit(X), fit(X.toarray()))), strict=True):
            assert_allclose(found, expected, atol=1e-11, strict=True)


def test_memory_grows_with_neither_the_rows_nor_the_grid(tune):
    tune(host_block_entries=2**15)

    def peak(n, count, folds):
        X, y = table(n, 8)
        tracemalloc.start()
        ridge_cv(X, y, np.geomspace(1, 10, count), folds=folds, intercept=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    for folds in None, 3:
        assert peak(200_000, 10, folds) < 1.2 * peak(20_000, 10, folds)
    assert peak(1000, 5120, None) < 1.5 * peak(1000, 512, None)


def test_results_have_short_reprs():
    X, y = table(20, 50)
    assert len(repr(ridge_path(X, y, np.arange(100)))) < 120
    assert repr(ridge_cv(X, y, [2])).startswith("RidgeCV(lam=2, model=Linear(coef=[")
