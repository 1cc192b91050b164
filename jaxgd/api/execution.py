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
from jaxgd.core.backend import is_traced
from jaxgd.core.checks.inputs import as_data, data_names, with_checked_keywords
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.recipes import context
from jaxgd.core.vectors import take
from jaxgd.fastpaths import fastest
from jaxgd.loop.ending.outcome import LARGE_FIELDS
from jaxgd.loop.task import Plan
from jaxgd.problem.call import Call
from jaxgd.problem.columns import with_checked_columns
from jaxgd.problem.data.streams import open_stream
from jaxgd.problem.each import entries_in, example, of_lane
from jaxgd.problem.options import Options
from jaxgd.problem.rows import Mapped, has_files, map_files, mapped
from jaxgd.problem.settings.grid import Grid
from jaxgd.problem.settings.labels import encoded
from jaxgd.results.fit import Interrupted
from jaxgd.results.parts import BATCHES, Part
from jaxgd.results.sweep import Sweep, result_of
from jaxgd.runtime.hardware.devices import Layout, automatic, layout_of, processes_of
from jaxgd.runtime.lockstep import in_lockstep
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
    """`axes` are a sweep's settings."""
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
    options = continuation.without_first_model_state(start, options)
    if source := open_stream(cost, data, options, continuation.first_step_of(start)):
        return Call(cost, start, source.batch, options, stream=source, conventions=conventions)
    sizes = dict(axes).get("batch_size", [options.batch_size])
    if conventions.maps_files and all(sizes) and not is_traced(context()):
        data = tuple(map(mapped, data, data_names(cost, len(data))))
    data = automatic(as_data(cost, data))
    all_data = data if entries_in(data) or has_files(data) else ()
    own = map_files(lambda file: file.like, example(data))
    return Call(cost, start, own, options, all_data, conventions=conventions)


def execute(call: Call, plans: list[Plan], grid: Grid, devices: Any, keep: bool) -> Any:
    """The result, and the plans as they ran. Without `keep`, it has no parameters."""
    options, earlier = call.options, call.start
    lanes = max((plan.inputs.lanes for plan in plans), default=1) if grid.shape else None

    def layout(plan: Plan) -> Layout:
        return layout_of((plan.task, plan.start), lanes, devices, options.checkpoint is not None)

    def kept(part: Part) -> Part:
        past = {name: value for name, value in part.outcome.past.items() if name in BATCHES}
        dropped = {} if keep else dict.fromkeys(LARGE_FIELDS) | {"past": past}
        return part._replace(outcome=dataclasses.replace(part.outcome, **dropped))

    def finish(plan: Plan, part: Part) -> Part:
        _check_input(plan, part)
        history = continuation.whole_history(part, earlier, plan.first_step)
        return kept(part._replace(history=history))

    def about() -> dict[str, Any]:
        arguments = map_files(Mapped.digest, call.all_data or call.data)
        data = {f"data[{i}]": argument for i, argument in enumerate(arguments)}
        data = {"stream": data} if call.stream else data
        if not grid.shape:
            return {"function": "minimize", **data}
        # Lanes that a continued sweep leaves alone are in no plan, so its costs stand for them.
        costs = earlier.cost if isinstance(earlier, Sweep) else None
        own = {"grid": (encoded(grid.settings), grid.shape), "prune": call.pauses, "keep": keep}
        return {"function": "sweep", "earlier_sweep": costs, **own, **data}

    plans = [fastest(plan, lambda p: layout(p).device((p.task, p.start))) for plan in plans]
    plans = [*map(with_automatic_rates, plans)]
    ended = continuation.left_alone(plans, earlier) if isinstance(earlier, Sweep) else []
    layouts = [*map(layout, plans)]
    processes = processes_of(devices) if grid.shape else layouts[0].processes
    with in_lockstep(call, plans, grid, processes) as lockstep, lenient():
        run = Run(plans, layouts, grid, finish, [*map(kept, ended)], lockstep)
        finished, parts = supervise(run, call, processes, about), run.parts()
        if lockstep and (fault := lockstep.fault):
            fault.result = result_of(parts, grid)
            fault.add_note(
                "This exception's .result holds the work so far, to read or to continue."
            )
            raise fault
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
        data = map_files(lambda file: file.file, of_lane(call.all_data or call.data, settings))
        params, in_blocks = (
            plan.start.of_lanes(row).single(settings),
            plan.task.objective.piece_values,
        )
        raise_input_errors(dataclasses.replace(call, data=data), params, settings, bool(in_blocks))
