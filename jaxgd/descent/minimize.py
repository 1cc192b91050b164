"""Minimises one cost."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxgd.core.checks.inputs import as_data, with_checked_keywords
from jaxgd.core.precision import accurate_products, lenient
from jaxgd.descent.checkpoints.keeper import carry_out
from jaxgd.descent.fastpaths.fusion import fused
from jaxgd.descent.planning.call import Call
from jaxgd.descent.planning.columns import with_checked_columns
from jaxgd.descent.planning.continuing import joined, resumed
from jaxgd.descent.planning.options import Options
from jaxgd.descent.planning.plan import plan
from jaxgd.descent.results import ConvergenceError, Fit, Interrupted
from jaxgd.descent.runtime.devices import automatic, layout_of_run
from jaxgd.descent.runtime.progress import progress as progress_bar
from jaxgd.descent.runtime.single import Single, fit_of
from jaxgd.descent.runtime.transformed import run_traced
from jaxgd.descent.status import Status, healthy
from jaxgd.descent.verdicts.diagnosis import diagnose, voice_guards


@accurate_products()
def minimize(
    cost: Callable[..., Any],
    start: Any,
    *data: Any,
    optimizer: Any = None,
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
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
) -> Fit:
    """Minimises `cost(params, *data)` in a compiled loop.

    Args:
        cost: A pure JAX function that returns a scalar. If it has a parameter `key` it gets a fresh
            one at each step, and if it has `n_rows`, the row count of all the data.
        start: A pytree of numbers, a function from a key to one, or a `Fit` to continue.
        *data: Arrays, lists, frames, series, or pytrees of them.
        optimizer: An optax transformation, or a function that makes one. By default it is
            `optax.sgd`, or that of the sweep's lane that is being continued.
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
        history: The steps that the history keeps. True is every step at first, and then ever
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
        checkpoint: A folder to save the run in. The same call again resumes it.
        checkpoint_every: The seconds between saves. By default 60, or more if saving would
            otherwise take over 1% of the time.

    Raises:
        ConvergenceError: The run is not healthy. Its `result` holds the run.
        Interrupted: Ctrl-C was pressed. Its `result` holds the work so far.
    """
    arguments = locals()
    names = (field.name for field in dataclasses.fields(Options))
    given = {name: arguments[name] for name in names if arguments[name] is not None}
    options = Options(**given)
    start = with_checked_columns(start, cost, data, options)
    cost = with_checked_keywords(cost)
    call = Call(cost, automatic(start), automatic(as_data(cost, data)), options)
    call = (
        resumed(call, call.start, given.keys() - {"steps", "epochs"})
        if isinstance(start, Fit)
        else call
    )
    planned = plan(call)
    if planned.traced:
        if checkpoint is not None:
            raise TypeError(
                "A run inside a JAX transformation cannot stop to save: leave out checkpoint=, or "
                "call minimize outside. jaxgd.sweep runs and saves many settings at once."
            )
        with lenient():
            return joined(start, fit_of(call, planned, *run_traced(planned)))

    layout = layout_of_run((planned.task, planned.start), checkpoint is not None)
    planned = fused(call, planned, layout, {})
    with progress_bar(progress) as report, lenient():
        job = Single(call, planned, start, layout, report)
        fit, interrupted = carry_out(job, layout.team, checkpoint, checkpoint_every)
    if interrupted:
        raise Interrupted(fit)
    if fit.status is Status.NON_FINITE and planned.may_be_bad_input(fit.steps):
        voice_guards(call, planned, 0)
    if check and not healthy(fit.status):
        with lenient():
            raise ConvergenceError(diagnose(call, planned, job.outcome()[0]), fit)
    return fit
