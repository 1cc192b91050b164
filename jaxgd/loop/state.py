"""The loop's state. Checkpoints store it under these names: a new one needs a migration."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import Array, across_slots, namespace, xp
from jaxgd.core.vectors import each_lane, flatten, map_rows, tree_norm
from jaxgd.loop.task import Task, over_lanes
from jaxgd.problem.data.base import Inputs
from jaxgd.problem.start import Start
from jaxgd.verdicts.divergence import Trend
from jaxgd.verdicts.stall import Monitor
from jaxgd.verdicts.status import RUNNING


class Iterate(NamedTuple):
    """What changes with every step. It freezes at the first cost that is not finite."""

    params: Any
    state: Any  # the solver's
    compensation: Any  # what rounding has dropped from the updates, if that is kept
    step: Any = None
    cost: Any = None  # the last that was computed
    trend: Any = None
    model_state: Any = None

    @property
    def bare(self) -> "Iterate":
        """Without what only the verdicts read."""
        return self._replace(step=None, cost=None, trend=None)

    def with_cost(self, cost: Array, step: Array) -> "Iterate":
        cost = xp.where(self.step == step, cost, self.cost)
        return self._replace(cost=cost, trend=self.trend.after(cost, self.step))


class Best(NamedTuple):
    """For early stopping: the lowest score so far."""

    score: Array
    params: Any
    state: Any
    step: Array
    model_state: Any


class Lanes(NamedTuple):
    """Every leaf has a leading lane axis. Once a lane has a verdict, it stays as it is."""

    inputs: Inputs
    current: Iterate
    checked: Iterate  # as of the last check, as is all that follows
    status: Array
    fallback: Array  # the status of a candidate if its certificate fails
    first_norm: Array
    monitor: Any  # of a run to convergence
    best: Any  # with early stopping
    history: dict[str, Array]  # each (lanes, recorded steps, ...)


class Clock(NamedTuple):
    """All lanes of a batch are at the same step."""

    step: Array
    checked: Array  # the step of the last check
    stop: Array  # the next step that is checked or recorded
    costs_until: Array  # steps before this compute the cost

    def is_due(self, until: Any) -> Array:
        """Whether a step or a check is left before `until`."""
        return (self.step < until) | (self.step == self.stop)


class State(NamedTuple):
    lanes: Lanes
    cursor: Any  # the data's
    clock: Clock

    def is_due(self, until: Any, fewest: Any) -> Array:
        """And over `fewest` lanes are running."""
        return self.clock.is_due(until) & across_slots(
            (self.lanes.status == RUNNING).sum() > fewest
        )

    def with_status(self, status: Any) -> "State":
        return self._replace(lanes=self.lanes._replace(status=status))


def begin(task: Task, start: Start, inputs: Inputs, position: Any) -> State:
    step, objective, criteria = position[0], task.objective, task.criteria
    shared, own = (None, start) if start.by_lane else (start, None)
    first, past, value, nearby = over_lanes(_first_values, (task, shared), (own, inputs))
    norm, cost, metrics = tree_norm(first.params, 1), objective.cost.result[0], objective.metrics
    full = functools.partial(namespace(step).full, inputs.lanes)

    value = full(np.nan if value is None else value, jnp.promote_types(cost.dtype, "f"))
    if "provisional" in past:  # it is judged as if it had never stopped
        value = xp.where(past["provisional"], past["first_cost"], value).astype(value.dtype)
        norm = xp.where(past["provisional"], past["first_size"], norm).astype(norm.dtype)
    steps = full(step, np.int32)
    first = first._replace(step=steps, cost=full(0, cost.dtype), trend=Trend.unseen(value))
    monitor = nearby and Monitor.first(past.get("origin", nearby[0]), steps, *nearby[1:])
    best = None
    if objective.score is not None and criteria.patience is not None:
        unseen = full(np.inf, objective.score.result.dtype)
        best = Best(unseen, first.params, first.state, steps, first.model_state)
    entries = {**metrics, **(objective.record.result if objective.record else {}), "cost": cost}
    zeros, slots = namespace(step).zeros, (inputs.lanes, len(task.schedule.recorded))
    history = {name: zeros(slots + entry.shape, entry.dtype) for name, entry in entries.items()}
    running = full(RUNNING, np.int32)
    lanes = Lanes(inputs, first, first, running, running, norm, monitor, best, history)
    clock = Clock(step, step, step, namespace(step).asarray(task.schedule.costs_until, np.int32))
    return State(lanes, task.data.cursor(*position), clock)


def first_iterate(task: Task, lane: Inputs, params: Any, state: Any, model_state: Any) -> Iterate:
    """Of one lane. `state` is None, unless the run continues another."""
    if state is None:
        params = params if task.objective.project is None else task.objective.project(params)
        # A weakly typed leaf would change its type in the first step, and compile the loop twice.
        state = task.solver.init(params, lane.settings)
        state = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), state)
    zeros = jax.tree.map(lambda w: jnp.zeros(w.shape, jnp.promote_types(w.dtype, "f")), params)
    compensation = zeros if task.criteria.compensated else None
    return Iterate(params, state, compensation, model_state=model_state)


def _first_values(shared: Any, own: Any) -> Any:
    task, start, inputs = shared[0], shared[1] or own[0], own[1]

    def one(begun: Any, lane: Inputs) -> Any:
        *begun, past = begun
        first, value, nearby = first_iterate(task, lane, *begun), None, None
        if task.criteria.noisy:  # one batch's cost says little of another's
            value = task.comparable_cost(first.params, first.model_state, lane)
            value = jnp.nan_to_num(value, nan=jnp.inf, posinf=jnp.inf)
        if task.criteria.converges:
            # A second point gives a curvature, so that a start at the minimum is seen at once.
            w = flatten(first.params)
            nearby = w, w * 1.01, task.cost(lane).gradient(w * 1.01, first.params)
        return first, past, value, nearby

    starts = start.spread(inputs.settings), inputs
    if task.criteria.noisy and inputs.lanes > 1:  # then each takes a pass over all the data
        return map_rows(lambda pair: one(*pair), starts, task.objective.values)
    return each_lane(one, *starts)
