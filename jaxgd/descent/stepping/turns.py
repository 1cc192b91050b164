"""Runs a batch's lanes one after another, so that each stays in the CPU's cache.

A lane that has ended takes no turn, so the batch never has to shrink and compile again.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.core.vectors import select
from jaxgd.descent.status import RUNNING
from jaxgd.descent.stepping import loop
from jaxgd.descent.stepping.loop import State
from jaxgd.descent.stepping.task import Task


def advance(task: Task, state: State, until: Any, fewest: Any) -> State:
    """As `loop.advance_and_settle`. The lanes share their shuffled epochs, a window at a time."""

    def round_of_turns(state: State) -> State:
        state, reach = loop.slide(task, state)
        running = state.lanes.status == RUNNING
        (order,) = jnp.nonzero(running, size=len(running))
        turn = functools.partial(_turn, task, state.clock, jnp.minimum(until, reach))
        return lax.fori_loop(0, running.sum(), lambda i, state: turn(order[i], state), state)

    return lax.while_loop(lambda state: state.is_due(until, fewest), round_of_turns, state)


def _turn(task: Task, clock: loop.Clock, until: Any, lane: Any, state: State) -> State:
    """Takes one lane from `clock` to `until`. The state keeps the clock that got furthest."""
    own = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, lane, 1), state[:3])
    alone = State._make((*own, state.window, clock))
    alone = loop.advance_and_settle(task, alone, until, 0, slides=False)
    put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=lane, axis=0)
    furthest = select(alone.clock.step >= state.clock.step, alone.clock, state.clock)
    return State._make((*jax.tree.map(put, state[:3], alone[:3]), state.window, furthest))
