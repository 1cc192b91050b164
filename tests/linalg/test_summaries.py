import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxgd.linalg import Summary, ridge, ridge_cv, ridge_path, summarize
from tests.linalg.references import assert_same_model, awkward_problems, exact, flat, table

X, y = table(200, 4)


def blocks(size, *arrays):
    return ([a[i : i + size] for a in arrays] for i in range(0, arrays[0].shape[0], size))


@settings(max_examples=60)
@given(awkward_problems(most_rows=25), st.integers(1, 12), st.sampled_from([0, 1]))
def test_any_cut_into_blocks_equals_exact_arithmetic(problem, size, lam):
    X, y, intercept, weights = problem
    summary = summarize(blocks(size, X, y, *[weights] * (weights is not None)))
    model = summary.ridge(lam, intercept=intercept)
    assert_same_model(flat(model), exact(X, y, lam, intercept, weights), X, intercept, 1e-8)


def test_large_offsets_cost_no_digits():
    shifted = np.c_[X + 1.7e12, 1.7e9 + np.arange(200), np.full(200, 0.1)]
    model = summarize(blocks(7, shifted, y + 1e9)).ridge(0, intercept=True)
    assert_allclose(flat(model), exact(shifted, y + 1e9, 0, True), rtol=1e-11)


def test_summaries_merge_in_any_order_and_survive_a_trip_between_processes():
    parts = [pickle.loads(pickle.dumps(summarize(*block))) for block in blocks(13, X, y)]
    expected = ridge_path(X, y, [0, 5], intercept=True)
    for total in sum(parts), sum(parts[9:]) + sum(parts[8::-1]):
        path = total.ridge_path([0, 5], intercept=True)
        assert repr(total) == "Summary(200 rows, 4 columns)"
        for field in "coef", "intercept", "degrees_of_freedom":
            assert_allclose(getattr(path, field), getattr(expected, field), rtol=1e-12)


@pytest.mark.parametrize("intercept", [False, True])
def test_folds_from_a_stream(intercept):
    for summary, folds in [
        (summarize(blocks(7, X, y), folds=3), np.arange(200) % 3),
        (Summary.as_folds(summarize(*block) for block in blocks(50, X, y)), 4),
    ]:
        found = summary.ridge_cv(intercept=intercept)
        expected = ridge_cv(X, y, folds=folds, intercept=intercept)
        assert_allclose(found.errors, expected.errors, rtol=1e-10)
        assert_allclose(flat(found.model), flat(expected.model), rtol=1e-10)


def test_memory_maps_sparse_blocks_and_reused_buffers(tmp_path):
    np.save(tmp_path / "X.npy", X)

    def through_one_buffer():
        buffer = np.empty((2, 4))
        for buffer[:], targets in blocks(2, X, y):
            yield buffer, targets
        yield buffer[:0], y[:0]

    for summary in [
        summarize(np.load(tmp_path / "X.npy", mmap_mode="r"), y),
        summarize(blocks(30, scipy.sparse.csr_array(X), y)),
        summarize(through_one_buffer()),
    ]:
        assert_allclose(summary.ridge(1).coef, ridge(X, y, 1).coef, rtol=1e-11)


def test_a_summary_does_not_grow_with_the_rows():
    assert len(pickle.dumps(summarize([(X, y)] * 200))) < 8 * len(pickle.dumps(summarize(X, y)))


FRAME = pd.DataFrame(X, columns=[*"abcd"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: summarize(X), "Pass X and y"),
        (lambda: summarize([X]), r"In block 0: Each block must be \(X, y\)"),
        (lambda: summarize(iter([])), "no blocks"),
        (lambda: summarize([(X, y), (X[:, :3], y)]), r"In block 1: .* \(4,\) .* \(3,\)"),
        (lambda: summarize([(X, y), (X, y * np.nan)]), "In block 1: y has NaN"),
        (lambda: summarize([(FRAME, y), (FRAME[[*"bacd"]], y)]), "another order"),
        (lambda: summarize(X, y) + summarize(X, y, folds=2), "1 folds and the other 2"),
        (lambda: summarize(X, y).ridge_cv(), "no folds"),
        (lambda: summarize(X, y, folds=10**9), "1,?000"),
    ],
)
def test_bad_streams_are_refused_with_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
