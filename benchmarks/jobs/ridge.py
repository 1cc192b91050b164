"""The closed form: one λ, leave-one-out and k folds."""

import os

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Race, job
from jaxgd.linalg import ridge, ridge_cv

LAMS = np.geomspace(1e-2, 1e6, 100)


def on_host(n, d):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    return X, X @ rng.standard_normal(d) + 30 * rng.standard_normal(n) + 5


def on_gpu(n, d):
    """X and y in float32 for JAX, and the same memory for PyTorch."""
    import torch

    keys = jax.random.split(jax.random.key(0), 3)
    X = jax.random.normal(keys[0], (n, d), jnp.float32)
    y = X @ jax.random.normal(keys[1], (d,)) + 30 * jax.random.normal(keys[2], (n,))
    return X, y, *map(torch.from_dlpack, jax.block_until_ready((X, y)))


def against_scikit_learn(title, X, y, target):
    from sklearn.linear_model import Ridge

    return Race(
        title,
        lambda: ridge(X, y, 1.0, intercept=True).coef,
        {"scikit-learn Ridge": lambda: Ridge(1.0).fit(X, y).coef_},
        target,
        tolerance=1e-7,
    )


@job("11", "cpu")
def one_lam():
    yield against_scikit_learn("ridge 200,000×256, float64", *on_host(200_000, 256), 1.3)


@job("11b", "cpu")
def other_shapes():
    for n, d in (100, 3), (2_000_000, 10), (5_000, 2_000), (500, 20_000):
        yield against_scikit_learn(f"ridge {n:,}×{d:,}, float64", *on_host(n, d), 1)
    X, y = on_host(100_000, 128)
    X = (X + 3 * X[:, :1] + 50) * np.geomspace(1e-2, 1e3, 128)
    yield against_scikit_learn("ridge 100,000×128: correlated, offset, in mixed units", X, y, 1)


@job("12", "gpu")
def one_lam_on_gpu():
    import torch

    X, y, X_torch, y_torch = on_gpu(1_048_576, 1_024)

    def gram_and_cholesky(X, y):
        gram = X.T @ X
        gram.diagonal().add_(1.0)
        coef = torch.cholesky_solve((X.T @ y)[:, None], torch.linalg.cholesky(gram))
        return coef[:, 0].cpu().numpy()

    yield Race(
        "ridge 1,048,576×1,024, float32",
        lambda: ridge(X, y, 1.0).coef,
        {"PyTorch Gram and Cholesky": lambda: gram_and_cholesky(X_torch, y_torch)},
        target=2,
    )
    exact = gram_and_cholesky(X_torch.double(), y_torch.double())
    error = np.linalg.norm(np.asarray(ridge(X, y, 1.0).coef) - exact) / np.linalg.norm(exact)
    print(
        f"  error against float64 {error:.0e}, target 1e-06: {'met' if error < 1e-6 else 'MISSED'}"
    )


def our_cv(X, y, **options):
    cv = ridge_cv(X, y, LAMS, **options)
    return cv.model.coef, cv.errors.min() ** 0.5


@job("13", "cpu")
def leave_one_out():
    from sklearn.linear_model import RidgeCV

    X, y = on_host(200_000, 256)

    def theirs():
        model = RidgeCV(LAMS).fit(X, y)
        return model.coef_, (-model.best_score_) ** 0.5

    yield Race(
        "leave-one-out over 100 λ, 200,000×256, float64",
        lambda: our_cv(X, y, intercept=True),
        {"scikit-learn RidgeCV": theirs},
        target=30,
        tolerance=1e-7,
    )


@job("14", "gpu")
def leave_one_out_on_gpu():
    os.environ["SCIPY_ARRAY_API"] = "1"  # without which scikit-learn refuses PyTorch's tensors
    from sklearn import config_context
    from sklearn.linear_model import RidgeCV

    X, y, X_torch, y_torch = on_gpu(262_144, 512)

    def theirs():
        with config_context(array_api_dispatch=True):
            model = RidgeCV(LAMS).fit(X_torch, y_torch)
        return model.coef_.cpu().numpy(), (-float(model.best_score_)) ** 0.5

    yield Race(
        "leave-one-out over 100 λ, 262,144×512, float32",
        lambda: our_cv(X, y, intercept=True),
        {"scikit-learn on PyTorch": theirs},
        target=25,
        tolerance=1e-2,  # in float32, the peer may pick a neighbouring λ
    )


@job("15", "cpu", "gpu")
def five_folds():
    """himalaya holds a test×train matrix for each λ, so it gets far fewer rows than 13 and 14."""
    from himalaya.backend import set_backend
    from himalaya.ridge import RidgeCV

    if jax.default_backend() == "gpu":
        backend, (X, y, *their_data) = set_backend("torch_cuda"), on_gpu(40_000, 512)
    else:
        backend, their_data = set_backend("numpy"), on_host(4_000, 256)
        X, y = their_data

    def theirs():
        model = RidgeCV(LAMS, cv=5, solver_params={"n_alphas_batch": 5}).fit(*their_data)
        return backend.to_numpy(model.coef_), (-float(model.cv_scores_[0])) ** 0.5

    yield Race(
        f"5 folds over 100 λ, {len(X):,}×{X.shape[1]}, {X.dtype}",
        lambda: our_cv(X, y, folds=5),
        {"himalaya RidgeCV": theirs},
        target=10,
        tolerance=1e-2,
    )
