"""Ridge on a sparse matrix that is too large to factorise, by conjugate gradients."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd.linalg.backend import stop_unless_finite
from jaxgd.linalg.data import problems
from jaxgd.linalg.data.penalties import Penalty
from jaxgd.linalg.data.problems import Regression
from jaxgd.linalg.held_out.folds import Folds

_GOAL, _ACCEPTED = 1e-13, 1e-10  # residuals of the normal equations, beside their right side
_RESTARTS, _ITERATIONS = 5, 4000


def is_needed(problem: Regression, penalty: Penalty | None) -> bool:
    """With a penalty, a wide matrix would have to be made dense."""
    (n, d), most = problem.X.shape, problems.LARGEST
    is_large = min(n, d) > most or (penalty is not None and (d > most or n < d > most**2 // 4 // n))
    return hasattr(problem.X, "toarray") and is_large


def path(problem: Regression, lams: np.ndarray, penalty: Penalty | None) -> tuple[Any, Any]:
    """Coefficients (L, d, k) and intercepts (L, k), for `lams` of shape (L, k)."""
    if penalty is not None:
        penalty.check()
    coef, level = map(np.array, zip(*_models(problem, lams, penalty), strict=True))
    return coef, level


def fold_errors(problem: Regression, lams: np.ndarray, penalty: Any, folds: Folds) -> np.ndarray:
    """The mean squared held-out errors, (L, k)."""
    X, y, weights = problem.X, np.asarray(problem.y, float), _weights(problem)
    errors, total = np.zeros(lams.shape), 0.0
    for training, held in folds.pairs(len(y)):
        own = problem._replace(X=X[training], y=y[training], weights=weights[training])
        own.check_solvable()
        for row, (coef, level) in zip(errors, _models(own, lams, penalty), strict=True):
            row += weights[held] @ (X[held] @ coef + level - y[held]) ** 2
        total += weights[held].sum()
    return errors / total


def _weights(problem: Regression) -> np.ndarray:
    given = problem.weights
    return np.ones(len(problem.y)) if given is None else np.asarray(given, float)


def _models(problem: Regression, lams: np.ndarray, penalty: Penalty | None) -> Iterator[Any]:
    from scipy.sparse import csr_array, diags_array

    X, y, weights = problem.X.astype(float), np.asarray(problem.y, float), _weights(problem)
    (n, d), shares = X.shape, weights / weights.sum() * problem.intercept
    stop_unless_finite(np.r_[X.data, y.ravel()])
    # Only a column that is mostly filled can lie far from zero, and it is cheap to centre.
    origin = (shares @ X) * (np.bincount(X.indices, minlength=d) > n / 2)
    X = X - csr_array(np.ones((n, 1))) @ csr_array(origin[None]) if origin.any() else X
    mean, transposed, level = shares @ X, X.T.tocsr(), shares @ y
    sizes = (weights @ X.power(2) - weights.sum() * mean**2).clip(0)
    matrix: Any = np.ones(d) if penalty is None else penalty.values
    matrix = diags_array(matrix) if matrix.ndim == 1 else matrix

    def pulled(residual: np.ndarray) -> np.ndarray:
        residual = weights * residual
        return transposed @ residual - mean * residual.sum()

    for row in lams:
        coef = np.zeros((d, y.shape[1]))
        for target, lam in enumerate(row):

            def product(w: np.ndarray, lam: float = lam) -> np.ndarray:
                return pulled(X @ w - mean @ w) + lam * (matrix @ w)

            # With no penalty, a preconditioner would lead to another than the shortest solution.
            right = pulled(y[:, target] - level[target])
            coef[:, target] = _solved(product, right, sizes + lam * matrix.diagonal(), lam > 0)
        yield coef, level - (origin + mean) @ coef


def _solved(product: Any, right: np.ndarray, diagonal: np.ndarray, scales: bool) -> np.ndarray:
    """Each restart begins from the true residual, which is checked in every column's own units."""
    from scipy.sparse.linalg import LinearOperator, cg

    unit = (diagonal + (diagonal == 0)) ** -0.5
    scale = unit if scales else np.ones_like(unit)
    operator = LinearOperator((len(right),) * 2, lambda u: scale * product(scale * u), dtype=float)  # pyright: ignore
    w, residual, error = np.zeros_like(right), right, float(right.any())
    for _ in range(_RESTARTS):
        if error <= 10 * _GOAL:
            break
        goal = max(_GOAL, _GOAL / error)
        w = w + scale * cg(operator, scale * residual, rtol=goal, maxiter=_ITERATIONS)[0]
        residual, before = right - product(w), error
        error = max(np.linalg.norm(residual * s) / np.linalg.norm(right * s) for s in (unit, 1))
        if not error < before / 2:
            break
    if not error <= _ACCEPTED:
        raise ValueError(
            f"X is too large to factorise, and conjugate gradients left a relative residual of "
            f"{error:.1e}, where {_ACCEPTED:g} is needed. Raise lam, or scale the columns alike."
        )
    return w
