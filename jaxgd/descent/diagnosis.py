"""Says why a run failed, and what to change."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd.analytic.quadratics import refusal
from jaxgd.analytic.reduction import derivatives, value_and_gradient
from jaxgd.core.arrays import first_non_finite
from jaxgd.core.inputs import data_names
from jaxgd.core.vectors import flatten, size, unflatten
from jaxgd.descent.call import Call
from jaxgd.descent.outcome import Outcome
from jaxgd.descent.plan import Plan
from jaxgd.descent.starts import Start, sharpest
from jaxgd.descent.status import Status

_DENSE_UP_TO = 256
_ILL_CONDITIONED = 1e4


def diagnose(call: Call, plan: Plan, outcome: Outcome) -> str:
    """The message for one lane's outcome, which is not healthy."""
    status, step = Status(int(outcome.status)), int(outcome.steps)
    if status is Status.NON_FINITE:
        return f"not finite at step {step}: {_non_finite(call, plan, outcome)}"
    if status is Status.DIVERGED:
        return f"diverged at step {step}: {_diverged(call, plan, outcome)}"
    if status is Status.STALLED:
        return f"stalled at step {step}: {_stalled(call, plan, outcome)}"
    return f"not converged after {step} steps: {_slow(call, plan, outcome)}"


def voice_guards(call: Call, plan: Plan, lane: int) -> None:
    """Calls the cost outside compiled code, where its own checks of its input can raise."""
    settings = {name: values[lane] for name, values in plan.settings.items()}
    params = plan.start.of_lanes(lane).single(settings)
    filled = {keyword: settings[name] for keyword, name in call.routes.cost.items()}
    with contextlib.suppress(TypeError):  # it may need `key` or `n_rows`, and then has no guards
        call.cost(jax.tree.map(jnp.asarray, params), *call.data, **filled)


def _non_finite(call: Call, plan: Plan, outcome: Outcome) -> str:
    for name, argument in zip(data_names(call.cost, len(call.data)), call.data, strict=True):
        if found := _first_bad(argument, name):
            return f"{found}. Drop or fill such rows, or mask them in the cost."
    started = int(outcome.steps) == plan.first_step
    if found := _first_bad(outcome.params, "params"):
        if started:
            return f"{found}. Start from finite values."
        return (
            f"{found}, because its gradient or update was not finite the step before. {_SINGULAR}"
        )
    if np.isfinite(outcome.cost):
        gradient = unflatten(_value_and_gradient(plan, outcome)[1:], outcome.params)
        found = _first_bad(gradient, "the gradient of params") or "the optimizer's update is NaN"
        return f"{found}, although the cost is finite. {_SINGULAR}"
    remedy = "Start where it is defined" if started else "Lower the learning rate, or pass project="
    return (
        f"the cost is {float(outcome.cost)}, as after a log or a root of a negative number, or a "
        f"division by zero. {remedy}, and check any data that the cost closes over."
    )


_SINGULAR = (
    "sqrt, norm and fractional powers have no gradient at zero: add a small constant under the "
    "root, or start elsewhere."
)


def _first_bad(tree: Any, name: str) -> str | None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.issubdtype(leaf.dtype, jnp.inexact) and (at := first_non_finite(leaf)) is not None:
            place = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), at, strict=False))
            return f"{name}{jax.tree_util.keystr(path)} is {leaf[at]}{place and ' at '}{place}"
    return None


def _diverged(call: Call, plan: Plan, outcome: Outcome) -> str:
    rate = _rate(outcome)
    start = plan.start.of_lanes(0).single(outcome.settings)
    low, high = _curvatures(plan, start, outcome)
    exact = plan.path == "quadratic" or refusal(plan.task.problem.cost, start) is None
    if outcome.cost == -np.inf or (exact and low < -1e-5 * high):
        return "the cost falls without bound, so it has no minimum. Check the signs of its terms."
    limit = f"this cost's limit of {2 / high:.5g}" + ("" if exact else " at the start")
    if _plain(call) and rate is not None and rate * high > 2:
        cause = (
            f'learning rate {rate:.6g} is above {limit}. Lower it, or pass learning_rate="auto".'
        )
    else:
        bound = f" Plain descent would have to stay under {limit}." if high > 0 else ""
        named = "the learning rate" if rate is None else f"the learning rate, {rate:.6g}"
        cause = f"the cost is growing without bound. Lower {named}.{bound}"
    return cause + _scaling(low, high)


