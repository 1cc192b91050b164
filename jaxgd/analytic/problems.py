"""Problems with known answers, for `jaxgd.compare`."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd import costs
from jaxgd.analytic.known import Problem, problem
from jaxgd.analytic.reduction import derivatives
from jaxgd.core.arrays import as_array, first_non_finite
from jaxgd.core.backend import to_host
from jaxgd.core.checks.inputs import stage_plain_cost
from jaxgd.core.linear import Linear
from jaxgd.linalg.factorisations.spectrum import decompose


def spectrum(eigenvalues: Any, *, seed: int = 0) -> Problem:
    """`wᵀHw / 2`, for a Hessian with these eigenvalues and random eigenvectors.

    The start is 1 along each eigenvector. The minimizer is zero, so that even float32 can follow
    the error through many decades.
    """
    values = np.asarray(as_array(eigenvalues, "eigenvalues"), float)
    if values.ndim != 1 or not ((values >= 0) & (values < np.inf)).all() or not values.any():
        raise ValueError(
            "eigenvalues must be a list of finite numbers, zero or more, not all zero."
        )
    vectors = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values),) * 2))[0]
    root = np.sqrt(values)[:, None] * vectors.T
    return problem(_half_square, vectors.sum(1), root, name="spectrum")


def worst_case(d: int = 100) -> Problem:
    """Nesterov's chain of springs, `(w₁² + Σ (wᵢ - wᵢ₊₁)² + w_d²) / 8 - w₁ / 4`, from zero.

    Each gradient reaches one more coordinate, so no method that adds up gradients can finish in
    fewer than `d` steps. The minimizer is `wᵢ = 1 - i / (d + 1)`.
    """
    return problem(_chain, np.zeros(_dimension(d, 1)), name="worst case")


def rosenbrock(d: int = 2) -> Problem:
    """The curved valley `Σ 100 (wᵢ₊₁ - wᵢ²)² + (1 - wᵢ)²`, from (-1.2, 1, -1.2, 1, ...)."""
    start = np.resize([-1.2, 1.0], _dimension(d, 2))
    return problem(_valley, start, minimizer=np.ones(d), name="Rosenbrock")


def ridge(X: Any, y: Any, lam: float = 0.0, *, intercept: bool = False) -> Problem:
    """`costs.least_squares` on these data, from zero."""
    X, y, start = _linear(X, y, intercept)
    return problem(functools.partial(costs.least_squares, lam=lam), start, X, y, name="ridge")


def logistic(X: Any, y: Any, lam: float = 0.0, *, intercept: bool = False) -> Problem:
    """`costs.logistic` on these data, from zero. Newton's method finds the answer in float64."""
    X, y, start = _linear(X, y, intercept)
    cost = functools.partial(costs.logistic, lam=lam)
    cost(start, X, y)  # outside compiled code, it names a wrong label or λ
    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, start), X.astype(float), y.astype(float)
        minimizer = _logistic_minimizer(cost, *wide)
    return problem(cost, start, X, y, minimizer=minimizer, name="logistic")


def _half_square(w: jax.Array, root: jax.Array) -> jax.Array:
    return jnp.sum((root @ w) ** 2) / 2


def _chain(w: jax.Array) -> jax.Array:
    return jnp.sum(jnp.diff(jnp.pad(w, 1)) ** 2) / 8 - w[0] / 4


def _valley(w: jax.Array) -> jax.Array:
    return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def _dimension(d: Any, least: int) -> int:
    if not isinstance(d, numbers.Integral) or int(d) < least:
        raise ValueError(f"d is the number of parameters: an integer from {least}, not {d!r}.")
    return int(d)


def _linear(X: Any, y: Any, intercept: bool) -> tuple[np.ndarray, np.ndarray, Linear]:
    X, y = np.asarray(as_array(X, "X")), np.asarray(as_array(y, "y"))
    if X.ndim != 2 or not X.size or y.shape[:1] != X.shape[:1]:
        raise ValueError(
            f"X has shape {X.shape} and y has shape {y.shape}: give X rows and columns, and y an "
            "entry for each row."
        )
    for name, array in {"X": X, "y": y}.items():
        if index := first_non_finite(array):
            raise ValueError(f"{name} is {array[index]} in row {index[0]}: drop or fill that row.")
    targets = y.shape[1:]
    return X, y, Linear(np.zeros((X.shape[1], *targets)), np.zeros(targets) if intercept else None)


def _logistic_minimizer(cost: Any, like: Linear, *data: np.ndarray) -> Linear:
    _, hessian = derivatives(stage_plain_cost(cost, like, data), like, data)
    if decompose(hessian, 1e-12).rank < len(hessian):
        raise ValueError("The columns of X are collinear, so there are many minimizers: raise lam.")
    fit = jaxgd.minimize(cost, like, *data, tol=1e-9, check=False)
    if fit.status is not jaxgd.Status.CONVERGED:
        raise ValueError(
            "A plane separates the classes, or there is only one, so the cost has no minimum: "
            "raise lam, and give y both labels."
        )
    return to_host(fit.params)
