"""What is left of the lanes when they have ended."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.vectors import map_rows
from jaxgd.descent.status import Status, healthy
from jaxgd.descent.stepping.lanes import Lane
from jaxgd.descent.stepping.task import Task
from jaxgd.descent.verdicts import instability
from jaxgd.descent.verdicts.watch import radius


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
    final: dict[str, Any]  # of a noisy run: the cost and the scalar metrics, on all the data
    suspect: Any  # `review` has yet to say whether it is unstable
    past: dict[str, Any]  # what the verdicts of a continuation need. These names are stored.

    def diverging(self, mask: Any, xp: Any = jnp) -> "Outcome":
        """With a verdict that further steps could take back, in the lanes of `mask`."""
        status = xp.where(mask, xp.int32(Status.DIVERGED), self.status)
        past = {**self.past, "provisional": self.past["provisional"] | mask}
        return self._replace(status=status, past=past)


def conclude(task: Task, lanes: Lane, evaluate: bool = True, singly: bool = False) -> Outcome:
    """Without `evaluate`, what would take another pass over some data is NaN."""

    def one(lane: Lane) -> Outcome:
        motion, watch, best, settings = lane.motion, lane.watch, lane.best, lane.settings
        point, cost, final = (best or motion).point, motion.cost, {}
        if task.noisy or best:
            value, metrics = task.problem.smooth(point.params, settings, motion.step)
            final = {name: metric * 1.0 for name, metric in metrics.items() if not metric.shape}
            final["cost"] = value + task.problem.penalty(point.params, settings)
            final = final if evaluate else optax.tree.full_like(final, jnp.nan)
            cost = final["cost"]
        last = cost if task.noisy else motion.cost  # comparable with the first
        if task.noisy and evaluate and (best or task.skips_bad_batches):
            last = task.comparable_cost(motion.point.params, settings)
        broken = evaluate & ~jnp.isfinite(last if task.skips_bad_batches else cost)
        status = jnp.where(healthy(lane.status) & broken, Status.NON_FINITE, lane.status)
        overflowed = healthy(lane.status) & (last == jnp.inf) & jnp.isfinite(motion.trend.first)
        status = jnp.where(overflowed, Status.DIVERGED, status)

        slack = distance = jnp.zeros(())
        if watch is not None:
            fall = jnp.minimum(abs(cost), abs(motion.trend.first - cost))
            rounding = task.tol * fall + 16 * task.problem.eps(point.params) * abs(cost)
            slack = watch.slope * radius(watch.w, watch.origin, task.tol) + rounding
            distance = watch.distance
        score = task.observe(task.score, point.params, settings)
        score = score if evaluate or score is None else jnp.full_like(score, jnp.nan)

        ended = motion.step >= task.last
        unjudged = ended & ((status == Status.COMPLETED) | (status == Status.MAX_STEPS))
        evident = unjudged & instability.is_evident(task, lane, last)
        past = {
            "provisional": ended & (status == Status.DIVERGED) & jnp.isfinite(last),
            "first_cost": motion.trend.first,
            "first_size": lane.first_size,
            **({"origin": watch.origin} if watch else {}),
        }
        return Outcome(
            *(point.params, point.state, cost, score, status, motion.step, best and best.step),
            *(settings, distance, slack, final if task.noisy else {}),
            unjudged & ~evident & instability.is_suspect(task, lane, last),
            past,
        ).diverging(evident)

    if singly:
        return lax.map(one, lanes)
    evaluated = [task.score] + [task.problem.cost] * bool(task.noisy or lanes.best)
    return map_rows(one, lanes, sum(effort(f.program).values for f in evaluated if f))


def review(task: Task, lanes: Lane, suspect: jax.Array, place: jax.Array) -> jax.Array:
    """A mask of the suspect lanes that are unstable. The others take no time."""

    def one(pair: tuple[Lane, jax.Array]) -> jax.Array:
        lane, wanted = pair
        return instability.blows_up(task, lane, place, wanted)

    return lax.map(one, (lanes, suspect))
