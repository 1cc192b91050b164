"""Decides whether a point is a local minimum. A small step or gradient alone never does."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.analytic.curvature import Operator, hessian_operator
from jaxgd.core.jaxprs import effort
from jaxgd.core.vectors import flatten, norm, unflatten
from jaxgd.descent import newton
from jaxgd.descent.problem import Problem, Settings


def radius(w: jax.Array, origin: jax.Array, tol: Any) -> jax.Array:
    """How near counts as there. For a minimum at zero, the start gives the scale."""
    return tol * jnp.maximum(norm(w), tol * norm(origin))


def probe_rate(curvature: jax.Array) -> jax.Array:
    """A learning rate at which to try the constraints."""
    return 1 / jnp.where(curvature > 0, curvature, 1)


def certify(
    problem: Problem, params: Any, settings: Settings, origin: Any, curvature: Any, tol: Any
) -> tuple[jax.Array, jax.Array]:
    """Whether `params` is a minimum, and the estimated distance to one in units of `tol`."""
    w, eps, rate = flatten(params), problem.eps(params), probe_rate(curvature)

    def gradient(v: jax.Array) -> jax.Array:
        return problem.gradient(v, params, settings)

    def allowed(v: jax.Array) -> jax.Array:
        return flatten(problem.prox(unflatten(v, params), settings, 0.0))

    def pull(v: jax.Array) -> tuple[jax.Array, Operator]:
        return problem.pull(v, gradient(v), params, settings, rate)

    (uphill, free), hessian = pull(w), hessian_operator(gradient, w)

    def held_hessian(v: jax.Array) -> jax.Array:
        return free(hessian(free(v))) + (v - free(v)) / rate

    operator = held_hessian if problem.constrained else hessian
    model = newton.model(operator, w, eps, effort(problem.cost.program).values)
    scale, travel = model.scale, w - origin
    drift = model.flat_part(travel * scale) / scale
    cost, first, onward, back = jax.lax.map(
        lambda v: problem.value(unflatten(allowed(v), params), settings).astype(w.dtype),
        jnp.stack([w, origin, w + drift, w - drift]),
    )

    # Near: the Newton step is short, in the user's units and in those of the curvature.
    slope, reach = uphill / scale, radius(w * scale, origin * scale, tol)
    noise = 4 * eps * jnp.sqrt(abs(cost) * model.top)
    faint = norm(slope) <= noise + 4 * eps * model.top * norm(w * scale)
    step, sloped = model.solve(slope, noise, reach, faint)
    distance = jnp.maximum(
        _ratio(norm(step), reach), _ratio(norm(step / scale), radius(w, origin, tol))
    )

    # Or as near as the dtype can tell: the gradient is faint, and Newton's step does not cure it.
    bottom = allowed(w - step / scale)
    way = jnp.where(travel.any(), travel, -step / scale)
    beyond = allowed(bottom + 4 * radius(w, origin, tol) * _ratio(way, norm(way)))
    left, ahead = jax.lax.map(lambda v: pull(v)[0], jnp.stack([bottom, beyond]))
    again, _ = model.solve(jnp.where(faint & (distance > 1), left / scale, 0), noise, reach, faint)
    near = (distance <= jnp.maximum(1, 8 * eps / tol)) | (
        faint & ~sloped & (norm(again) >= norm(step) / 2)
    )

    # No minimum lies on a slope that goes on, or on a shelf that the cost only flattened out onto.
    goes_on = ahead @ way < -noise * norm(way * scale)
    drop = back - cost
    shelf = (drop > tol * abs(first - cost) + 10 * eps * abs(cost)) & (onward - cost < drop / 1e3)
    settled = near & ~goes_on & ~shelf
    return settled & model.curves_up(tol, settled), distance


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return jnp.where(numerator == 0, 0, numerator / denominator)
