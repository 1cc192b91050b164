"""Says why a run failed, and what to change. Each remedy is one that the call can take."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd.analytic.quadratics import refusal
from jaxgd.analytic.reduction import derivatives, value_and_gradient
from jaxgd.core.arrays import first_non_finite
from jaxgd.core.checks.inputs import data_names
from jaxgd.core.vectors import flatten, size, unflatten
from jaxgd.descent.planning.adapters import states_in
from jaxgd.descent.planning.call import Call, pick
from jaxgd.descent.planning.plan import Plan, is_plain_descent
from jaxgd.descent.planning.starts import Start, sharpest
from jaxgd.descent.status import Status
from jaxgd.descent.stepping.outcome import Outcome

_DENSE_UP_TO = 256
_ILL_CONDITIONED = 1e4
_SINGULAR = (
    "sqrt, norm and fractional powers have no gradient at zero: add a small constant under the "
    "root, or start elsewhere."
)


def diagnose(call: Call, plan: Plan, outcome: Outcome) -> str:
    """The message for one lane's outcome, which is not healthy."""
    status, step, run = Status(int(outcome.status)), int(outcome.steps), _Run(call, plan, outcome)
    if status is Status.NON_FINITE:
        return f"not finite at step {step}: {_non_finite(run)}"
    if status is Status.DIVERGED:
        return f"diverged at step {step}: {_diverged(run)}"
    if status is Status.STALLED:
        return f"stalled at step {step}: {_stalled(run)}"
    return f"not converged after {step} steps: {_slow(run)}"


def voice_guards(call: Call, plan: Plan, lane: int) -> None:
    """Calls the cost outside compiled code, where its own checks of its input can raise."""
    settings = {name: values[lane] for name, values in plan.settings.items()}
    params = plan.start.of_lanes(lane).single(settings)
    with contextlib.suppress(TypeError):  # it may need `key` or `n_rows`, and then has no guards
        filled = pick(call.route("cost"), settings)
        call.cost(jax.tree.map(jnp.asarray, params), *call.data, **filled)


class _Run(NamedTuple):
    call: Call
    plan: Plan
    outcome: Outcome

    @property
    def rate(self) -> float | None:
        rate = self.outcome.settings.get("learning_rate")
        return None if rate is None else float(rate)

    @property
    def plain(self) -> bool:
        return is_plain_descent(self.call) and self.rate is not None

    @property
    def searches(self) -> bool:
        """Whether a line search sets its steps, and not a rate."""
        kinds = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
        return any(states_in(self.outcome.state, kind) for kind in kinds)

    @property
    def or_auto(self) -> str:
        """With `steps`, an automatic rate allows for neither batches nor a sharper place."""
        task = self.plan.task
        works = self.plain and not task.adaptive and (task.converges or task.has_exact_limit)
        return ', or pass learning_rate="auto"' * works

    @property
    def lower_the_rate(self) -> str:
        if self.searches:
            return "Start nearer to a minimum"
        if self.plan.task.adaptive:
            return f"Pass a learning_rate below {self.rate:.3g}"
        return "Lower the learning rate" + ("" if self.rate is None else f" from {self.rate:.6g}")

    def value_and_gradient(self) -> np.ndarray:
        cost = self.plan.task.problem.cost
        return np.asarray(value_and_gradient(cost, self.outcome.params, self._rest))

    def curvatures(self, params: Any) -> tuple[float, float]:
        """The Hessian's lowest and highest eigenvalues. The lowest is NaN for a large model."""
        problem = self.plan.task.problem
        if size(params) > _DENSE_UP_TO:
            settings = jax.tree.map(lambda value: value[None], self.outcome.settings)
            return np.nan, float(sharpest(problem, Start(params), settings)[0])
        _, hessian = derivatives(problem.cost, params, *self._rest)
        if not np.isfinite(hessian).all() or not np.isfinite(flatten(params, np)).all():
            return np.nan, np.nan
        eigenvalues = np.linalg.eigvalsh(hessian)
        return eigenvalues[0], eigenvalues[-1] or np.nan

    @property
    def _rest(self) -> tuple[Any, ...]:
        return self.plan.task.problem.data, self.outcome.settings, np.int32(self.outcome.steps)


def _non_finite(run: _Run) -> str:
    call, plan, outcome = run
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
        gradient = unflatten(run.value_and_gradient()[1:], outcome.params)
        found = _first_bad(gradient, "the gradient of params") or "the optimizer's update is NaN"
        return f"{found}, although the cost is finite. {_SINGULAR}"
    if started:
        remedy = "Start where it is defined"
    elif call.options.project is not None:
        remedy = "Make project keep the parameters strictly inside where it is defined"
    else:
        remedy = run.lower_the_rate + ", or pass project=" * (not run.searches)
    return (
        f"the cost is {float(outcome.cost)}, as after a log or a root of a negative number, a "
        f"division by zero or an overflow. {remedy}, and check the data for wild values."
    )


