"""Independent answers, and data to ask them about."""

from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

from benchmarks.nist_linear import exact_ridge


def exact(X, y, lam, intercept=False, weights=None):
    """Coefficients, then any intercept. At λ = 0, the limit: the shortest solution."""
    return exact_ridge(X, y, lam or Fraction(1, 10**120), intercept, weights)


def flat(model):
    coef = np.asarray(model.coef, float)
    return coef if model.intercept is None else np.r_[coef, np.asarray(model.intercept)[None]]


def refit_errors(X, y, lams, labels, intercept=False, weights=None):
    """The mean squared held-out error, by an exact refit for each λ and fold."""
    weights = np.ones(len(X)) if weights is None else weights
    design = np.c_[X, np.ones(len(X))] if intercept else X
    errors = np.zeros(len(lams))
    for label in np.unique(labels):
        held = labels == label
        for i, lam in enumerate(lams):
            coef = exact(X[~held], y[~held], lam, intercept, weights[~held])
            errors[i] += weights[held] @ (y[held] - design[held] @ coef) ** 2
    return errors / weights.sum()


def table(n, d, seed=0, k=None):
    """Correlated columns with offsets, and noisy targets."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) + rng.normal(size=(n, 1)) + 5 * rng.normal(size=d)
    targets = () if k is None else (k,)
    return X, X @ rng.normal(size=(d, *targets)) + rng.normal(size=(n, *targets))


@st.composite
def awkward_problems(draw, most_rows=9, most_units=25):
    """Tall or wide, with any mix of units, offsets, dependent columns and zero weights."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, d = int(rng.integers(4, most_rows + 1)), int(rng.integers(1, 8))
    X, y = rng.integers(-99, 100, (n, d)).astype(float), rng.normal(size=n)
    intercept = bool(rng.random() < 0.5)
    if d > 2 and rng.random() < 0.4:
        X[:, 0] = X[:, 1] + rng.integers(2) * X[:, 2]
    if rng.random() < 0.2:
        X[:, -1] = rng.integers(2)
    if intercept and rng.random() < 0.4:
        X += rng.integers(2, size=d) * 2.0**30
    if rng.random() < 0.5:
        X *= 2.0 ** rng.integers(-most_units, most_units + 1, d)
    weights = np.r_[1, 2, 3, rng.integers(0, 4, n - 3)] if rng.random() < 0.5 else None
    return X, y, intercept, weights


def assert_same_model(found, expected, X, intercept, tolerance):
    """Holds both the coefficients and each column's share of the predictions to `tolerance`."""
    d = X.shape[1]
    spread = abs(X - X.mean(0) * intercept).max(0)
    for scale in 1, spread:
        error, size = (abs(v[:d] * scale).max() for v in (found - expected, expected))
        assert error <= tolerance * size + 1e-100
    if intercept:
        size = abs(expected[-1]) + abs(X).max(0) @ abs(expected[:d]) + (abs(X).max() > 0)
        assert abs(found[-1] - expected[-1]) <= tolerance * size
