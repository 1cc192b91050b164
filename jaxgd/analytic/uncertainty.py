"""Standard errors, from the curvature of a cost at its minimum."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd.analytic.reduction import MOST_PARAMETERS
from jaxgd.analytic.squares import is_sum_of_squares, squares, without_roots
from jaxgd.core.backend import Array, compiled
from jaxgd.core.checks.inputs import as_params, bound, parameter_inputs, stage_plain_cost
from jaxgd.core.precision import accurate_products, lenient
from jaxgd.core.tracing import terms
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import coarsest_eps, flatten, map_rows, random_like, size, unflatten
from jaxgd.linalg.factorisations.spectrum import decompose
from jaxgd.linalg.operators.hessians import hessian_operator, is_repeatable


@accurate_products()
def standard_errors(
    cost: Callable[..., Any], params: Any, *data: Any, of: Literal["squares", "likelihood"]
) -> Any:
    """The standard error of each parameter at a minimum, as a pytree like `params`.

    A parameter that the data do not determine gets infinity.

    Args:
        cost, params, *data: As for `minimize`, with the fitted parameters.
        of: "squares" is from `s² (JᵀJ)⁻¹`, for a sum of squares. Its weights are relative.
            "likelihood" is from the inverse Hessian of a negative log-likelihood. If the cost is
            a mean over rows, it is scaled to their sum.
    """
    if of not in ("squares", "likelihood"):
        raise ValueError(f'of says what the cost is: "squares" or "likelihood", not {of!r:.60}.')
    (cost, data), params = bound(cost, data), as_params(params)
    if size(params) > MOST_PARAMETERS:
        raise ValueError(
            f"The cost has {size(params):,} parameters, and a dense Hessian is limited to "
            f"{MOST_PARAMETERS:,}. Bind those whose errors you do not need."
        )
    staged = without_roots(stage_plain_cost(cost, params, data))
    if of == "squares" and not is_sum_of_squares(staged, params):
        raise ValueError(
            "The cost is not proven a sum of squares. Write it as jnp.sum(weights * residuals**2), "
            'or pass of="likelihood" if it is a negative log-likelihood.'
        )
    with lenient():
        variances, rank = _inverse_diagonal(of == "squares", staged, params, data)
        if of == "squares":
            total, count = _sum_and_count(staged, params, data)
            variances *= 2 * total / (count - rank) if count > rank else np.inf
        else:
            variances /= _rows_averaged(cost, params, data)
        # Infinity times the zero of an exact fit.
        return unflatten(np.sqrt(np.where(np.isnan(variances), np.inf, variances)), params)


def _rows_averaged(cost: Callable[..., Any], params: Any, data: Any) -> float:
    """The count that a mean divides by. A constant can equal it, but does not follow the rows."""

    def count(data: Any) -> float:
        staged = stage_plain_cost(cost, params, data)
        return terms.averaged_over(staged, parameter_inputs(staged, params), params, data)

    rows = count(data)
    if rows < 3 or not any(leaf.shape[:1] == (rows,) for leaf in jax.tree.leaves(data)):
        return rows
    try:
        fewer = count(jax.tree.map(lambda x: x[1:] if x.shape[:1] == (rows,) else x, data))
    except (TypeError, ValueError):  # the cost holds arrays of that length itself
        return rows
    if fewer == 1:
        raise ValueError(
            f"The cost divides its sum by a constant that may stand for its {rows:,} rows, so it "
            "is not clear whether it is a mean. Write a mean with jnp.mean, and a known sigma "
            "inside the square, as in (r / sigma) ** 2."
        )
    return rows


def _inverse_diagonal(gauss_newton: bool, cost: Staged, params: Any, data: Any) -> Any:
    """Of the curvature, and its rank."""
    dtype, eps = flatten(params, np).dtype, coarsest_eps((params, cost.result[0]))

    def times(rows: np.ndarray) -> np.ndarray:
        return _products(gauss_newton, cost, params, data, rows.astype(dtype)).astype(float)

    if not np.isfinite(rough := times(np.eye(size(params)))).all():
        raise ValueError("The cost's curvature is not finite: check the parameters and the data.")
    spectrum = decompose((rough + rough.T) / 2, 0.0)
    basis, top = spectrum.basis.T.astype(dtype).astype(float), abs(spectrum.values).max()
    matrix, again = (times(factor * basis) @ basis.T / factor for factor in (1, 0.7))
    values = matrix.diagonal()
    if values.min() < -(eps**0.5) * top:
        raise ValueError(
            "The cost curves downward at these parameters, so they are no minimum: pass those "
            "that minimize found."
        )
    real = is_repeatable(values, again.diagonal(), top, eps) & (values > 0)
    block, basis = matrix[real][:, real], basis[real]
    variances = (basis * np.linalg.solve((block + block.T) / 2, basis)).sum(0)
    leak = min(100 * eps * top / values[real].min(initial=np.inf), 0.01)
    undetermined = np.linalg.norm(spectrum.vectors[:, ~real], axis=1) > leak
    return np.where(undetermined, np.inf, variances), real.sum()


def _times_rows(gauss_newton: bool, cost: Staged, params: Any, data: Any, rows: Array) -> Array:
    w = flatten(params)
    if gauss_newton:
        times = squares(cost, params, data).gauss_newton(w)
    else:
        times = hessian_operator(jax.grad(lambda w: cost(unflatten(w, params), data)[0]), w)
    return map_rows(times, rows, effort(cost.program).values)


_products = compiled(_times_rows, 1)


@compiled
def _sum_and_count(cost: Staged, params: Any, data: Any) -> tuple[Array, Array]:
    """The sum of squares, without any constant, and how many residuals have a weight in it."""
    split = squares(cost, params, data)
    residuals = split.residuals(flatten(params))
    weigh = split.weigh(optax.tree.ones_like(residuals))
    probe = unflatten(random_like(flatten(residuals), 0), residuals)
    total = flatten(optax.tree.conj(weigh(residuals))) @ flatten(residuals) / 2
    return total, jnp.count_nonzero(flatten(weigh(probe)))
