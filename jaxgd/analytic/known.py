"""A cost, a start and the known answer, to hold an optimizer against."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd.analytic.quadratics import quadratic, refusal
from jaxgd.analytic.reduction import Reduction, derivatives, value_and_gradient
from jaxgd.analytic.theory import Quadratic
from jaxgd.core.checks.inputs import as_params, bound, stage_plain_cost
from jaxgd.core.precision import accurate_products
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import alike, coarsest_eps, flatten, norm, size, unflatten
from jaxgd.linalg.factorisations.spectrum import decompose

_DENSE_UP_TO = 2048


@pytree
class Problem:
    """A problem with a known answer. `problem` makes one.

    Attributes:
        cost, start, data: What `minimize` and `sweep` take.
        minimizer: The parameters at the minimum.
        minimum: The cost there.
        exact: The `Quadratic`, if the cost is proven to be one, and otherwise None.
    """

    cost: Callable[..., Any] = static()
    start: Any
    data: tuple[Any, ...]
    minimizer: Any
    minimum: float
    exact: Quadratic | None
    name: str = static()

    def error(self, params: Any) -> Any:
        """The distance to the minimizer, as a share of the start's. It suits `record`."""
        return self._distance(params) / self._distance(self.start)

    def gap(self, params: Any) -> Any:
        """The cost above the minimum. It suits `record`."""
        if self.exact is not None:
            return self.exact.gap(params)
        with accurate_products():
            return self.cost(params, *self.data) - self.minimum

    def relative_gap(self, params: Any) -> Any:
        """`gap`, as a share of the start's."""
        return abs(self.gap(params) / self.gap(self.start))

    @functools.cached_property
    def local(self) -> Quadratic | None:
        """The quadratic that the cost resembles at its minimum, which sets the final rates.

        None if the Hessian there is singular, is not finite, or has over 2,048 rows.
        """
        if self.exact is not None or size(self.start) > _DENSE_UP_TO:
            return self.exact
        with accurate_products():
            staged = stage_plain_cost(self.cost, self.start, self.data)
            _, hessian = derivatives(staged, self.minimizer, self.data)
        noise = 10 * coarsest_eps(self.start)
        if not np.isfinite(hessian).all() or decompose(hessian, 0.0).lowest <= noise:
            return None
        center = flatten(self.minimizer, np).astype(float)
        reduction = Reduction(hessian, center, self.minimum, len(center))
        return Quadratic(self.minimizer, self.start, reduction)

    @property
    def is_flat(self) -> bool:
        """Whether the cost is no quadratic, and has a singular Hessian at the minimizer."""
        return self.local is None and size(self.start) <= _DENSE_UP_TO

    def _distance(self, params: Any) -> Any:
        if self.exact is not None:
            return self.exact.distance(params)
        _check_shapes("The parameters", params := as_params(params), self.start)
        return norm(flatten(params) - flatten(self.minimizer))

    def __repr__(self) -> str:
        return f"Problem({self.name!r}, {size(self.start)} parameters, minimum={self.minimum:.6g})"


@accurate_products()
def problem(
    cost: Callable[..., Any], start: Any, *data: Any, minimizer: Any = None, name: str | None = None
) -> Problem:
    """A `Problem` of your own. Without a `minimizer`, `jaxgd.minimize` finds one from the start.

    Raises:
        ValueError: The minimizer is the start, or has a lower cost next to it.
        ConvergenceError: None was given, and none was found.
    """
    name = str(name or getattr(getattr(cost, "func", cost), "__name__", "cost"))
    (cost, data), start = bound(cost, data), jax.tree.map(jnp.array, as_params(start))
    staged = stage_plain_cost(cost, start, data)
    reason, minimum = refusal(staged, start), np.nan
    if minimizer is not None:
        _check_shapes("The minimizer", minimizer := as_params(minimizer), start)
        minimizer = unflatten(flatten(minimizer), start)
        minimum = _checked_minimum(staged, start, data, minimizer)
    elif reason:
        fit = jaxgd.minimize(cost, start, *data)
        minimizer, minimum = fit.params, float(fit.cost)
    exact = None if reason else quadratic(cost, start, *data)
    if exact is not None:
        minimizer, minimum = exact.minimizer, exact.minimum
    made = Problem(cost, start, data, minimizer, minimum, exact, name)
    if made._distance(start) <= 10 * coarsest_eps(start) * norm(flatten(start)):
        raise ValueError("The start is already at the minimum: start somewhere else.")
    return made


def _check_shapes(what: str, params: Any, start: Any) -> None:
    given, wanted = (jax.tree.map(jnp.shape, tree) for tree in (params, start))
    if not alike(given, wanted):
        raise ValueError(f"{what} must be shaped like the start, {wanted}, not {given}.")


def _checked_minimum(cost: Staged, start: Any, data: Any, minimizer: Any) -> float:
    """The cost at the minimizer. A look downhill tests it, since a kink has no zero gradient."""

    def probe(w: np.ndarray) -> np.ndarray:
        return np.asarray(value_and_gradient(cost, unflatten(w, start), (data,)), float)

    w, first = (flatten(params, np).astype(float) for params in (minimizer, start))
    here, highest = probe(w), probe(first)[0]
    if not np.isfinite([here[0], highest]).all():
        raise ValueError("The cost is not finite at the start or at the minimizer: check both.")
    lowest, slope = highest, np.linalg.norm(here[1:])
    if 0 < slope < np.inf:
        downhill = -here[1:] / slope * np.linalg.norm(first - w)
        lowest = np.nanmin([lowest, *(probe(w + downhill / 4**k)[0] for k in range(1, 12))])
    if here[0] - lowest > 1e-6 * abs(highest - here[0]) + 100 * coarsest_eps(start) * abs(here[0]):
        raise ValueError(
            f"The minimizer is not one: the cost is {here[0]:.8g} there, and {lowest:.8g} "
            "elsewhere. Give it more digits, or find it with jaxgd.minimize."
        )
    return float(here[0])
