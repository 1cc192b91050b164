"""Ridge on a kernel matrix. It runs on the host, in float64."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.core.backend import is_traced
from jaxgd.core.linear import brief
from jaxgd.core.pytrees import pytree
from jaxgd.linalg.backend import EPS, divide
from jaxgd.linalg.data import problems
from jaxgd.linalg.data.penalties import eps_of, refuse_asymmetric
from jaxgd.linalg.data.problems import Regression
from jaxgd.linalg.factorisations.cholesky import factor_and_solve
from jaxgd.linalg.factorisations.svd import times
from jaxgd.linalg.held_out import validation
from jaxgd.linalg.held_out.folds import read_folds
from jaxgd.linalg.results import RidgeCV, checked_edges
from jaxgd.linalg.roots import weighted

_VALUES_AT_ONCE = 2**22


@pytree
class KernelRidge:
    """What `kernel_ridge` returns.

    Attributes:
        dual_coef: Shape (n,), or (n, k) for k targets: a weight for each training row.
        intercept: A scalar, or shape (k,). None when the model has none.
    """

    dual_coef: Any
    intercept: Any = None

    def predict(self, K: Any) -> Any:
        """`K` has the kernel between new rows and the training rows: shape (m, n)."""
        if (K := problems.real(K, "K")).shape[-1:] != (n := len(self.dual_coef),):
            raise ValueError(
                f"K has shape {K.shape}: give it a row for each new point, and a column for each "
                f"of the {n} training rows."
            )
        # Dual coefficients cancel, so float32 would lose the prediction.
        product = (K if is_traced(K) or hasattr(K, "toarray") else np.asarray(K)) @ self.dual_coef
        return product if self.intercept is None else product + self.intercept

    def __repr__(self) -> str:
        return f"KernelRidge(dual_coef={brief(self.dual_coef)}, intercept={brief(self.intercept)})"


def kernel_ridge(
    K: Any, y: Any, lam: Any, *, intercept: bool = False, weights: Any = None
) -> KernelRidge:
    """The model that minimises `Σ weights (y - K a - intercept)² + lam aᵀKa`.

    Args:
        K: Shape (n, n): symmetric and positive semidefinite.
        y, lam, intercept, weights: As for `ridge`.
    """
    problem, whole = _read(K, y, weights, intercept, lam)
    lam, centred = np.asarray(problems.penalty(lam, problem.y.shape[1]), float), whole.centred()
    if not lam.ndim and centred.K.size:
        with np.errstate(all="ignore"):  # a factorisation that fails hands over to the next
            _, dual, condition = factor_and_solve(centred.K, centred.K.diagonal(), lam, centred.y)
        if condition < 1e12:
            return _model(problem, whole, dual)
    values, vectors = centred.spectrum()
    return _model(problem, whole, vectors @ divide(vectors.T @ centred.y, values + lam))


def kernel_ridge_cv(
    K: Any,
    y: Any,
    lams: Any = None,
    *,
    folds: Any = None,
    intercept: bool = False,
    weights: Any = None,
    per_target: bool = False,
) -> RidgeCV:
    """`kernel_ridge` at the λ with the lowest held-out error. The options are `ridge_cv`'s."""
    problem, whole = _read(K, y, weights, intercept, lams)
    given = None if lams is None else np.asarray(problems.grid(lams), float)
    splits = None if folds is None else read_folds(folds, problem)
    validation.check_two(len(whole.y), "rows")
    centred = whole.centred()
    values, vectors = centred.spectrum()
    lams, projected = given, vectors.T @ centred.y
    if lams is None:  # below the kernel's rounding, the errors would be noise
        top = values.max() or 1.0
        least = max(1e-5 * values.min(), centred.eps * centred.trace, 1e-12 * top)
        lams = np.geomspace(min(least, top), 1e3 * top, 100)
    if splits is None:
        errors = _leave_one_out(whole.expanded(vectors), values, projected, lams)
        errors /= whole.weights.sum()
    else:
        errors = _across_folds(whole, splits.pairs(len(problem.y)), lams)
    lam, errors = validation.choose(lams, errors, per_target and not problem.one_target)
    model = _model(problem, whole, vectors @ divide(projected, values + lam))
    return checked_edges(RidgeCV(lam, lams, errors, model), given is not None)


