"""Minimises one cost."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd.api import continuation
from jaxgd.api.execution import execute, read_call, takes_options
from jaxgd.api.groups import call_of
from jaxgd.api.planning import plan, with_automatic_rates
from jaxgd.core.checks.inputs import bound_keywords
from jaxgd.core.keys import bits_as_keys
from jaxgd.core.precision import accurate_products, lenient
from jaxgd.core.vectors import take
from jaxgd.fastpaths import fastest
from jaxgd.loop.derivatives import run_traced
from jaxgd.loop.task import Plan
from jaxgd.problem.data.streams import refuse_iterators
from jaxgd.problem.each import has_marks
from jaxgd.problem.settings.grid import Grid, plain
from jaxgd.results.fit import ConvergenceError, Fit
from jaxgd.results.parts import part_of
from jaxgd.solvers.optax_solver import is_sgd
from jaxgd.verdicts.diagnosis import Failure, diagnose
from jaxgd.verdicts.status import healthy


@takes_options
@accurate_products()
def minimize(
    cost: Callable[..., Any], start: Any, *data: Any, check: bool = True, **options: Any
) -> Fit:
    """Minimises `cost(params, *data)` in a compiled loop.

    Args:
        cost: A pure JAX function that returns a scalar. If it has a parameter `key` it gets a fresh
            one at each step, and if it has `n_rows`, the row count of all the data. It can
            also take `step` and `model_state`, as can a score and a record, with `opt_state`.
        start: A pytree of numbers, a function from a key to one, or a `Fit` to continue.
        *data: Arrays, lists, frames, series, or pytrees of them. Or one `jaxgd.stream`.
        check: False returns a run that is not healthy, and does not raise.

    Raises:
        ConvergenceError: The run is not healthy. Its `result` holds the run.
        RunError: The stream or the callback failed. Its `result` holds the work so far.
        Interrupted: Ctrl-C was pressed. Its `result` holds the work so far.
    """
    refuse_iterators(data)
    if has_marks((start, data)):
        raise TypeError("each gives every lane of a sweep its own value: call jaxgd.sweep.")
    call = own = read_call("minimize", cost, start, data, options)
    grid, lane = Grid({}, ()), np.zeros(1, int)
    if isinstance(call.start, Fit):
        given = [name for name, value in options.items() if value is not None]
        axes, prepare, columns = continuation.inherited(call, grid, call.start, given)
        own, grid = call_of(call, axes, lane, (), prepare), Grid(columns, ())
    planned = plan(own, lane)
    if planned.traced:
        return _traced(with_automatic_rates(fastest(planned, lambda _: None)), call.start, grid)
    fit, (planned,) = execute(call, [planned], grid, devices=None, keep=True)
    if check and not healthy(fit.status):
        raise ConvergenceError(_message(planned, fit), fit)
    return fit


@lenient()
def _traced(plan: Plan, start: Any, grid: Grid) -> Fit:
    if plan.call.options.checkpoint is not None:
        raise TypeError(
            "A run inside a JAX transformation cannot stop to save: leave out checkpoint=, or "
            "call minimize outside. jaxgd.sweep runs and saves many settings at once."
        )
    if plan.call.stream is not None or plan.call.options.callback is not None:
        raise TypeError(
            "A run inside a JAX transformation cannot return to Python, for a stream or a "
            "callback: call minimize outside. jaxgd.sweep runs many settings at once."
        )
    part = part_of(plan, plan.lanes, *run_traced(plan))
    settings = {name: plain(column[0]) for name, column in grid.settings.items()}
    fields: Any = vars(part.outcome) | {"settings": settings | dict(part.outcome.settings)}
    fields["model_state"] = bits_as_keys(part.outcome.model_state)
    history = continuation.whole_history(part, start, plan.first_step)
    return Fit(**fields, history=history, path=part.path, solver=part.solver)


@lenient()
def _message(plan: Plan, fit: Fit) -> str:
    task, lane = plan.task, take(plan.inputs, 0)
    cost = task.cost(lane, np.int32(fit.steps), plan.start.single_model_state(lane.settings))
    start = plan.start.single(lane.settings)
    solver = (
        plan.method.is_plain_descent,
        task.solver.has_line_search or task.solver.is_second_order,
    )
    optimizer = plan.call.options.optimizer
    sgd = {n: v for n, v in bound_keywords(optimizer).items() if n in ("momentum", "nesterov")}
    sgd = sgd if is_sgd(optimizer) else None
    return diagnose(Failure(plan.call, task.criteria, fit, cost, start, *solver, sgd))
