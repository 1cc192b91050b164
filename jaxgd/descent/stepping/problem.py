"""What is minimised: a staged cost on its data, under any constraint or L1 penalty."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import coarsest_eps, flatten, real_dtype, unflatten

Settings = dict[str, jax.Array]
"""One lane's scalars: its swept floats, its learning rate and its seed."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    cost: Staged  # (params, data, settings, step) -> (value, metrics)
    data: Any
    project: Staged | None = None  # params -> the nearest allowed params
    l1: Any = None  # a weight for each leaf, which settings["l1"] multiplies

    @property
    def constrained(self) -> bool:
        return self.project is not None or self.l1 is not None

    def smooth(self, params: Any, settings: Settings, step: Any = 0) -> tuple[jax.Array, Any]:
        """The user's cost and metrics."""
        return self.cost(params, self.data, settings, jnp.int32(step))

    def penalty(self, params: Any, settings: Settings) -> Any:
        if self.l1 is None:
            return 0.0
        terms = jax.tree.map(lambda w, weight: jnp.sum(weight * jnp.abs(w)), params, self.l1)
        return (settings["l1"] * sum(jax.tree.leaves(terms))).astype(self.cost.result[0].dtype)

    def value(self, params: Any, settings: Settings, step: Any = 0) -> jax.Array:
        return self.smooth(params, settings, step)[0] + self.penalty(params, settings)

    def evaluate(self, params: Any, settings: Settings, step: Any = 0) -> tuple[Any, Any, Any]:
        """The whole cost, the gradient of its smooth part, and the metrics."""
        (value, metrics), gradient = jax.value_and_grad(self.smooth, has_aux=True)(
            params, settings, step
        )
        # For complex parameters, JAX's gradient is the conjugate of the way uphill.
        return value + self.penalty(params, settings), jax.tree.map(jnp.conj, gradient), metrics

    def gradient(self, w: jax.Array, like: Any, settings: Settings) -> jax.Array:
        """The gradient of the smooth part, on flattened parameters."""
        return jax.grad(lambda w: self.smooth(unflatten(w, like), settings)[0])(w)

    def prox(self, params: Any, settings: Settings, rate: Any) -> Any:
        """The proximal step of the penalty, then the projection."""

        def shrink(w: jax.Array, weight: jax.Array) -> jax.Array:
            threshold = (rate * settings["l1"] * weight).astype(w.dtype)
            return jnp.where(jnp.abs(w) <= threshold, 0, w - threshold * jnp.sign(w))

        params = params if self.l1 is None else jax.tree.map(shrink, params, self.l1)
        return params if self.project is None else self.project(params)

    def pull(self, w: Any, gradient: Any, like: Any, settings: Settings, rate: Any) -> Any:
        """The gradient as the constraints leave it, zero just at a stationary point.

        Also returns a linear map that keeps the directions in which `w` is free to move.
        """
        if not self.constrained:
            return gradient, lambda v: v
        landed, free = jax.linearize(
            lambda v: flatten(self.prox(unflatten(v, like), settings, rate)), w - rate * gradient
        )
        penalty = jax.grad(lambda v: self.penalty(unflatten(v, like), settings))(landed)
        # A difference of parameters can round a small gradient away, so it serves only where held.
        held = (w - landed) / rate
        return free(gradient + penalty) + held - free(held), free

    def eps(self, params: Any) -> float:
        """The rounding unit of the arithmetic, for which 16-bit types are widened."""
        return max(float(jnp.finfo(real_dtype(tree)).eps) for tree in (params, self.cost.result[0]))

    def default_tolerance(self, params: Any) -> float:
        eps = coarsest_eps((params, self.cost.result[0]))
        return 1e-6 if eps < 1e-10 else max(1e-4, 2 * eps)