def _first_bad(tree: Any, name: str) -> str | None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.issubdtype(leaf.dtype, jnp.inexact) and (at := first_non_finite(leaf)) is not None:
            place = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), at, strict=False))
            return f"{name}{jax.tree_util.keystr(path)} is {leaf[at]}{place and ' at '}{place}"
    return None


def _diverged(run: _Run) -> str:
    (_, plan, outcome), rate = run, run.rate or 0
    start = plan.start.of_lanes(0).single(outcome.settings)
    low, high = run.curvatures(start)
    exact = plan.path == "quadratic" or refusal(plan.task.problem.cost, start) is None
    if outcome.cost == -np.inf or (exact and low < -1e-5 * high):
        return "the cost falls without bound, so it has no minimum. Check the signs of its terms."
    limit = f"this cost's limit of {2 / high:.5g}" + ("" if exact else " at the start")
    if run.plain and rate * high > 2:
        cause = f"learning rate {rate:.6g} is above {limit}. Lower it{run.or_auto}."
    else:
        cause = f"the cost is growing without bound. {run.lower_the_rate}."
    if plan.task.batches:
        cause += " The smaller the batches, the lower a rate must be to stay stable."
    return cause + _scaling(low, high)


def _stalled(run: _Run) -> str:
    call, plan, outcome = run
    low, high = run.curvatures(outcome.params)
    slope, constrained = np.abs(run.value_and_gradient()[1:]).max(), plan.task.problem.constrained
    if run.plain and run.rate and run.rate * high > 1.9 and outcome.distance > 1:
        return (
            f"the run oscillates, because learning rate {run.rate:.6g} is too near or above the "
            f"limit of {2 / high:.5g} here. Lower it{run.or_auto}."
        )
    if low < -1e-3 * abs(high) and not constrained:
        return (
            f"the cost curves downward here, by {low:.3g}, so this is a saddle or a maximum. "
            "Start from a slightly different, random point."
        )
    capped = [name for name in ("tol", "max_steps") if getattr(call.options, name) is not None]
    fixed = "pass steps=" + f" in place of {' and '.join(capped)}" * bool(capped)
    if slope < np.finfo(slope.dtype).tiny ** 0.75 or not 1 < outcome.distance < np.inf:
        return (
            "the cost is level here, but this is a saddle or a plateau, and not a minimum. Start "
            "from another point, with random values in place of zeros. If the cost has no "
            f"minimum, as with separable classes, add a penalty, or {fixed}."
        )
    own_optimizer = not (run.plain or run.searches)
    causes = {
        "bounce around a minimum (lower or decay the learning rate)": not run.searches,
        "be held by the optimizer's weight decay (put it in the cost)": own_optimizer,
        "need plain descent to keep to project (leave out the optimizer)": constrained
        and not run.plain,
        "sit at a kink (smooth it, or with plain descent write it as l1= or project=)": True,
        "have slid onto a plateau (start elsewhere)": True,
        "need float64": slope.dtype != np.float64,
    }
    *others, last = (cause for cause, possible in causes.items() if possible)
    return (
        f"the cost has stopped falling, but its gradient is still {slope:.3g}. The run may "
        f"{', '.join(others)}, or {last}. For a run of fixed length, {fixed}."
    ) + _scaling(low, high)


def _slow(run: _Run) -> str:
    (call, plan, outcome), rate = run, run.rate or 0
    low, high = run.curvatures(outcome.params)
    away = float(outcome.distance)
    where = f"about {away:.2g} times tol from a" if 1 < away < 1 / plan.task.tol else "far from any"
    remedies = ["raise max_steps"]
    if run.plain and not plan.task.adaptive and 0 < rate * high < 0.5:
        remedies.insert(0, f"raise the learning rate towards {1 / high:.3g}")
    if not (run.searches or plan.task.problem.constrained):
        instead = " in place of learning_rate" * (call.options.learning_rate is not None)
        remedies.append(f"pass optimizer=optax.lbfgs(){instead}")
    return (
        f"the run is still {where} minimum. To get there, {', or '.join(remedies)}. If the cost "
        "has no minimum, as with separable classes, add a penalty."
    ) + _scaling(low, high)


def _scaling(low: float, high: float) -> str:
    if not low > 0 or high / low < _ILL_CONDITIONED:
        return ""
    return (
        f" The condition number is {high / low:.2g}, so every stable rate is slow: scale the "
        "parameters alike, as by standardising the data's columns."
    )
