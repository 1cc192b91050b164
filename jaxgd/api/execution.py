"""What `minimize` and `sweep` share: reading a call, and running its plans."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxgd.api import continuation
from jaxgd.api.defaults import conventions_of, default_optimizer
from jaxgd.api.planning import with_automatic_rates
from jaxgd.core.checks.inputs import as_data, with_checked_keywords
from jaxgd.core.precision import lenient
from jaxgd.core.vectors import take
from jaxgd.fastpaths import fastest
from jaxgd.loop.task import Plan
from jaxgd.problem.call import Call
from jaxgd.problem.columns import with_checked_columns
from jaxgd.problem.each import entries_in, example, of_lane
from jaxgd.problem.options import Options
from jaxgd.problem.settings.grid import Grid
from jaxgd.problem.settings.labels import encoded
from jaxgd.results.fit import Interrupted
from jaxgd.results.parts import Part
from jaxgd.results.sweep import Sweep, result_of
from jaxgd.runtime.hardware.devices import Layout, automatic, layout_of, processes_of
from jaxgd.runtime.run import Run
from jaxgd.runtime.watchers.supervision import supervise
from jaxgd.verdicts.diagnosis import raise_input_errors
from jaxgd.verdicts.status import Status

_OPTIONS = inspect.signature(Options).parameters


def takes_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Puts the options in a function's signature and its help, in the place of `**options`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    shared = [p.replace(kind=p.KEYWORD_ONLY) for p in _OPTIONS.values()]
    shared = [p for p in shared if p.name not in signature.parameters]
    function.__signature__ = signature.replace(parameters=own + shared)  # pyright: ignore
    explained = textwrap.indent(inspect.cleandoc(Options.__doc__ or "").partition("\n")[2], "    ")
    function.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:\n{explained}"
    return function


def read_call(
    function: str, cost: Any, start: Any, data: Any, given: dict[str, Any], axes: Any = ()
) -> Call:
    """`axes` are the names of a sweep's."""
    if unknown := given.keys() - _OPTIONS.keys():
        remedy = "Put an axis in over={...}, and bind" if function == "sweep" else "Bind"
        raise TypeError(
            f"{function} has no option {unknown.pop()!r}. {remedy} an argument of the cost with "
            f"functools.partial. The options are {', '.join(_OPTIONS)}."
        )
    if isinstance(given.get("history"), Iterator):  # each group reads it
        given = given | {"history": tuple(given["history"])}
    options = Options(**{name: value for name, value in given.items() if value is not None})
    conventions = conventions_of(options.checkpoint)
    if options.optimizer is None:
        optimizer = default_optimizer(start, options, axes, conventions)
        options = dataclasses.replace(options, optimizer=optimizer)
    start = with_checked_columns(start, cost, data, options)
    start = start if isinstance(start, Sweep) else automatic(start)
    cost = with_checked_keywords(cost)
    data = automatic(as_data(cost, data))
    all_data = data if entries_in(data) else ()
    return Call(cost, start, example(data), options, all_data, conventions=conventions)


def execute(call: Call, plans: list[Plan], grid: Grid, devices: Any, keep: bool) -> Any:
    """The result, and the plans as they ran. Without `keep`, it has no parameters."""
    options, earlier = call.options, call.start
    lanes = max((plan.inputs.lanes for plan in plans), default=1) if grid.shape else None

    def layout(plan: Plan) -> Layout:
        return layout_of((plan.task, plan.start), lanes, devices, options.checkpoint is not None)

    def kept(part: Part) -> Part:
        dropped = {} if keep else {"params": None, "state": None, "past": {}}
        return part._replace(outcome=dataclasses.replace(part.outcome, **dropped))

    def finish(plan: Plan, part: Part) -> Part:
        _check_input(plan, part)
        history = continuation.whole_history(part, earlier, plan.first_step)
        return kept(part._replace(history=history))

    def about() -> dict[str, Any]:
        data = {f"data[{i}]": argument for i, argument in enumerate(call.all_data or call.data)}
        if not grid.shape:
            return {"function": "minimize", **data}
        # Lanes that a continued sweep leaves alone are in no plan, so its costs stand for them.
        costs = earlier.cost if isinstance(earlier, Sweep) else None
        own = {"grid": (encoded(grid.settings), grid.shape), "prune": call.pauses, "keep": keep}
        return {"function": "sweep", "earlier_sweep": costs, **own, **data}

    plans = [fastest(plan, lambda p: layout(p).device((p.task, p.start))) for plan in plans]
    plans = [*map(with_automatic_rates, plans)]
    ended = continuation.left_alone(plans, earlier) if isinstance(earlier, Sweep) else []
    run = Run(plans, [*map(layout, plans)], grid, finish, [*map(kept, ended)])
    processes = processes_of(devices) if grid.shape else run.layouts[0].processes
    with lenient():
        finished, parts = supervise(run, call, processes, about), run.parts()
        if not finished:
            raise Interrupted(result_of(parts, grid)) if parts else KeyboardInterrupt
        return result_of(parts, grid), plans


def _check_input(plan: Plan, part: Part) -> None:
    """Bad input shows at the first step, or with minibatches whenever its row is drawn."""
    early = (part.outcome.steps == plan.first_step) | plan.task.criteria.noisy
    if (suspect := (part.outcome.status == Status.NON_FINITE) & early).any():
        row = int(np.searchsorted(plan.lanes, part.lanes[suspect.argmax()]))
        settings = take(plan.inputs.settings, row)
        call = plan.call
        call = dataclasses.replace(call, data=of_lane(call.all_data or call.data, settings))
        raise_input_errors(call, plan.start.of_lanes(row).single(settings), settings)
