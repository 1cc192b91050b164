"""Everything that is known exactly about a quadratic cost."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxgd.analytic.proof import obstacle
from jaxgd.analytic.reduction import MOST_PARAMETERS, Reduction, reduce, value_and_gradient
from jaxgd.core.inputs import (
    as_data,
    as_params,
    parameter_inputs,
    stage_cost,
    with_checked_keywords,
)
from jaxgd.core.precision import accurate_products
from jaxgd.core.staging import Staged
from jaxgd.core.vectors import coarsest_eps, flatten, is_complex, size, unflatten


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Quadratic:
    """A quadratic cost, reduced to a d×d problem. `quadratic` makes one.

    Attributes:
        minimizer: The parameters at the minimum, shaped like the start. Where there are many,
            the one nearest the start, which is where plain descent lands.
        reduction: The Hessian and the minimizer in float64, over the leaves laid end to end.
    """

    minimizer: Any
    reduction: Reduction

    @property
    def minimum(self) -> float:
        return float(self.reduction.minimum)

    @functools.cached_property
    def eigenvalues(self) -> np.ndarray:
        """Of the Hessian, in rising order. A flat direction's is exactly zero."""
        values = np.abs(np.linalg.eigvalsh(self.reduction.hessian))
        values.sort()
        values[: len(values) - self.reduction.rank] = 0
        values.flags.writeable = False
        return values

    @property
    def condition_number(self) -> float:
        """The largest eigenvalue over the smallest: infinite if some direction is flat."""
        return _ratio(self.eigenvalues[-1], self.eigenvalues[0])

    @property
    def max_stable_rate(self) -> float:
        """Plain descent diverges above this learning rate."""
        return _ratio(2, self.eigenvalues[-1])

    @property
    def optimal_rate(self) -> float:
        """The learning rate at which plain descent converges fastest."""
        return _ratio(2, self.eigenvalues[-1] + self.eigenvalues[-self.reduction.rank])

    def gap(self, params: Any) -> Any:
        """The cost above the minimum, free of cancellation. Leading lane axes are kept."""
        xp = jnp if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(params)) else np
        error = self._stacked(params, xp) - self.reduction.center
        with accurate_products(), np.errstate(over="ignore", invalid="ignore"):
            return xp.sum(error @ self.reduction.hessian * error, -1) / 2

    def _stacked(self, params: Any, xp: Any) -> Any:
        """`params` as vectors, shape (..., d)."""
        leaves, likes = jax.tree.leaves(params), jax.tree.leaves(self.minimizer)
        shapes = [np.shape(leaf) for leaf in leaves]
        lanes = shapes[0][: max(0, len(shapes[0]) - likes[0].ndim)]
        if shapes != [lanes + like.shape for like in likes]:
            raise ValueError(
                f"The parameters have shapes {shapes}, but the cost was reduced for shapes "
                f"{[like.shape for like in likes]}. Pass parameters shaped like its start."
            )
        return xp.concatenate([xp.asarray(leaf).reshape(*lanes, -1) for leaf in leaves], -1)

    def __repr__(self) -> str:
        return (
            f"Quadratic({len(self.eigenvalues)} parameters, minimum={self.minimum:.6g}, "
            f"condition_number={self.condition_number:.5g}, "
            f"max_stable_rate={self.max_stable_rate:.6g})"
        )


@accurate_products()
def quadratic(cost: Callable[..., Any], start: Any, *data: Any) -> Quadratic:
    """The exact solution of `cost(params, *data)`, which must be quadratic in the parameters.

    Raises:
        ValueError: The cost's jaxpr does not prove it quadratic, or it has no minimum.
    """
    cost, start = with_checked_keywords(cost), as_params(start)
    data = as_data(cost, data)
    staged = stage_cost(lambda params, data: (cost(params, *data), {}), start, data)
    if reason := refusal(staged, start):
        raise ValueError(reason)
    reduction = reduce(staged, _off_zero(staged, start, data), data)
    return Quadratic(jax.device_put(unflatten(reduction.center, start)), reduction)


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


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else np.inf
