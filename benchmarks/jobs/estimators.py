"""jaxgd's scikit-learn estimators beside scikit-learn's own, each through `fit`."""

import numpy as np

from benchmarks.harness import Race, job


def regression(n, d):
    """Columns with a correlation of 0.3, standardised as the iterative peers need."""
    rng = np.random.default_rng(0)
    X = 0.7**0.5 * rng.normal(size=(n, d)) + 0.3**0.5 * rng.normal(size=(n, 1))
    return X, X @ rng.normal(size=d) + 3 + 4 * rng.normal(size=n)


def race(title, ours, peers, n, d, tolerance=1e-6):
    X, y = regression(n, d)

    def fitting(estimator):
        return lambda: estimator.fit(X, y).coef_

    peers = {name: fitting(peer) for name, peer in peers.items()}
    return Race(f"{title}, {n:,} x {d}", fitting(ours), peers, 1, tolerance)


@job("estimators", "cpu")
def estimators():
    from sklearn import linear_model as theirs

    from jaxgd import sklearn as ours

    for size in (500, 10), (20_000, 50), (100_000, 256):
        yield race("Ridge", ours.Ridge(), {"scikit-learn": theirs.Ridge()}, *size)

    alphas = np.geomspace(0.01, 1000, 30)
    for cv, title in (None, "leave-one-out"), (5, "5 folds"):
        for size in (500, 10), (20_000, 50):
            mine, peer = (library.RidgeCV(alphas, cv=cv) for library in (ours, theirs))
            yield race(f"RidgeCV, {title} over 30 alphas", mine, {"scikit-learn": peer}, *size)

    # SGDRegressor is left out: it does not come within this tolerance of the minimum.
    peers = {f'Ridge(solver="{name}")': theirs.Ridge(solver=name) for name in ("sag", "lsqr")}
    for size in (500, 10), (20_000, 50):
        yield race("descent", ours.GradientDescentRegressor(), peers, *size, tolerance=3e-3)
