"""What is left of the lanes when they have ended."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxgd.core.jaxprs import effort
from jaxgd.core.vectors import map_rows
from jaxgd.descent.certificate import radius
from jaxgd.descent.lanes import Lane
from jaxgd.descent.status import Status, healthy
from jaxgd.descent.task import Task


class Outcome(NamedTuple):
    params: Any
    state: Any
    cost: Any
    score: Any
    status: Any
    steps: Any
    best_step: Any  # of `params`, with early stopping
    settings: Any
    distance: Any  # from a minimum, in units of the tolerance, as last estimated
    slack: Any  # how far above that minimum the cost may be


def conclude(task: Task, lanes: Lane, evaluate: bool = True, singly: bool = False) -> Outcome:
    """Without `evaluate`, what would take another pass over some data is NaN."""

    def one(lane: Lane) -> Outcome:
        motion, watch, best, status = lane.motion, lane.watch, lane.best, lane.status
        point, cost = (best or motion).point, motion.cost
        if (task.noisy or best) and not evaluate:
            cost = jnp.full_like(cost, jnp.nan)
        elif task.noisy or best:
            cost = task.problem.value(point.params, lane.settings, motion.step)
            status = jnp.where(healthy(status) & ~jnp.isfinite(cost), Status.NON_FINITE, status)
        slack = distance = jnp.zeros(())
        if watch is not None:
            fall = jnp.minimum(abs(cost), abs(motion.trend.first - cost))
            rounding = task.tol * fall + 16 * task.problem.eps(point.params) * abs(cost)
            slack = watch.slope * radius(watch.w, watch.origin, task.tol) + rounding
            distance = watch.distance
        score = task.score and task.score(point.params)
        score = score if evaluate or score is None else jnp.full_like(score, jnp.nan)
        steps = motion.step, best and best.step
        return Outcome(*point[:2], cost, score, status, *steps, lane.settings, distance, slack)

    if singly:
        return lax.map(one, lanes)
    evaluated = [task.score] + [task.problem.cost] * bool(task.noisy or lanes.best)
    return map_rows(one, lanes, sum(effort(f.program).values for f in evaluated if f))
