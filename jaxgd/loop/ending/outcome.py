"""What is left of the lanes when they have ended."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from jaxgd.core.backend import Array, bound, xp
from jaxgd.core.pytrees import pytree
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.vectors import map_rows, real_dtype, size
from jaxgd.linalg.operators.hessians import hessian_operator, lanczos, ritz_extremes
from jaxgd.loop.ending import instability
from jaxgd.loop.state import Lanes
from jaxgd.loop.task import Task, over_lanes
from jaxgd.problem.objective import without_state
from jaxgd.verdicts.stall import radius
from jaxgd.verdicts.status import Status, healthy

LARGE_FIELDS = "params", "state", "model_state"
"""Those of an `Outcome` that are pytrees as large as the model."""


@pytree
class Outcome:
    """The fields of a result. Checkpoints store them under these names.

    Attributes:
        params: Where it ended, shaped like the start. With `patience`, where its score was best.
        cost: The cost of `params` on all the data. On a stream, its mean over the last batches.
        status: The verdict: a `Status`, or an integer array under a JAX transformation.
        steps: The steps taken, those of any run that it continues included.
        settings: Its learning rate if jaxgd was given one, and its values of a sweep's axes.
        score: `score(params)`, or None without a score.
        best_step: With `patience`, the step that `params` is from.
        state: The optimizer's state.
        model_state: The model's state, as it was with `params`, or None if it has none.
        seed: The seed of its start, its batches and its `key`.
        distance: From a minimum, in units of the tolerance, as last estimated. It is internal.
        slack: How far above that minimum the cost may be. It is internal.
        past: What a continuation needs in order to be judged as one run. It is internal.
    """

    params: Any
    cost: Any
    status: Any
    steps: Any
    settings: Mapping[str, Any]
    score: Any
    best_step: Any
    state: Any
    model_state: Any
    seed: Any
    distance: Any
    slack: Any
    past: Mapping[str, Any]

    def diverging(self, mask: Array) -> "Outcome":
        """With a verdict that further steps could take back, in the lanes of `mask`."""
        status = xp.where(mask, np.int32(Status.DIVERGED), self.status)
        past = {**self.past, "provisional": self.past["provisional"] | mask}
        return dataclasses.replace(self, status=status, past=past)


def conclude(task: Task, lanes: Lanes, evaluate: bool = True) -> Any:
    """The outcome, a noisy run's final values, and the lanes that `instability.review` must see.

    Without `evaluate`, what would take another pass over some data is NaN.
    """
    criteria, now, monitor, best = task.criteria, lanes.checked, lanes.monitor, lanes.best
    reported, first, found = best or now, now.trend.first, {}
    if criteria.noisy or criteria.has_exact_limit or task.objective.score:
        named = task.objective.for_observers(reported.step, reported.state, reported.model_state)
        last = now.params, now.model_state
        seen = (best and best.params, named), last, lanes.inputs, now.step
        found = over_lanes(bound(_values, evaluate), (task, None), seen)
    if criteria.has_exact_limit and task.on_host:  # whose kernels have no eigenvalue routine
        found["curvature"] = _highest_eigenvalues(found["curvature"])
    cost = found["final"]["cost"] if "final" in found else now.cost
    last = found.get("comparable", cost if criteria.noisy else now.cost)  # with the first
    broken = ~xp.isfinite(last if criteria.skips_bad_batches else cost) & evaluate
    status = xp.where(healthy(lanes.status) & broken, Status.NON_FINITE, lanes.status)
    overflowed = healthy(lanes.status) & (last == np.inf) & xp.isfinite(first)
    status = xp.where(overflowed, Status.DIVERGED, status).astype(np.int32)

    slack = distance = xp.zeros_like(lanes.first_norm)
    if monitor is not None:
        fall = xp.minimum(abs(cost), abs(first - cost))
        slack = monitor.slope * radius(monitor.w, monitor.origin, criteria.tol)
        slack = slack + criteria.tol * fall + 16 * criteria.eps * abs(cost)
        distance = monitor.distance

    ended, settings = now.step >= task.schedule.last, lanes.inputs.settings
    unjudged = ended & ((status == Status.COMPLETED) | (status == Status.MAX_STEPS))
    evident = unjudged & instability.is_evident(task, lanes, last, found.get("curvature"))
    provisional = ended & (status == Status.DIVERGED) & xp.isfinite(last)
    past = {"provisional": provisional, "first_cost": first, "first_size": lanes.first_norm}
    outcome = Outcome(
        params=reported.params,
        cost=cost,
        status=status,
        steps=now.step,
        settings={name: settings[name] for name in settings.keys() & {"learning_rate"}},
        score=found.get("score"),
        best_step=best and best.step,
        state=reported.state,
        model_state=reported.model_state,
        seed=settings["seed"],
        distance=distance,
        slack=slack,
        past=past | ({"origin": monitor.origin} if monitor else {}),
    )
    suspect = unjudged & ~evident & instability.is_suspect(criteria, now.trend, last)
    suspect &= not task.solver.is_second_order  # which takes no step that raises the cost
    return outcome.diverging(evident), found["final"] if criteria.noisy else {}, suspect


def _highest_eigenvalues(bands: np.ndarray) -> np.ndarray:
    """Found once for each run of lanes that have the same."""
    is_new = np.r_[True, (bands[1:] != bands[:-1]).any((1, 2))]
    return np.array([ritz_extremes(own)[1] for own in bands[is_new]])[is_new.cumsum() - 1]


def _values(evaluate: bool, shared: Any, lanes: Any) -> dict[str, Any]:
    task = shared[0]
    objective, criteria, stops_early = task.objective, task.criteria, lanes[0][0] is not None

    def one(seen: Any) -> dict[str, Any]:
        (best, named), (params, model_state), lane, step = seen
        cost = task.cost(lane, step, named.model_state)
        reported, found = best if stops_early else params, {}
        if criteria.noisy or stops_early:
            value, metrics = cost.smooth(reported)
            metrics = without_state(metrics).items()
            final = {name: metric * 1.0 for name, metric in metrics if not metric.shape}
            found["final"] = final | {"cost": value + cost.penalty(reported)}
        found["score"] = objective.observe(objective.score, reported, lane.settings, named)
        found = found if evaluate else optax.tree.full_like(found, jnp.nan)
        if evaluate and criteria.noisy and (stops_early or criteria.skips_bad_batches):
            found["comparable"] = task.comparable_cost(params, model_state, lane)
        if criteria.has_exact_limit:  # the Hessian is the same everywhere, so lanes can share it
            zero = jnp.zeros(size(params), real_dtype(params))
            hessian = hessian_operator(lambda w: task.cost(lane).gradient(w, params), zero)
            most = 4 + (task.schedule.last - task.schedule.checks[0]) // 16
            bands = lanczos(hessian, zero, most)
            found["curvature"] = bands if task.on_host else ritz_extremes(bands)[1]
        return found

    values = effort(objective.score.program).values if objective.score else 0
    return map_rows(one, lanes, values + objective.values * (criteria.noisy or stops_early))
