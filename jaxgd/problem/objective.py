"""What is minimised: the staged cost, with its constraints, its score and its records."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd.core.backend import Array, Operator
from jaxgd.core.checks.inputs import parameter_inputs
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tracing import terms
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import coarsest_eps, flatten, is_complex, real_dtype, unflatten
from jaxgd.linalg.operators.hessians import extreme_eigenvalues, hessian_operator
from jaxgd.problem.constraints import Box, flat_like, nudged
from jaxgd.problem.each import of_lane

Settings = dict[str, Array]
"""A lane's scalars, by the user's names: its swept floats, its learning rate and its seed."""

NEXT_STATE = "model state"
"""Where a staged cost returns that, among its metrics."""

_UNBOUNDED = -np.inf, np.inf


class Named(NamedTuple):
    """What the user's functions can ask for by name. It is None if none of them does."""

    step: Any = None
    opt_state: Any = None
    model_state: Any = None


def without_state(aux: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in aux.items() if name != NEXT_STATE}


@pytree
class BoundCost:
    """The cost as one lane sees it at one step: a function of the parameters alone."""

    settings: Settings
    function: Staged
    data: Any
    project: Staged | Box | None
    l1: Any
    step: Any  # from which its key is derived
    # A kernel's stand-in for `function`, which is good for one derivative.
    fused: Callable[..., Any] | None = static(default=None)
    named: Named = dataclasses.field(default_factory=Named)

    @property
    def constrained(self) -> bool:
        return self.project is not None or self.l1 is not None

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those of `function`, after the parameters."""
        return self.data, self.settings, jnp.int32(self.step), self.named

    def is_separable(self, like: Any) -> bool:
        """Whether each real parameter has constraints of its own, as with bounds and `l1`."""
        return not (isinstance(self.project, Staged) or any(map(is_complex, jax.tree.leaves(like))))

    def smooth(self, params: Any) -> tuple[Array, Any]:
        """The user's cost and metrics."""
        return self.function(params, *self.arguments)

    def penalty(self, params: Any) -> Any:
        if self.l1 is None:
            return 0.0
        terms = jax.tree.map(lambda w, weight: jnp.sum(weight * jnp.abs(w)), params, self.l1)
        total = self.settings["l1"] * sum(jax.tree.leaves(terms))
        return total.astype(self.function.result[0].dtype)

    def penalty_gradient(self, w: Array, like: Any) -> Array:
        return jax.grad(lambda v: self.penalty(unflatten(v, like)))(w)

    def penalty_change(self, w: Array, v: Array, like: Any) -> Any:
        """From `w` to `v`. Term by term, so that a small change keeps its digits."""
        if self.l1 is None:
            return 0.0
        sizes = (jax.tree.map(jnp.abs, unflatten(x, like)) for x in (v, w))
        terms = jax.tree.map(
            lambda new, old, weight: jnp.sum(weight * (new - old)), *sizes, self.l1
        )
        return self.settings["l1"] * sum(jax.tree.leaves(terms))

    def value(self, params: Any) -> Array:
        return self.smooth(params)[0] + self.penalty(params)

    def evaluate(self, params: Any) -> tuple[Any, Any, Any]:
        """The whole cost, the gradient of its smooth part, and the metrics."""
        differentiated = jax.value_and_grad(self.fused or self.function, has_aux=True)
        (value, metrics), gradient = differentiated(params, *self.arguments)
        # For complex parameters, JAX's gradient is the conjugate of the ascent direction.
        return value + self.penalty(params), optax.tree.conj(gradient), metrics

    def gradient(self, w: Array, like: Any) -> Array:
        """The gradient of the smooth part, on flattened parameters."""
        return jax.grad(lambda w: self.smooth(unflatten(w, like))[0])(w)

    def sharpness(self, params: Any) -> Array:
        """The largest curvature, upward or downward, at the nearest feasible point."""
        w = flatten(params if self.project is None else self.project(params))
        low, high = extreme_eigenvalues(hessian_operator(lambda w: self.gradient(w, params), w), w)
        return jnp.maximum(high, -low)

    def weighted(self, like: Any) -> tuple[Callable[..., Any], Any] | None:
        """`f(weights, params)`, with a weight on each row's term, and the weights' shape."""
        found = terms.weighted(self.function, parameter_inputs(self.function, like))
        rest = self.data, self.settings, self.step, self.named
        return found and (lambda *args: found[0](*args, *rest)[0], found[1])

    def prox(self, params: Any, rate: Any) -> Any:
        """The proximal step of the penalty, then the projection."""

        def shrink(w: Array, weight: Array) -> Array:
            threshold = (rate * self.settings["l1"] * weight).astype(w.dtype)
            return jnp.where(jnp.abs(w) <= threshold, 0, w - threshold * jnp.sign(w))

        params = params if self.l1 is None else jax.tree.map(shrink, params, self.l1)
        return params if self.project is None else self.project(params)

    def flat_prox(self, like: Any, rate: Any, w: Array) -> Array:
        return flatten(self.prox(unflatten(w, like), rate))

    def projected(self, w: Array, gradient: Array, like: Any, rate: Any) -> tuple[Array, Operator]:
        """The projected gradient, which is zero just at a stationary point.

        Also returns a linear map that keeps the directions in which `w` is free to move.
        """
        if not self.constrained:
            return gradient, lambda v: v
        if self.is_separable(like):
            box, penalty = self.orthant(w, gradient, like)
            moves = box.low < box.high
            return jnp.where(moves, gradient + penalty, 0), lambda v: jnp.where(moves, v, 0)
        prox = functools.partial(self.flat_prox, like, rate)
        landed, free = jax.linearize(prox, nudged(w, -rate * gradient))
        penalty = self.penalty_gradient(landed, like)
        # A difference of parameters can round a small gradient away, so it serves only where held.
        held = (w - landed) / rate
        return free(gradient + penalty) + held - free(held), free

    def orthant(self, w: Array, gradient: Array, like: Any) -> tuple[Box, Array]:
        """For separable constraints: the box in which the penalty is linear, and its slope there.

        A parameter that its bound or its penalty holds in place has no room in it.
        """
        box = self.project if isinstance(self.project, Box) else None
        low, high = (flat_like(box.low, like), flat_like(box.high, like)) if box else _UNBOUNDED
        penalty, held = jnp.zeros_like(w), False
        if self.l1 is not None:
            weights = self.settings["l1"] * flat_like(self.l1, like)
            penalty = weights * jnp.sign(jnp.where(w == 0, -gradient, w))
            held = (w == 0) & (weights > 0) & (abs(gradient) <= weights)
            low = jnp.where(penalty > 0, jnp.maximum(low, 0), low)
            high = jnp.where(penalty < 0, jnp.minimum(high, 0), high)
        slope = gradient + penalty
        held |= ((w <= low) & (slope > 0)) | ((w >= high) & (slope < 0))
        return Box(jnp.where(held, w, low), jnp.where(held, w, high)), penalty

    def eps(self, params: Any) -> float:
        """The rounding unit of the arithmetic, for which 16-bit types are widened."""
        trees = params, self.function.result[0]
        return max(float(np.finfo(real_dtype(tree)).eps) for tree in trees)

    def default_tolerance(self, params: Any) -> float:
        eps = coarsest_eps((params, self.function.result[0]))
        return 1e-6 if eps < 1e-10 else max(1e-4, 2 * eps)


