"""`ridge_cv` with a λ for each group of columns."""

from typing import Any

import jax
import numpy as np

from jaxgd.linalg import iterative, solvers
from jaxgd.linalg.backend import EPS, squares
from jaxgd.linalg.data.penalties import Penalty
from jaxgd.linalg.data.placement import deliver, placed
from jaxgd.linalg.data.problems import Regression
from jaxgd.linalg.data.rows import Rows, dispatched
from jaxgd.linalg.held_out import validation
from jaxgd.linalg.held_out.folds import Folds
from jaxgd.linalg.held_out.groups import Groups, fold_error, learn, leave_one_out_error, read_groups
from jaxgd.linalg.moments import recentred
from jaxgd.linalg.results import Presentation, RidgeCV


def ridge_cv(
    problem: Regression,
    presentation: Presentation,
    dtype: Any,
    labels: Any,
    lams: Any,
    folds: Folds | None,
    per_target: bool,
) -> RidgeCV:
    groups, (n, d) = read_groups(labels, problem.X.shape[1]), problem.X.shape
    if iterative.is_needed(problem, Penalty(np.ones(d), EPS)):
        raise ValueError(f"groups needs dense factors, and X is {n:,}×{d:,}: use fewer columns.")
    targets = [slice(i, i + 1) for i in range(problem.y.shape[1])] if per_target else [slice(None)]
    found = []
    for own in targets:
        with placed(problem._replace(y=problem.y[:, own]), dtype) as rows:
            found.append(_fitted(rows, groups, None if lams is None else np.asarray(lams), folds))
    lam, errors, bounds, coef, level = zip(*found, strict=True)
    model = presentation.model(np.concatenate(coef, -1), np.concatenate(level, -1))
    lam, lams, errors = (np.stack(v, -1) if per_target else v[0] for v in (lam, bounds, errors))
    result = RidgeCV(lam, lams, errors, model, tuple(groups.labels.tolist()))
    with placed(problem, dtype):
        return deliver(result, problem, dtype)


def _fitted(rows: Rows, groups: Groups, lams: Any, folds: Folds | None) -> tuple[Any, ...]:
    validation.check_two(rows.count, "rows")
    centred = recentred(rows)
    if folds is None:
        error = leave_one_out_error(centred, groups)
    else:
        error = fold_error(validation.root_pairs(rows, folds), groups)
    lam, lowest, bounds = learn(error, groups, jax.device_get(_sizes(centred)), lams)
    model = solvers.solve_penalised(Penalty(lam[groups.of_column], EPS), rows, np.ones(()))
    return lam, np.array([lowest]), bounds, *jax.device_get(model)


@dispatched
def _sizes(rows: Rows) -> Any:
    """About the diagonal of the centred XᵀX."""
    return rows.sum(lambda X, _, weights: squares(X if weights is None else X * weights**0.5))
