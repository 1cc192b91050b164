"""Where the lanes begin: at given parameters, at a function's, or where another run ended."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.analytic.curvature import extreme_eigenvalues, hessian_operator
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import flatten, shapes
from jaxgd.descent.stepping.problem import Problem, Settings
from jaxgd.descent.stepping.task import each


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Start:
    params: Any  # a pytree, or a Staged function of a lane's settings
    state: Any = None  # the optimizer's, when a run continues
    past: Any = field(default_factory=dict)  # what verdicts need of that run, as in `Outcome`
    by_lane: bool = field(default=False, metadata={"static": True})  # leaves have a lane axis
    # The names and dtypes of the settings that a function takes.
    needs: tuple[tuple[str, Any], ...] = field(default=(), metadata={"static": True})

    @property
    def like(self) -> Any:
        """The shapes and dtypes of one lane's parameters."""
        made = isinstance(self.params, Staged)
        return shapes(self.params.result if made else self.params, drop=self.by_lane)

    def of_lanes(self, lanes: Any) -> "Start":
        return jax.tree.map(lambda leaf: leaf[lanes], self) if self.by_lane else self

    def single(self, settings: Settings) -> Any:
        """The parameters of one lane, for a start that has no lane axis."""
        if not isinstance(self.params, Staged):
            return self.params
        return self.params({name: settings[name].astype(dtype) for name, dtype in self.needs})

    def spread(self, settings: Settings) -> tuple[Any, Any, Any]:
        """The parameters, the optimizer state and the past, with a lane axis."""
        if isinstance(self.params, Staged):
            return each(self.single, settings), None, {}
        own, lanes = (self.params, self.state, self.past), len(settings["seed"])
        if self.by_lane:
            return own
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (lanes, *leaf.shape)), own)


@jax.jit
def sharpest(problem: Problem, start: Start, settings: Settings) -> jax.Array:
    """For each lane, the largest curvature at its start, upward or downward."""

    def one(lane: tuple[Any, Settings]) -> jax.Array:
        params, settings = lane
        w = flatten(params if problem.project is None else problem.project(params))
        gradient = functools.partial(problem.gradient, like=params, settings=settings)
        low, high = extreme_eigenvalues(hessian_operator(gradient, w), w)
        return jnp.maximum(high, -low)

    return jax.lax.map(one, (start.spread(settings)[0], settings))