@pytree
class Objective:
    cost: Staged  # (params, data, settings, step, named) -> (value, metrics), on all the rows
    batch_cost: Staged | None  # the same, on a minibatch
    project: Staged | Box | None  # params -> the nearest feasible params
    l1: Any  # a weight for each leaf, which settings["l1"] multiplies
    takes_step: bool = static()  # the user's cost does
    piece_values: int = static()  # if `cost` loops over the rows: how many numbers a piece makes
    score: Staged | None = None  # (params, observed settings, named) -> scalar
    record: Staged | None = None  # the same -> {name: value}
    observed: tuple[str, ...] = static(default=())
    observed_names: frozenset[str] = static(default=frozenset())  # of the fields of `Named`

    @property
    def step_cost(self) -> Staged:
        return self.batch_cost or self.cost

    @property
    def metrics(self) -> dict[str, Any]:
        """The shapes of a step's."""
        return without_state(self.step_cost.result[1])

    @property
    def values(self) -> int:
        """Roughly how many numbers `cost` keeps in memory."""
        return self.piece_values or effort(self.cost.program).values

    def on_all(self, data: Any, settings: Settings, step: Any = 0, named: Any = None) -> BoundCost:
        step = np.int32(step) if isinstance(step, int) else step
        return self._bound(self.cost, data, settings, step, named)

    def on_batch(
        self, batch: Any, settings: Settings, step: Any, named: Any = None, fused: Any = None
    ) -> BoundCost:
        return self._bound(self.step_cost, batch, settings, step, named, fused)

    def for_observers(self, step: Any, opt_state: Any, model_state: Any) -> Named:
        """Without what the score and the records do not read. The cost needs the model state."""
        named = Named(step, opt_state, model_state)
        return named._replace(**dict.fromkeys({"step", "opt_state"} - self.observed_names))

    def observe(self, function: Any, params: Any, settings: Settings, named: Named) -> Any:
        """The score or the records, if there are any."""
        own = {name: settings[name] for name in self.observed}
        return function and function(params, own, self.for_observers(*named))

    def _bound(
        self,
        function: Staged,
        data: Any,
        settings: Settings,
        step: Any,
        named: Named | None,
        fused: Any = None,
    ) -> BoundCost:
        data, named = of_lane(data, settings), named or Named()
        return BoundCost(settings, function, data, self.project, self.l1, step, fused, named)
