"""The public functions for data that can be read more than once."""

import functools
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from jaxgd.core.backend import Array, is_traced, namespace
from jaxgd.core.linear import Linear
from jaxgd.core.precision import lenient
from jaxgd.linalg import iterative, solvers
from jaxgd.linalg.autodiff.stacked import stacked
from jaxgd.linalg.autodiff.transformations import RidgeSolver, run
from jaxgd.linalg.data import problems
from jaxgd.linalg.data.penalties import Penalty, read_penalty
from jaxgd.linalg.data.placement import answer_dtype, deliver, placed, solve_now
from jaxgd.linalg.data.problems import Regression, grid
from jaxgd.linalg.data.sparse import narrowed
from jaxgd.linalg.factorisations.generalised import svd_of_rows
from jaxgd.linalg.held_out import by_group, validation
from jaxgd.linalg.held_out.folds import Folds, read_folds
from jaxgd.linalg.held_out.leverage import leave_one_out_errors
from jaxgd.linalg.moments import recentred
from jaxgd.linalg.results import Presentation, RidgeCV, RidgePath, checked_edges

_ONE = RidgeSolver(solvers.solve, solvers.solve_by_svd, is_path=False)
_PATH = RidgeSolver(lambda *given: solvers.solve_path(*given)[0], solvers.solve_path, is_path=True)


def ridge(
    X: Any, y: Any, lam: Any, *, intercept: bool = False, weights: Any = None, penalty: Any = None
) -> Linear:
    """The linear model that minimises `Σ weights (y - X coef - intercept)² + lam ‖coef‖²`.

    At `lam=0`, where many models fit equally well, it is the one with the shortest `coef`.
    Works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        X: Shape (n, d): a list, a NumPy or JAX array, a data frame or a SciPy sparse matrix.
        y: Shape (n,), or (n, k) for k targets.
        lam: The penalty, as scikit-learn's `alpha`: one number, or one for each target.
        intercept: Whether to fit one. It is never penalised.
        weights: Shape (n,). A weight of 2 counts a row twice.
        penalty: `P`, for `lam coefᵀ P coef` in place of `lam ‖coef‖²`: a positive semidefinite
            matrix (d, d), or its diagonal (d,), in which a zero leaves a column unpenalised.

    Returns:
        NumPy float64 arrays. If X is a JAX array or anything is traced, JAX arrays of the promoted
        dtype.
    """
    problem, presentation, dtype = _read(X, y, (lam, penalty), intercept, weights)
    lam = problems.penalty(lam, problem.y.shape[1])
    if penalty is not None and is_traced((problem[:3], lam, penalty)):
        return _traced_with_penalty(problem, lam, penalty, presentation, dtype)
    own = read_penalty(penalty, problem.X.shape[1], problem.columns)
    if iterative.is_needed(problem, own):
        coef, level = _iterated(problem, np.broadcast_to(lam, (1, problem.y.shape[1])), own)
        return presentation.model(coef[0], level[0])
    if own is not None:
        solver = functools.partial(solvers.solve_penalised, own)
        return solve_now(solver, problem, lam, dtype, presentation.model)
    problem, lift = narrowed(problem)

    def arrange(coef: Array, level: Array) -> Linear:
        return presentation.model(lift(coef), level)

    return run(_ONE, problem, lam, dtype, arrange)


def ridge_path(
    X: Any, y: Any, lams: Any, *, intercept: bool = False, weights: Any = None, penalty: Any = None
) -> RidgePath:
    """`ridge` at each of `lams`, shape (L,), from one factorisation."""
    problem, presentation, dtype = _read(X, y, (lams, penalty), intercept, weights)
    lams = grid(lams)
    if penalty is not None and is_traced((problem[:3], lams, penalty)):
        raise ValueError(
            "ridge_path with a penalty cannot go through jit, vmap or grad: use jax.vmap on ridge."
        )
    own = read_penalty(penalty, problem.X.shape[1], problem.columns)
    if iterative.is_needed(problem, own):
        coef, level = _iterated(problem, _for_each_target(problem, lams), own)
        return presentation.path(np.asarray(lams), coef, level, np.full(len(lams), np.nan))
    problem, lift = narrowed(problem, own)

    def arrange(coef: Array, level: Array, freedom: Array) -> RidgePath:
        penalties = namespace(coef).asarray(lams, coef.dtype)
        return presentation.path(penalties, lift(coef), level, freedom)

    if own is not None:
        return solve_now(functools.partial(_path_with, own), problem, lams, dtype, arrange)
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
    penalty: Any = None,
    groups: Any = None,
) -> RidgeCV:
    """`ridge` at the λ with the lowest mean squared error on held-out rows.

    It warns if that lies at the edge of the `lams` that it was given.

    Args:
        lams: Shape (L,). By default, 100 values that span the squared singular values of X.
        folds: None for exact leave-one-out, a count of folds of consecutive rows, a label for each
            row, one of scikit-learn's splitters, or its pairs of training and held-out rows. A row
            is held out with all of its weight.
        per_target: Whether each column of y gets its own λ.
        groups: A label for each column. Each group gets its own λ, which is found by the gradient
            of the held-out error, between the smallest and the largest of any `lams`.
    """
    problem, presentation, dtype = _read(X, y, (lams, penalty), intercept, weights)
    lams = None if lams is None else grid(lams)
    if is_traced((problem[:3], lams, penalty)) or isinstance(folds, Tracer):
        raise ValueError(
            "ridge_cv cannot go through jit, vmap or grad: call it outside, "
            "or score the models of ridge_path yourself."
        )
    splits = None if folds is None else read_folds(folds, problem)
    own = read_penalty(penalty, problem.X.shape[1], problem.columns)
    each = per_target and not problem.one_target
    if groups is not None:
        if own is not None:
            raise ValueError("groups learns the penalty itself: leave out penalty.")
        found = by_group.ridge_cv(problem, presentation, dtype, groups, lams, splits, each)
    elif iterative.is_needed(problem, own):
        found = _iterated_cv(problem, presentation, lams, splits, each, own)
    else:
        found = _on_grid(problem, presentation, dtype, lams, splits, each, own)
    return checked_edges(found, lams is not None)


