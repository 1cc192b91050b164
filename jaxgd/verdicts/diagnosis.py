"""Says why a run failed, and what to change. Each remedy is one that the call can take."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.analytic.quadratics import quadratic, refusal
from jaxgd.analytic.reduction import derivatives, value_and_gradient
from jaxgd.analytic.row_moments import MOST_PARAMETERS
from jaxgd.core.arrays import first_non_finite
from jaxgd.core.checks.inputs import data_names, home_module
from jaxgd.core.vectors import flatten, size, take, unflatten
from jaxgd.problem.call import Call, pick
from jaxgd.problem.objective import BoundCost, Settings
from jaxgd.problem.rows import blocks, map_files
from jaxgd.verdicts.status import Criteria, Status

_DENSE_UP_TO = 256
_BLOCK_ROWS = 2**14
_ILL_CONDITIONED = 1e4
_SINGULAR = (
    "sqrt, norm and fractional powers have no gradient at zero: add a small constant under the "
    "root, or start elsewhere."
)


def diagnose(run: "Failure") -> str:
    status, step = run.fit.status, run.fit.steps
    if status is Status.NON_FINITE:
        return f"not finite at step {step}: {_non_finite(run)}"
    if status is Status.DIVERGED:
        return f"diverged at step {step}: {_diverged(run)}"
    if status is Status.STALLED:
        return f"stalled at step {step}: {_stalled(run)}"
    return f"not converged after {step} steps: {_slow(run)}"


def raise_input_errors(call: Call, params: Any, settings: Settings, in_blocks: bool) -> None:
    """Calls the cost outside compiled code, where its own checks of its input can raise."""
    size = _BLOCK_ROWS if in_blocks and call.stream is None else call.rows
    if size < call.rows and home_module(call.cost) != "jaxgd.costs":
        return  # it may need a batch's size
    with contextlib.suppress(TypeError):  # it may need `key` or `n_rows`, and then has no checks
        filled = pick(call.route("cost"), settings)
        for first in range(0, call.rows, size) if size < call.rows else [None]:
            data = call.data if first is None else take(call.data, slice(first, first + size))
            call.cost(jax.tree.map(jnp.asarray, params), *data, **filled)


class Failure(NamedTuple):
    """A run that is not healthy."""

    call: Call
    criteria: Criteria
    fit: Any
    cost: BoundCost
    start: Any
    plain: bool  # descent
    searches: bool  # a line search or a trust region sets its steps, and not a rate
    sgd: dict[str, Any] | None  # its momentum and nesterov, if it is `optax.sgd`

    @property
    def rate(self) -> float | None:
        return self.fit.settings["learning_rate"] if "learning_rate" in self.cost.settings else None

    @property
    def or_auto(self) -> str:
        """With `steps`, an automatic rate allows for neither batches nor a sharper place."""
        allowed_for = self.criteria.converges or self.criteria.has_exact_limit
        works = self.plain and not self.criteria.adaptive and allowed_for
        return ', or pass learning_rate="auto"' * works

    @property
    def lower_the_rate(self) -> str:
        if self.searches:
            return "Start nearer to a minimum"
        if self.criteria.adaptive:
            return f"Pass a learning_rate below {self.rate:.3g}"
        return "Lower the learning rate" + ("" if self.rate is None else f" from {self.rate:.6g}")

    def minibatch_limit(self) -> float:
        """In mean square, where the theory covers the run. Otherwise NaN."""
        call = self.call
        is_plain = not (self.cost.constrained or call.all_data) and call.options.replace
        if self.sgd is not None and is_plain and size(self.start) <= MOST_PARAMETERS:
            with contextlib.suppress(ValueError, TypeError):  # it is no mean of quadratic rows
                exact = quadratic(call.cost, self.start, *call.data)
                return exact.stability_limit(**self.sgd, batch_size=call.options.batch_size)
        return np.nan

    def value_and_gradient(self) -> np.ndarray:
        return np.asarray(value_and_gradient(self.cost.function, self.fit.params, self._rest))

    def curvatures(self, params: Any) -> tuple[float, float]:
        """The Hessian's lowest and highest eigenvalues. The lowest is NaN for a large model."""
        if size(params) > _DENSE_UP_TO:
            return np.nan, float(jax.jit(BoundCost.sharpness)(self.cost, params))
        _, hessian = derivatives(self.cost.function, params, *self._rest)
        if not np.isfinite(hessian).all() or not np.isfinite(flatten(params, np)).all():
            return np.nan, np.nan
        eigenvalues = np.linalg.eigvalsh(hessian)
        return eigenvalues[0], eigenvalues[-1] or np.nan

    @property
    def _rest(self) -> tuple[Any, ...]:
        return self.cost.data, self.cost.settings, self.cost.step, self.cost.named


