"""Finds the very step at which each lane reaches a target, which a thinned history cannot.

An optimizer sees the parameters at every step, so the count rides along in its state.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from jaxgd.core.backend import select
from jaxgd.core.vectors import real_dtype
from jaxgd.problem.optimizers import is_ready
from jaxgd.solvers.optax_adapters import Adapted, adapted, states_in


def hold(steps: Any, xp: Any = np) -> Any:
    """How long a run that took `steps` must then stay within the target.

    Without this, tuning finds settings that swing through the target and out again.
    """
    return xp.maximum(10, steps // 4)


class Count(NamedTuple):
    steps: Any
    gradients: Any


class Approach(NamedTuple):
    """It stops changing once the target has been held."""

    spent: Count
    needed: Count  # before the current stay within the target
    error: Any

    def reached(self, xp: Any = np) -> Any:
        return self.spent.steps - self.needed.steps >= hold(self.needed.steps, xp)


def tracked(optimizer: Any, error: Callable[[Any], Any], target: float) -> Any:
    """The same optimizer, or function that makes one, with `(state, Approach)` as its state."""
    if not is_ready(optimizer):

        @functools.wraps(optimizer)  # a sweep reads the signature
        def make(**settings: Any) -> Any:
            made = optimizer(**settings)
            return tracked(made, error, target) if is_ready(made) else made

        return make
    inner = adapted(optimizer)

    def init(params: Any) -> Any:
        none = Count(jnp.int32(0), jnp.int32(0))
        return inner.init(params), Approach(none, none, jnp.ones((), real_dtype(params)))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        own, approach = state
        updates, own = inner.update(updates, own, params, **extra)
        spent = Count(approach.spent.steps + 1, approach.spent.gradients + 1 + _searched(own))
        now = error(params).astype(approach.error.dtype)
        later = Approach(spent, select(now <= target, approach.needed, spent), now)
        return updates, (own, select(approach.reached(jnp), approach, later))

    return Adapted(init, update)


def _searched(state: Any) -> Any:
    """The gradients that line searches took in this step. Backtracking takes only values."""
    searches = states_in(state, optax.ZoomLinesearchInfo)
    return sum(search.num_linesearch_steps.astype(jnp.int32) for search in searches)
