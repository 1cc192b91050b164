"""Sparse data with more columns than rows, too large to make dense."""

from collections.abc import Callable

import numpy as np

from jaxgd.core.backend import Array
from jaxgd.core.tuning import tuning
from jaxgd.linalg.data.placement import placed
from jaxgd.linalg.data.problems import Regression
from jaxgd.linalg.data.rows import Rows
from jaxgd.linalg.factorisations.svd import times
from jaxgd.linalg.roots import compress


def narrowed(
    problem: Regression, penalty: object = None
) -> tuple[Regression, Callable[[Array], Array]]:
    """The problem in a basis for the span of its rows, and the way back for coefficients.

    A rotation changes no prediction, nor the identity `penalty`. Any other is left as it is.
    """
    X, (n, d) = problem.X, problem.X.shape
    if penalty or not hasattr(X, "toarray") or n >= d or n * d <= tuning().densified_entries:
        return problem, lambda coef: coef
    with placed(problem, None):
        columns = X.T.tocsr()
        used = columns[np.diff(columns.indptr) > 0] if X.nnz else columns[:1]
        root = compress(Rows(used, np.zeros((used.shape[0], 1))))
        _, values, vectors = np.linalg.svd(root.X, full_matrices=False)
    kept = values > 1e-13 * values[0]
    back = vectors.T * np.divide(1, values, out=np.zeros_like(values), where=kept)

    def lift(coef: Array) -> Array:
        shares = np.moveaxis(times(back, coef), -2, 0)
        wide = (columns @ shares.reshape(n, -1)).reshape(d, *shares.shape[1:])
        return np.moveaxis(wide, 0, -2)

    return problem._replace(X=vectors.T * (values * kept)), lift
