"""Ridge with a penalty under JAX's transformations, as least squares with further rows.

Their weights hold λ and the penalty's own weights, so the derivatives in weights serve for both.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import Array, is_traced, namespace
from jaxgd.core.precision import lenient
from jaxgd.linalg.data.penalties import checked_shape, read_penalty
from jaxgd.linalg.data.problems import Regression, check_size


@lenient()
def stacked(problem: Regression, lam: Array, given: Any) -> tuple[Regression, Array]:
    """The problem, whose last column is any intercept's, and what was taken off the others."""
    X, y, weights = problem[:3]
    n, d = X.shape
    check_size(d, f"X has {d:,} columns, under a transformation with a penalty", "their number")
    if lam.ndim or (is_traced(given) and checked_shape(given, d).ndim == 2):
        raise ValueError(
            "Under jit, vmap or grad, ridge with a penalty takes one lam, and a matrix that is not "
            "traced. Use jax.vmap over lam, and close over the matrix."
        )
    if is_traced(given):
        extra, shares = np.eye(d), checked_shape(given, d)
    elif (penalty := read_penalty(given, d, problem.columns)) and not penalty.is_diagonal:
        extra, shares = penalty.root, np.ones(len(penalty.root))
    else:
        extra, shares = np.eye(d), penalty.values  # pyright: ignore[reportOptionalMemberAccess]
    xp, origin = namespace(X), np.zeros(d)
    if problem.intercept:
        origin = jax.lax.stop_gradient(X.mean(0)) if xp is jnp else X.mean(0, float)
        X, extra = xp.c_[X - origin, xp.ones(n)], np.c_[extra, np.zeros(len(extra))]
    X = xp.concatenate([X, xp.asarray(extra)])
    y = namespace(y).pad(y, ((0, len(extra)), (0, 0)))
    own = jnp.ones(n) if weights is None else jnp.asarray(weights, float)
    return problem._replace(X=X, y=y, weights=jnp.r_[own, lam * shares], intercept=False), origin
