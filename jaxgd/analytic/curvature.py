"""The sharpness of any cost."""

from collections.abc import Callable
from typing import Any

import jax

from jaxgd.core.checks.inputs import as_params, bound
from jaxgd.core.precision import accurate_products
from jaxgd.core.vectors import flatten, unflatten
from jaxgd.linalg.operators.hessians import extreme_eigenvalues, hessian_operator


@accurate_products()
def sharpness(cost: Callable[..., Any], params: Any, *data: Any) -> jax.Array:
    """The top eigenvalue of the cost's Hessian at `params`, for a model of any size.

    It takes 60 Hessian-vector products, and approaches the true value from below.
    """
    (cost, data), params = bound(cost, data), as_params(params)
    w = flatten(params)
    gradient = jax.grad(lambda w: cost(unflatten(w, params), *data))
    return extreme_eigenvalues(hessian_operator(gradient, w), w)[1]