class _Centred(NamedTuple):
    """The same problem with no weights and no intercept."""

    K: np.ndarray
    y: np.ndarray
    trace: float  # before centring, to which the rounding of an eigenvalue is relative
    eps: float

    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues as a column, in which rounding is zero, and the eigenvectors."""
        values, vectors = np.linalg.eigh(self.K)
        if values.min(initial=0) < -max(10 * self.eps * self.trace, 1e-8 * values.max(initial=0)):
            raise ValueError(
                f"K is not positive semidefinite: its eigenvalues run from {values[0]:.3g} to "
                f"{values[-1]:.3g}. Pass similarities, such as exp(-distances**2), not distances."
            )
        return np.where(values > 4 * EPS * self.trace, values, 0)[:, None], vectors


class _Sample(NamedTuple):
    """Those rows that have any weight."""

    K: np.ndarray
    y: np.ndarray
    weights: np.ndarray  # a column
    rows: np.ndarray  # their numbers
    intercept: bool
    eps: float  # of the kernel as it was given

    def subset(self, where: np.ndarray) -> "_Sample":
        own = self.K[np.ix_(where, where)], self.y[where], self.weights[where], self.rows[where]
        return _Sample(*own, self.intercept, self.eps)

    def centred(self) -> _Centred:
        K = weighted(weighted(self.K, *self._how)[0].T, *self._how)[0]
        trace = abs(self.K.diagonal()) @ self.weights[:, 0]
        return _Centred(K, weighted(self.y, *self._how)[0], trace, self.eps)

    @property
    def _how(self) -> tuple[Any, bool]:
        return None if (self.weights == 1).all() else self.weights, self.intercept

    def expanded(self, dual: np.ndarray) -> np.ndarray:
        """Undoes the reflection that took the intercept out, for vectors of the weighted rows."""
        if not self.intercept:
            return dual
        ones = np.sqrt(self.weights / self.weights.sum())
        along = (ones[1:].T @ dual) / (1 + ones[0])
        return np.r_[-(1 + ones[0]) * along, dual - ones[1:] * along]

    def model(self, dual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The dual coefficients and the intercepts, from those of the centred problem."""
        coef = self.weights**0.5 * self.expanded(dual)
        shares = self.weights[:, 0] / self.weights.sum() * self.intercept
        return coef, shares @ self.y - shares @ self.K @ coef


def _read(K: Any, y: Any, weights: Any, intercept: bool, lam: Any) -> tuple[Regression, _Sample]:
    K, y = problems.real(K, "K"), problems.real(y, "y")
    if not y.ndim or K.shape != y.shape[:1] * 2:
        raise ValueError(
            f"K has shape {K.shape} and y has shape {y.shape}: K needs the kernel between every "
            "two rows of y, such as X @ X.T."
        )
    if is_traced((K, y, weights, lam)):
        raise ValueError("Kernel ridge cannot go through jit, vmap or grad: call it outside.")
    problems.check_size(n := len(y), f"K has {len(y):,} rows", "their number")
    problem = Regression.of(K, y, weights, intercept=intercept)
    problem.check_solvable()
    eps = eps_of(K)
    K, y = (
        np.asarray(K.toarray() if hasattr(K, "toarray") else K, float),
        np.asarray(problem.y, float),
    )
    if not (np.isfinite(K).all() and np.isfinite(y).all()):
        raise problem.blame("K")
    refuse_asymmetric(K, "K", eps, "Pass the kernel of the training rows with themselves.")
    weights = np.ones(n) if weights is None else np.asarray(problem.weights, float)
    whole = _Sample(K, y, weights[:, None], np.arange(n), bool(intercept), eps)
    return problem, whole if weights.all() else whole.subset(np.flatnonzero(weights))


def _model(problem: Regression, whole: _Sample, dual: np.ndarray) -> KernelRidge:
    coef = np.zeros(problem.y.shape)
    coef[whole.rows], level = whole.model(dual)
    coef, level = (coef[:, 0], level[0]) if problem.one_target else (coef, level)
    return KernelRidge(coef, level if whole.intercept else None)


def _leave_one_out(vectors: Any, values: Any, projected: Any, lams: np.ndarray) -> np.ndarray:
    """A row's error is its dual coefficient over its diagonal entry of `(K + λI)⁻¹`."""
    inverses = 1 / (values + lams.clip(1e-30 * (values.max() or 1.0)))
    margins, size = (vectors**2 @ inverses).T, max(1, _VALUES_AT_ONCE // projected.size)
    parts = []
    for some in (slice(first, first + size) for first in range(0, len(lams), size)):
        duals = times(vectors, inverses.T[some, :, None] * projected)
        parts.append(np.einsum("lnk,lnk,ln->lk", duals, duals, margins[some] ** -2))
    return np.concatenate(parts)


def _across_folds(whole: _Sample, pairs: Any, lams: np.ndarray) -> np.ndarray:
    errors, total = np.zeros((len(lams), whole.y.shape[1])), 0.0
    for pair in pairs:
        training, held = (
            np.searchsorted(whole.rows, own[np.isin(own, whole.rows)]) for own in pair
        )
        if not len(training):
            raise ValueError("A split in folds has no rows with any weight to train on.")
        centred = (own := whole.subset(training)).centred()
        (values, vectors), weights = centred.spectrum(), whole.weights[held, 0]
        shares = own.weights[:, 0] / own.weights.sum() * own.intercept
        reach = (whole.K[np.ix_(held, training)] - shares @ own.K) * own.weights.T**0.5
        reach, projected = reach @ own.expanded(vectors), vectors.T @ centred.y
        for row, lam in zip(errors, lams, strict=True):
            predicted = reach @ divide(projected, values + lam) + shares @ own.y
            row += weights @ (predicted - whole.y[held]) ** 2
        total += weights.sum()
    return errors / total
