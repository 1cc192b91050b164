"""The public functions for data that can be read more than once."""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from jaxgd.core.backend import Array, is_traced, namespace
from jaxgd.core.linear import Linear
from jaxgd.linalg import solvers
from jaxgd.linalg.autodiff.transformations import RidgeSolver, run
from jaxgd.linalg.data.placement import answer_dtype, deliver, placed
from jaxgd.linalg.data.problems import Regression, grid, penalty, split
from jaxgd.linalg.data.sparse import narrowed
from jaxgd.linalg.factorisations.svd import factorise_rows
from jaxgd.linalg.held_out import validation
from jaxgd.linalg.held_out.leverage import leave_one_out_errors
from jaxgd.linalg.moments import recentred
from jaxgd.linalg.results import Presentation, RidgeCV, RidgePath

_ONE = RidgeSolver(solvers.solve, solvers.solve_by_svd, is_path=False)
_PATH = RidgeSolver(lambda *given: solvers.solve_path(*given)[0], solvers.solve_path, is_path=True)


def ridge(X: Any, y: Any, lam: Any, *, intercept: bool = False, weights: Any = None) -> Linear:
    """The linear model that minimises `Σ weights (y - X coef - intercept)² + lam ‖coef‖²`.

    At `lam=0`, where many models fit equally well, it is the one with the shortest `coef`.
    Works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        X: Shape (n, d): a list, a NumPy or JAX array, a data frame or a SciPy sparse matrix.
        y: Shape (n,), or (n, k) for k targets.
        lam: The penalty, as scikit-learn's `alpha`: one number, or one for each target.
        intercept: Whether to fit one. It is never penalised.
        weights: Shape (n,). A weight of 2 counts a row twice.

    Returns:
        NumPy float64 arrays. If X is a JAX array or anything is traced, JAX arrays of the promoted
        dtype.
    """
    problem, presentation, dtype = _read(X, y, lam, intercept, weights)
    lam = penalty(lam, problem.y.shape[1])
    problem, lift = narrowed(problem)

    def arrange(coef: Array, level: Array) -> Linear:
        return presentation.model(lift(coef), level)

    return run(_ONE, problem, lam, dtype, arrange)


def ridge_path(
    X: Any, y: Any, lams: Any, *, intercept: bool = False, weights: Any = None
) -> RidgePath:
    """`ridge` at each of `lams`, shape (L,), from one factorisation."""
    problem, presentation, dtype = _read(X, y, lams, intercept, weights)
    lams = grid(lams)
    problem, lift = narrowed(problem)

    def arrange(coef: Array, level: Array, freedom: Array) -> RidgePath:
        penalties = namespace(coef).asarray(lams, coef.dtype)
        return presentation.path(penalties, lift(coef), level, freedom)

    return run(_PATH, problem, lams, dtype, arrange)


def ridge_cv(
    X: Any,
    y: Any,
    lams: Any = None,
    *,
    folds: Any = None,
    intercept: bool = False,
    weights: Any = None,
    per_target: bool = False,
) -> RidgeCV:
    """`ridge` at the λ with the lowest mean squared error on held-out rows.

    Args:
        lams: Shape (L,). By default, 100 values that span the squared singular values of X.
        folds: None for exact leave-one-out, a count of folds of consecutive rows, or a label for
            each row. A row is held out with all of its weight.
        per_target: Whether each column of y gets its own λ.
    """
    problem, presentation, dtype = _read(X, y, lams, intercept, weights)
    lams = None if lams is None else grid(lams)
    if is_traced((problem[:3], lams)) or isinstance(folds, Tracer):
        raise ValueError(
            "ridge_cv cannot go through jit, vmap or grad: call it outside, "
            "or score the models of ridge_path yourself."
        )
    folds = None if folds is None else split(folds, len(problem.y))
    problem, lift = narrowed(problem)
    with placed(problem, dtype) as rows:
        if folds is None:
            validation.check_two(rows.count, "rows")
            rows = recentred(rows)
            svd = factorise_rows(rows)
            lams = validation.grid_for(svd, lams)
            errors = leave_one_out_errors(rows, svd, lams)
        else:
            roots = validation.fold_roots(rows, folds)
            svd, lams, errors = validation.across_folds(roots, lams, rows.intercept, rows.precise)
        lam, errors = validation.choose(lams, errors, per_target and not problem.one_target)
        coef, level = jax.device_get(solvers.polished(rows, svd, np.asarray(lam)))
        model = presentation.model(lift(coef), level)
        return deliver(RidgeCV(lam, lams, errors, model), problem, dtype)


def _read(
    X: Any, y: Any, lam: Any, intercept: bool, weights: Any
) -> tuple[Regression, Presentation, Any]:
    problem = Regression.of(X, y, weights, intercept=intercept)
    problem.check_solvable()
    if hasattr(problem.X, "toarray") and is_traced((problem.y, problem.weights, lam)):
        raise ValueError("A sparse X cannot go through jit, vmap or grad: pass X.toarray().")
    presentation = Presentation(problem.intercept, problem.one_target, problem.columns)
    return problem, presentation, answer_dtype(problem, lam)
