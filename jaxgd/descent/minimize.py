"""Minimises one cost."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxgd.core.inputs import as_data, with_checked_keywords
from jaxgd.core.precision import accurate_products
from jaxgd.descent import driver
from jaxgd.descent.call import Call
from jaxgd.descent.continuing import continued, joined
from jaxgd.descent.diagnosis import diagnose, voice_guards
from jaxgd.descent.loop import State
from jaxgd.descent.options import Options
from jaxgd.descent.outcome import Outcome, conclude
from jaxgd.descent.plan import Plan, plan
from jaxgd.descent.progress import progress as progress_bar
from jaxgd.descent.results import ConvergenceError, Fit, Interrupted, history_of
from jaxgd.descent.status import Status, healthy
from jaxgd.descent.task import Task
from jaxgd.descent.transformed import run_traced


@accurate_products()
def minimize(
    cost: Callable[..., Any],
    start: Any,
    *data: Any,
    optimizer: Any = optax.sgd,
    learning_rate: Any = None,
    steps: int | None = None,
    epochs: int | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    replace: bool = False,
    seed: Any = None,
    has_aux: bool = False,
    record: Mapping[str, Callable[[Any], Any]] | None = None,
    history: bool | Iterable[int] = True,
    score: Callable[[Any], Any] | None = None,
    patience: int | None = None,
    project: Callable[[Any], Any] | None = None,
    l1: Any = None,
    fast: bool = True,
    check: bool = True,
    progress: bool = True,
) -> Fit:
    """Minimises `cost(params, *data)` in a compiled loop.

    Args:
        cost: A pure JAX function that returns a scalar. If it has a parameter `key` it gets a fresh
            one at each step, and if it has `n_rows`, the row count of all the data.
        start: A pytree of numbers, a function from a key to one, or a `Fit` to continue.
        *data: Arrays, lists, frames, series, or pytrees of them.
        optimizer: An optax transformation, or a function that makes one.
        learning_rate: For an optimizer function: a number, a schedule, or "auto", which follows
            the curvature. It is 0.01 if the function needs one.
        steps: Take exactly this many steps. By default, the run goes on until it converges.
        epochs: Or pass over the data this many times.
        tol: The relative distance to a minimum that counts as converged: by default 1e-4 in
            float32, and 1e-6 in float64.
        max_steps: The most steps that a run to convergence may take: by default 100,000.
        batch_size: Step on this many rows, cut from one shuffled epoch after another.
        replace: Draw each batch independently, with replacement.
        seed: Drives a start function, the batches and `key`. By default 0.
        has_aux: The cost returns `(cost, metrics)`, and the history keeps the metrics.
        record: Functions of the parameters, by name, whose values the history keeps.
        history: The steps that the history keeps. True is each of the first 512 and then ever
            fewer. False is none.
        score: A function of the parameters that is lower for better ones, as a validation loss is.
        patience: Stop once `score` has not improved for this many steps, and return the best
            parameters seen.
        project: Maps parameters to the nearest allowed ones, after each step.
        l1: Adds `l1 * sum(abs(params))` to the cost, by proximal steps that give exact zeros.
            A number, or a pytree of weights for the leaves.
        fast: False turns every fast path off.
        check: False returns a run that is not healthy, and does not raise.
        progress: False hides the bar that a long run shows on a terminal or in a notebook.

    Raises:
        ConvergenceError: The run is not healthy. Its `result` holds the run.
        Interrupted: Ctrl-C was pressed. Its `result` holds the work so far.
    """
    given = locals()
    options = Options(**{field.name: given[field.name] for field in dataclasses.fields(Options)})
    cost = with_checked_keywords(cost)
    call = Call(cost, start, as_data(cost, data), options)
    call = continued(call, start) if isinstance(start, Fit) else call
    planned = plan(call)
    if planned.traced:
        return joined(start, _fit(planned, *run_traced(planned)))

    task, state, interrupted = _run(planned, progress)
    outcome, columns = _only_outcome(task, state)
    fit = joined(start, _fit(planned, outcome, columns))
    if interrupted:
        raise Interrupted(fit)
    if fit.status is Status.NON_FINITE and fit.steps == planned.first_step:
        voice_guards(call, planned, 0)
    if check and not healthy(fit.status):
        raise ConvergenceError(diagnose(call, planned, outcome), fit)
    return fit


def _run(plan: Plan, show_progress: bool) -> tuple[Task, State, bool]:
    """Also says whether Ctrl-C cut the run short."""
    task, first, last = jax.device_put(plan.task), plan.first_step, plan.last_step
    state = driver.begin(task, plan.start, plan.settings, plan.place)
    try:
        with progress_bar(show_progress) as report:
            for chunk in driver.chunks(task, state, first, last):
                state = chunk.state
                report((chunk.step - first) / max(1, last - first), f"step {chunk.step:,}")
    except KeyboardInterrupt:
        return task, driver.halted(task, state), True
    return task, state, False


@jax.jit
def _only_outcome(task: Task, state: State) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], (conclude(task, state.lanes), state.history))


def _fit(plan: Plan, outcome: Outcome, columns: Mapping[str, Any]) -> Fit:
    status, steps, best_step, settings = (
        outcome.status,
        outcome.steps,
        outcome.best_step,
        outcome.settings,
    )
    marks = plan.marks[plan.marks <= plan.last_step]
    if plan.traced:
        history = history_of(marks, columns, steps, plan.first_step)
    else:
        small = jax.device_get((status, steps, best_step, settings, columns))
        status, steps, best_step, settings = jax.tree.map(np.ndarray.item, small[:4])
        marks, status = marks[marks <= steps], Status(status)
        history = history_of(marks, small[4], steps, plan.first_step)
    shown = {name: settings[name] for name in ("learning_rate",) if name in settings}
    return Fit(
        outcome.params,
        outcome.cost,
        status,
        steps,
        history,
        shown,
        outcome.score,
        best_step,
        outcome.state,
        settings["seed"],
        plan.path,
    )
