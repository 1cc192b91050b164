"""Makes the exact solution of a cost that is proven quadratic."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.analytic.proof import obstacle
from jaxgd.analytic.reduction import MOST_PARAMETERS, reduce, value_and_gradient
from jaxgd.analytic.row_moments import CostByRow
from jaxgd.analytic.theory import Quadratic
from jaxgd.core.checks.inputs import as_params, bound, parameter_inputs, stage_plain_cost
from jaxgd.core.precision import accurate_products
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import coarsest_eps, flatten, is_complex, size, unflatten


@accurate_products()
def quadratic(cost: Callable[..., Any], start: Any, *data: Any) -> Quadratic:
    """The exact solution of `cost(params, *data)`, which must be quadratic in the parameters.

    Raises:
        ValueError: The cost's jaxpr does not prove it quadratic, or it has no minimum.
    """
    (cost, data), start = bound(cost, data), as_params(start)
    staged = stage_plain_cost(cost, start, data)
    if reason := refusal(staged, start):
        raise ValueError(reason)
    reduction = reduce(staged, _off_zero(staged, start, data), data)
    minimizer, start = jax.tree.map(jnp.array, (unflatten(reduction.center, start), start))
    return Quadratic(minimizer, start, reduction, CostByRow(cost, data))


def refusal(cost: Staged, params: Any) -> str | None:
    """Why this cost cannot be reduced, or None if it can."""
    if operation := obstacle(cost.program, parameter_inputs(cost, params)):
        return (
            f"The cost is not proven quadratic in its parameters: it uses {operation}. "
            "Only sums of products of two linear terms have a closed form; use jaxgd.minimize."
        )
    if any(map(is_complex, jax.tree.leaves(params))) or coarsest_eps(params) > 1e-6:
        return "A quadratic needs real float32 or float64 parameters: convert the start."
    if size(params) > MOST_PARAMETERS:
        return (
            f"The cost has {size(params):,} parameters, and a dense Hessian is limited to "
            f"{MOST_PARAMETERS:,}. Use jaxgd.minimize and jaxgd.analytic.sharpness."
        )
    return None


def _off_zero(cost: Staged, start: Any, data: Any) -> Any:
    """The start, nudged if the gradient there is NaN, as that of `norm(w) ** 2` is at zero."""
    if np.isfinite(value_and_gradient(cost, start, (data,))).all():
        return start
    return unflatten(flatten(start, np) + 1e-8, start)