def _on_grid(
    problem: Regression,
    presentation: Presentation,
    dtype: Any,
    lams: Any,
    folds: Folds | None,
    per_target: bool,
    penalty: Penalty | None,
) -> RidgeCV:
    problem, lift = narrowed(problem, penalty)
    with placed(problem, dtype) as rows:
        if folds is None:
            validation.check_two(rows.count, "rows")
            rows = recentred(rows)
            lams = validation.grid_for(svd := svd_of_rows(rows, penalty), lams)
            errors = leave_one_out_errors(rows, svd, lams, penalty)
        elif folds.training is None:
            roots, how = validation.fold_roots(rows, folds.held), (rows.intercept, rows.precise)
            svd, lams, errors = validation.across_folds(roots, lams, *how, penalty)
        else:
            lams = validation.grid_for(svd := svd_of_rows(recentred(rows), penalty), lams)
            pairs = validation.root_pairs(rows, folds)
            errors = validation.across_pairs(pairs, lams, rows.precise, penalty)
        lam, errors = validation.choose(lams, errors, per_target)
        coef, level = jax.device_get(solvers.polished(rows, svd, np.asarray(lam), penalty))
        model = presentation.model(lift(coef), level)
        return deliver(RidgeCV(lam, lams, errors, model), problem, dtype)


def _iterated(problem: Regression, lams: np.ndarray, penalty: Penalty | None) -> Any:
    with placed(problem, None):
        return iterative.path(problem, np.asarray(lams, float), penalty)


def _iterated_cv(
    problem: Regression,
    presentation: Presentation,
    lams: Any,
    folds: Folds | None,
    per_target: bool,
    penalty: Penalty | None,
) -> RidgeCV:
    if lams is None or folds is None:
        raise ValueError(
            "X is too large to factorise, so each λ of each fold takes a solve of its own: pass "
            "folds and a short list of lams."
        )
    with placed(problem, None):
        errors = iterative.fold_errors(problem, _for_each_target(problem, lams), penalty, folds)
        lam, errors = validation.choose(lams := np.asarray(lams, float), errors, per_target)
        coef, level = iterative.path(
            problem, np.broadcast_to(lam, (1, problem.y.shape[1])), penalty
        )
    return RidgeCV(lam, lams, errors, presentation.model(coef[0], level[0]))


def _path_with(penalty: Penalty, rows: Any, lams: Array) -> Any:
    return solvers.solve_path(rows, lams, penalty)[0]


def _for_each_target(problem: Regression, lams: Array) -> np.ndarray:
    return np.asarray(lams, float)[:, None].repeat(problem.y.shape[1], 1)


def _traced_with_penalty(
    problem: Regression, lam: Array, penalty: Any, presentation: Presentation, dtype: Any
) -> Linear:
    (larger, origin), d = stacked(problem, lam, penalty), problem.X.shape[1]

    @lenient()
    def arrange(coef: Array, level: Array) -> Linear:
        level = coef[d] - origin @ coef[:d] if problem.intercept else level
        return presentation.model(coef[:d], level.astype(dtype))

    return run(_ONE, larger, np.zeros(()), dtype, arrange)


def _read(
    X: Any, y: Any, penalties: tuple[Any, Any], intercept: bool, weights: Any
) -> tuple[Regression, Presentation, Any]:
    problem = Regression.of(X, y, weights, intercept=intercept)
    problem.check_solvable()
    if hasattr(problem.X, "toarray") and is_traced((problem.y, problem.weights, penalties)):
        raise ValueError("A sparse X cannot go through jit, vmap or grad: pass X.toarray().")
    presentation = Presentation(problem.intercept, problem.one_target, problem.columns)
    lam, penalty = penalties
    return (
        problem,
        presentation,
        answer_dtype(problem, lam, penalty if is_traced(penalty) else None),
    )
