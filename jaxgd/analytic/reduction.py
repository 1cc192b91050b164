"""Reduces a quadratic cost to its Hessian, its minimizer and its minimum.

The cost runs in the user's precision. The d×d algebra is float64, on the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import compiled
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import coarsest_eps, flatten, map_rows, unflatten
from jaxgd.linalg.factorisations.spectrum import Spectrum, decompose
from jaxgd.linalg.operators.hessians import hessian_operator

MOST_PARAMETERS = 8192
_MOST_REFINEMENTS = 10


class NoMinimumError(ValueError):
    """A quadratic cost has no minimum, or none that its precision can find."""


class Reduction(NamedTuple):
    """`J(w) = minimum + (w - center)ᵀ hessian (w - center) / 2`, for flattened parameters."""

    hessian: np.ndarray
    center: np.ndarray
    minimum: float
    rank: int


@lenient()
def reduce(cost: Staged, start: Any, *rest: Any) -> Reduction:
    """Expands a cost that is proven quadratic about the minimum that is nearest to `start`."""
    eps = coarsest_eps((start, cost.result[0]))
    gradient, hessian = derivatives(cost, start, *rest)
    if not (np.isfinite(gradient).all() and np.isfinite(hessian).all()):
        raise NoMinimumError(
            "The cost's derivatives are not finite at the start. Check the data for NaN and "
            "infinity, and write norm(r) ** 2 as sum(r ** 2), which has a gradient at zero."
        )

    def probe(w: np.ndarray) -> tuple[float, np.ndarray]:
        both = np.asarray(value_and_gradient(cost, unflatten(w, start), rest), float)
        return both[0], both[1:]

    w = flatten(start, np).astype(float)
    # An eigenvalue between the two cuts is real if refinement against the cost can use it.
    # Below float64's own rounding, a flat direction would pass for a curved one.
    for cut in sorted({10 * max(eps**1.5, np.finfo(float).eps), 10 * eps}):
        spectrum = decompose(hessian, cut)
        if spectrum.lowest < -100 * eps * spectrum.highest:
            raise NoMinimumError(
                "The cost is quadratic, but has no minimum: it curves downward in some direction, "
                "and falls without bound there. Check the signs of its terms."
            )
        # A parameter with no curvature has no scale, so no slope along it is small.
        level = not gradient[hessian.diagonal() == 0].any()
        if level and (found := _refine(probe, spectrum, w, gradient, start, eps)):
            return Reduction(hessian, *found, spectrum.rank)
    raise NoMinimumError(
        "The cost is quadratic, but has no minimum that its precision can find: it slopes along a "
        "direction with no curvature. Add a penalty, standardise the data, or turn on float64."
    )


@lenient()
def derivatives(cost: Staged, params: Any, *rest: Any) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the Hessian of any cost, in float64."""
    rows = np.asarray(_gradient_and_products(cost, params, rest, None), float)
    gradient, hessian = rows[0], (rows[1:] + rows[1:].T) / 2
    if not np.isfinite(rows).all():
        return gradient, hessian
    eps, spectrum = coarsest_eps(params), decompose(hessian, 0.0)
    if spectrum.lowest * 1e-4 >= eps * spectrum.highest:
        return gradient, hessian
    # Products with unit vectors blur a small eigenvalue by eps·κ; with eigenvectors, by eps·√κ.
    basis = spectrum.basis.T.astype(flatten(params, np).dtype)
    products = np.asarray(_gradient_and_products(cost, params, rest, basis), float)[1:]
    hessian = np.linalg.solve(basis.astype(float), products)
    return gradient, (hessian + hessian.T) / 2


def _refine(
    probe: Callable[[np.ndarray], tuple[float, np.ndarray]],
    spectrum: Spectrum,
    w: np.ndarray,
    gradient: np.ndarray,
    like: Any,
    eps: float,
) -> tuple[np.ndarray, float] | None:
    """Newton's method on the real cost. Returns the minimizer and minimum, if it settles."""

    def length(v: np.ndarray) -> float:
        return float(np.linalg.norm(v * spectrum.scale))

    step, value, error = spectrum.solve(gradient), np.nan, np.inf
    travel = length(step)
    for _ in range(_MOST_REFINEMENTS):
        w, before = flatten(unflatten(w - step, like), np).astype(float), length(step)
        value, gradient = probe(w)
        gradient = np.nan_to_num(gradient)  # norm(r) ** 2 has a NaN gradient at an exact fit
        step = spectrum.solve(gradient)
        now = length(step)
        stuck = now >= before / 2
        error = now if stuck else now * now / before
        if stuck or (error <= eps * length(w) and gradient @ step <= abs(value)):
            break
    slope = gradient / spectrum.scale
    noise = 10 * eps * (np.sqrt(abs(value) * spectrum.highest) + np.linalg.norm(slope))
    settled = error <= np.sqrt(eps) * max(length(w), travel) or np.linalg.norm(slope) <= noise
    leak = 10 * eps * spectrum.highest * length(step)  # of curved slope, into rounded flat vectors
    if not (settled and np.isfinite(value) and spectrum.flat_part(gradient) <= noise + leak):
        return None
    minimum = value - gradient @ step / 2
    return w - step, max(minimum, 0.0) if value >= 0 else minimum


def _flat(cost: Staged, like: Any, rest: Any) -> Callable[[jax.Array], jax.Array]:
    return lambda w: cost(unflatten(w, like), *rest)[0]


@compiled
def value_and_gradient(cost: Staged, params: Any, rest: Any) -> Any:
    value, gradient = jax.value_and_grad(_flat(cost, params, rest))(flatten(params))
    return jnp.concatenate([value[None], gradient])


@compiled
def _gradient_and_products(cost: Staged, params: Any, rest: Any, basis: Any) -> Any:
    w, gradient = flatten(params), jax.grad(_flat(cost, params, rest))
    basis = jnp.eye(w.size, dtype=w.dtype) if basis is None else basis
    products = map_rows(hessian_operator(gradient, w), basis, effort(cost.program).values)
    return jnp.concatenate([gradient(w)[None], products])