def _stalled(call: Call, plan: Plan, outcome: Outcome) -> str:
    low, high = _curvatures(plan, outcome.params, outcome)
    rate, slope = _rate(outcome), np.abs(_value_and_gradient(plan, outcome)[1:]).max()
    if _plain(call) and rate is not None and rate * high > 1.9:
        return (
            f"the run oscillates, because learning rate {rate:.6g} is too near or above the limit "
            f'of {2 / high:.5g} here. Lower it, or pass learning_rate="auto".'
        )
    if low < -1e-3 * abs(high) and not plan.task.problem.constrained:
        return (
            f"the cost curves downward here, by {low:.3g}, so this is a saddle or a maximum. "
            "Start from a slightly different, random point."
        )
    if slope < np.finfo(slope.dtype).tiny ** 0.75 or outcome.distance <= 1:
        return (
            "the cost is flat here, and not shown to rise again. It may have no minimum, as with "
            "separable classes: add a penalty, or pass steps= for a run of fixed length."
        )
    return (
        f"the cost has stopped falling, but its gradient is still {slope:.3g}. The run may bounce "
        "around a minimum (lower or decay the learning rate), sit at a kink (use l1= or project=), "
        "be held by the optimizer's weight decay (put it in the cost), or need float64. "
        "For a run of fixed length, pass steps=." + _scaling(low, high)
    )


def _slow(call: Call, plan: Plan, outcome: Outcome) -> str:
    low, high = _curvatures(plan, outcome.params, outcome)
    rate, away = _rate(outcome), float(outcome.distance * plan.task.tol)
    where = f"about {away:.2g} from a minimum, relative" if 0 < away < 1 else "far from any minimum"
    faster = ""
    if _plain(call) and rate is not None and 0 < rate * high < 0.5:
        faster = f"raise the learning rate towards {1 / high:.3g}, "
    return (
        f"the run is still {where}. To get there, {faster}raise max_steps, or pass "
        "optimizer=optax.lbfgs(). If the cost has no minimum, as with separable classes, add a "
        "penalty." + _scaling(low, high)
    )


def _scaling(low: float, high: float) -> str:
    if not low > 0 or high / low < _ILL_CONDITIONED:
        return ""
    return (
        f" The condition number is {high / low:.2g}, so every stable rate is slow: scale the "
        "parameters alike, as by standardising the data's columns."
    )


def _plain(call: Call) -> bool:
    return call.options.optimizer is optax.sgd and not call.routes.optimizer


def _rate(outcome: Outcome) -> float | None:
    rate = outcome.settings.get("learning_rate")
    return None if rate is None else float(rate)


def _rest(plan: Plan, outcome: Outcome) -> tuple[Any, ...]:
    return plan.task.problem.data, outcome.settings, np.int32(outcome.steps)


def _value_and_gradient(plan: Plan, outcome: Outcome) -> np.ndarray:
    cost = plan.task.problem.cost
    return np.asarray(value_and_gradient(cost, outcome.params, _rest(plan, outcome)))


def _curvatures(plan: Plan, params: Any, outcome: Outcome) -> tuple[float, float]:
    """The Hessian's lowest and highest eigenvalues. The lowest is NaN for a large model."""
    problem = plan.task.problem
    if size(params) > _DENSE_UP_TO:
        settings = jax.tree.map(lambda value: value[None], outcome.settings)
        return np.nan, float(sharpest(problem, Start(params), settings)[0])
    _, hessian = derivatives(problem.cost, params, *_rest(plan, outcome))
    if not np.isfinite(hessian).all() or not np.isfinite(flatten(params, np)).all():
        return np.nan, np.nan
    eigenvalues = np.linalg.eigvalsh(hessian)
    return eigenvalues[0], eigenvalues[-1] or np.nan
