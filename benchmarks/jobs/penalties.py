"""Ridge with a λ for each group, and kernel ridge, beside himalaya."""

import numpy as np

from benchmarks.harness import Race, job
from jaxgd import linalg


def banded(n, sizes, targets):
    """Groups of correlated columns, which differ in how much they explain. Twice `n` rows."""
    rng, groups = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    X = rng.normal(size=(2 * n, len(groups))) + rng.normal(size=(2 * n, len(sizes)))[:, groups]
    strength = np.geomspace(1, 0.01, len(sizes))[groups] / np.sqrt(np.array(sizes)[groups])
    y = X @ (rng.normal(size=(len(groups), targets)) * strength[:, None])
    return X, y + rng.normal(size=y.shape), groups


def groups_race(n, sizes, targets):
    """It gives the error on new rows. himalaya gets the fewest candidates to come within 1%."""
    from himalaya.kernel_ridge import MultipleKernelRidgeCV
    from himalaya.ridge import GroupRidgeCV

    X, y, groups = banded(n, sizes, targets)
    parts = [X[:, groups == group] for group in range(len(sizes))]
    own = {"alphas": np.geomspace(1e-1, 1e5, 10), "progress_bar": False, "local_alpha": False}
    options = {"cv": 5, "solver_params": own, "random_state": 0}

    def error(predictions):
        return np.mean((predictions - y[n:]) ** 2)

    def ours():
        return error(linalg.ridge_cv(X[:n], y[:n], groups=groups, folds=5).model.predict(X[n:]))

    def primal():
        model = GroupRidgeCV("input", **options).fit([part[:n] for part in parts], y[:n])
        return error(model.predict([part[n:] for part in parts]))

    def dual():
        kernels = np.array([part @ part[:n].T for part in parts])
        model = MultipleKernelRidgeCV("precomputed", **options).fit(kernels[:, :n], y[:n])
        return error(model.predict(kernels[:, n:]))

    theirs, goal = primal if n > len(groups) else dual, 1.01 * ours()
    for own["n_iter"] in (3, 5, 10, 20, 50, 100):
        if theirs() <= goal:
            break
    title = f"{len(sizes)} groups, {n:,}×{len(groups):,}, {targets} targets, 5 folds"
    return Race(title, ours, {f"himalaya, {own['n_iter']} candidates": theirs}, 5, 0.03)


def kernel_race(n, targets, folds):
    from himalaya.kernel_ridge import KernelRidgeCV
    from sklearn.metrics.pairwise import rbf_kernel

    rng, lams = np.random.default_rng(0), np.geomspace(1e-3, 1e3, 100)
    X = rng.normal(size=(2 * n, 8))
    y = np.sin(X @ rng.normal(size=(8, targets)) / 2) + rng.normal(size=(2 * n, targets)) / 3
    K = rbf_kernel(X, X[:n])

    def ours():
        model = linalg.kernel_ridge_cv(K[:n], y[:n], lams, folds=folds, per_target=True).model
        return np.mean((model.predict(K[n:]) - y[n:]) ** 2)

    def theirs():
        model = KernelRidgeCV(lams, "precomputed", cv=5, solver_params={"n_alphas_batch": 20})
        return np.mean((model.fit(K[:n], y[:n]).predict(K[n:]) - y[n:]) ** 2)

    method = f"{folds} folds" if folds else "leave-one-out"
    title = f"kernel ridge over 100 λ, {n:,} rows, {targets} targets, {method}"
    return Race(title, ours, {"himalaya, 5 folds": theirs}, 2, 0.1)


@job("groups", "cpu")
def groups():
    yield groups_race(60, [3, 3], 1)
    yield groups_race(1500, [20, 30, 50], 10)
    yield groups_race(300, [500, 1000, 300, 200], 10)


@job("kernel", "cpu")
def kernel():
    for n, targets, folds in (
        (50, 1, None),
        (1500, 1, None),
        (1500, 1, 5),
        (800, 300, None),
        (800, 300, 5),
    ):
        yield kernel_race(n, targets, folds)
