"""Takes a step with a GPU kernel and without it, on the user's own problem."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxgd.core.backend import to_host
from jaxgd.core.precision import lenient, matmul_precision
from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.core.vectors import shapes, take
from jaxgd.fastpaths.verification import (
    MismatchError,
    agrees,
    away_from_zero,
    distance,
    signature,
    verified,
)
from jaxgd.loop.state import State, begin
from jaxgd.loop.stepping import take_steps
from jaxgd.loop.task import Plan, Task

_MOST_LANES = 64
_SLACK = 1e-3  # of what a step changes: the kernels' exp and log are approximate


def if_it_agrees(plan: Plan) -> Plan | None:
    """The plan, unless its kernel does not lower, does not compile or disagrees with XLA."""
    rows = np.linspace(0, plan.inputs.lanes - 1, min(plan.inputs.lanes, _MOST_LANES)).astype(int)
    given = plan.task, plan.start.of_lanes(rows), take(plan.inputs, rows)

    def build() -> bool:
        beginning = *given, plan.position(plan.first_step)
        lower(*shapes(beginning))
        compare(*beginning)
        return True

    key = signature(given), matmul_precision()
    return plan if verified(plan.fast_paths[-1], key, build) else None


@jax.jit
def _one_step(task: Task, state: State) -> Any:
    """What it changes."""
    end = state.clock.step + 1
    now = take_steps(task, state.lanes, state.cursor, state.clock._replace(stop=end), end, end)[0]
    return now.current.params, now.current.state, now.current.cost


@lenient()
def lower(task: Task, *beginning: Any) -> None:
    """For CUDA, which takes no GPU. An operation that Mosaic lacks is no fault."""
    state = jax.eval_shape(begin, task, *beginning)
    try:
        _one_step.trace(task, state).lower(lowering_platforms=("cuda",))
    except NotImplementedError as error:
        raise UnsupportedError(str(error)) from error


@lenient()
def compare(task: Task, *beginning: Any) -> None:
    """A step that computes the cost, and one that does not."""
    task = dataclasses.replace(task, block_operations=0)  # or one step would always have its cost
    plain = dataclasses.replace(task, kernel=None)
    lanes, cursor, clock = to_host(jax.jit(begin)(plain, *beginning))
    lanes = away_from_zero(lanes)
    before = jax.tree.leaves((lanes.current.params, lanes.current.state, lanes.current.cost))

    def stepped(task: Task, costs_until: Any, nudge: Any) -> list[Any]:
        params = (
            lanes.current.params if nudge is None else jax.tree.map(nudge, lanes.current.params)
        )
        own = lanes._replace(current=lanes.current._replace(params=params))
        state = State(own, cursor, clock._replace(costs_until=costs_until))
        return jax.tree.leaves(to_host(_one_step(task, state)))

    for costs_until in (clock.step + 1, clock.step):
        reference = functools.partial(stepped, plain, np.asarray(costs_until))
        changes = np.array([*map(distance, reference(None), before)])
        slack = _SLACK * np.where(changes < np.inf, changes, 0)
        if not agrees(stepped(task, np.asarray(costs_until), None), reference, slack):
            raise MismatchError("XLA")