def _non_finite(run: Failure) -> str:
    call, fit = run.call, run.fit
    data = map_files(lambda file: file.file, call.all_data or call.data)
    for name, argument in zip(data_names(call.cost, len(data)), data, strict=True):
        if found := _first_bad(argument, name):
            return f"{found}. Drop or fill such rows, or mask them in the cost."
    started = fit.steps == call.first_step
    if found := _first_bad(fit.params, "params"):
        if started:
            return f"{found}. Start from finite values."
        cause = "its gradient or update was not finite the step before"
        return f"{found}, because {cause}. {_SINGULAR}"
    if found := _first_bad(fit.model_state, "model_state", np.isnan):
        return f"{found}. Start it from numbers, and check how the cost updates it."
    if call.stream is not None and not started:
        return (
            f"the cost is not finite on the stream's batch of step {fit.steps}. Look in that batch "
            f"for NaN or wild values. If it has none: {run.lower_the_rate.lower()}."
        )
    if np.isfinite(fit.cost):
        gradient = unflatten(run.value_and_gradient()[1:], fit.params)
        found = _first_bad(gradient, "the gradient of params") or "the optimizer's update is NaN"
        return f"{found}, although the cost is finite. {_SINGULAR}"
    if started:
        remedy = "Start where it is defined"
    elif run.cost.project is not None:
        limit = "project" if call.options.bounds is None else "bounds"
        remedy = f"Make {limit} keep the parameters strictly inside where it is defined"
    else:
        remedy = run.lower_the_rate + ", or pass bounds=" * (not run.searches)
    return (
        f"the cost is {float(fit.cost)}, as after a log or a root of a negative number, a "
        f"division by zero or an overflow. {remedy}, and check the data for wild values."
    )


def _first_bad(tree: Any, name: str, is_bad: Any = None) -> str | None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact) or (is_bad and not is_bad(leaf).any()):
            continue
        if (at := _first_non_finite(leaf)) is not None:
            place = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), at, strict=False))
            return f"{name}{jax.tree_util.keystr(path)} is {leaf[at]}{place and ' at '}{place}"
    return None


def _first_non_finite(array: Any) -> tuple[int, ...] | None:
    if not isinstance(array, np.memmap):
        return first_non_finite(array)
    row = 0
    for block in blocks(array):
        if (at := first_non_finite(block)) is not None:
            return row + at[0], *at[1:]
        row += len(block)


def _diverged(run: Failure) -> str:
    fit, rate, (low, high) = run.fit, run.rate or 0, run.curvatures(run.start)
    exact = "quadratic" in fit.path or refusal(run.cost.function, run.start) is None
    if fit.cost == -np.inf or (exact and low < -1e-5 * high):
        return "the cost falls without bound, so it has no minimum. Check the signs of its terms."
    limit = f"this cost's limit of {2 / high:.5g}" + ("" if exact else " at the start")
    limit += " on the stream's first batch" * (run.call.stream is not None)
    if (drawn := run.minibatch_limit()) < rate:
        return (
            f"learning rate {rate:.6g} is above this cost's limit of {drawn:.5g} for batches of "
            f"{run.call.options.batch_size}. Lower it, or make the batches larger."
        ) + _scaling(run, low, high)
    if run.plain and rate * high > 2:
        cause = f"learning rate {rate:.6g} is above {limit}. Lower it{run.or_auto}."
    else:
        cause = f"the cost is growing without bound. {run.lower_the_rate}."
    if run.call.options.batch_size or run.call.stream:
        cause += " The smaller the batches, the lower a rate must be to stay stable."
    return cause + _scaling(run, low, high)


def _stalled(run: Failure) -> str:
    call, fit = run.call, run.fit
    low, high = run.curvatures(fit.params)
    slope, constrained = np.abs(run.value_and_gradient()[1:]).max(), run.cost.constrained
    if run.plain and run.rate and run.rate * high > 1.9 and fit.distance > 1:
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
    if slope < np.finfo(slope.dtype).tiny ** 0.75 or not 1 < fit.distance < np.inf:
        return (
            "the cost is level here, but this is a saddle or a plateau, and not a minimum. Start "
            "from another point, with random values in place of zeros. If the cost has no "
            f"minimum, as with separable classes, add a penalty, or {fixed}."
        )
    own_optimizer = not (run.plain or run.searches)
    causes = {
        "bounce around a minimum (lower or decay the learning rate)": not run.searches,
        "be held by the optimizer's weight decay (put it in the cost)": own_optimizer,
        "sit at a kink (smooth it, or write it as l1= or as a constraint)": True,
        "have slid onto a plateau (start elsewhere)": True,
        "need float64": slope.dtype != np.float64,
    }
    *others, last = (cause for cause, possible in causes.items() if possible)
    return (
        f"the cost has stopped falling, but its gradient is still {slope:.3g}. The run may "
        f"{', '.join(others)}, or {last}. For a run of fixed length, {fixed}."
    ) + _scaling(run, low, high)


def _slow(run: Failure) -> str:
    call, fit, rate = run.call, run.fit, run.rate or 0
    low, high = run.curvatures(fit.params)
    away = float(fit.distance)
    near = 1 < away < 1 / run.criteria.tol
    where = f"about {away:.2g} times tol from a" if near else "far from any"
    remedies = ["raise max_steps"]
    if run.plain and not run.criteria.adaptive and 0 < rate * high < 0.5:
        remedies.insert(0, f"raise the learning rate towards {1 / high:.3g}")
    if not run.call.options.is_second_order:
        instead = " in place of learning_rate" * (call.options.learning_rate is not None)
        remedies.append(f'pass optimizer="auto"{instead}')
    return (
        f"the run is still {where} minimum. To get there, {', or '.join(remedies)}. If the cost "
        "has no minimum, as with separable classes, add a penalty."
    ) + _scaling(run, low, high)


def _scaling(run: Failure, low: float, high: float) -> str:
    if run.call.options.is_second_order or not low > 0 or high / low < _ILL_CONDITIONED:
        return ""
    return (
        f" The condition number is {high / low:.2g}, so every stable rate is slow: scale the "
        "parameters alike, as by standardising the data's columns."
    )
