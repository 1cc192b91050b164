"""Continues a `Fit` in every lane, or those lanes of a `Sweep` that used up their steps."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jax.core import Tracer

from jaxgd.api.groups import Prepare, plan_groups
from jaxgd.core.keys import keys_as_bits
from jaxgd.loop.task import Plan
from jaxgd.problem.call import Call
from jaxgd.problem.optimizers import SECOND_ORDER
from jaxgd.problem.options import Options
from jaxgd.problem.settings.grid import Grid, classes, column_of, members
from jaxgd.problem.settings.keywords import OWN, bind, takers
from jaxgd.problem.start import Start
from jaxgd.results.fit import Fit
from jaxgd.results.history import History, joined
from jaxgd.results.parts import BATCHES, Part
from jaxgd.results.sweep import Sweep
from jaxgd.solvers.optax_solver import takes_rate
from jaxgd.verdicts.status import Status

_LENGTHS = {"steps", "epochs"}


def continued(call: Call, fit: Fit) -> Call:
    """The call that takes up `fit`. Its learning rate and seed hold unless the call has others."""
    if fit.params is None:
        raise ValueError('That run kept no parameters: sweep with keep="all" to continue one.')
    if isinstance(fit.steps, Tracer):
        raise TypeError(
            "A run that was made inside a JAX transformation cannot be continued there. "
            "Take all the steps in one call, or start afresh from its .params."
        )
    options = call.options
    if options.seed is None:
        options = dataclasses.replace(options, seed=fit.seed)
    if options.learning_rate is None and takes_rate(options.optimizer):
        options = dataclasses.replace(options, learning_rate=fit.settings.get("learning_rate"))
    start = Start(fit.params, fit.state, _for_verdicts(fit.past), keys_as_bits(fit.model_state))
    length = int(fit.past["steps"]) if "steps" in fit.past else None  # as its functions first got
    return dataclasses.replace(
        call, start=start, options=options, first_step=int(fit.steps), first_length=length
    )


def without_first_model_state(start: Any, options: Options) -> Options:
    """A run that is continued has its own."""
    if options.model_state is None or not isinstance(start, Fit | Sweep):
        return options
    own = (start if isinstance(start, Fit) else start[0]).model_state
    if own is not None and own is not options.model_state:
        raise ValueError(
            "The run to continue has its own model state: leave out model_state=. To replace that, "
            "start afresh from its .params."
        )
    return options if own is None else dataclasses.replace(options, model_state=None)


def first_step_of(start: Any) -> int:
    is_result = isinstance(start, Fit | Sweep) and not isinstance(start.steps, Tracer)
    return int(np.max(start.steps)) if is_result else 0


def inherited(call: Call, grid: Grid, fit: Fit, given: Any) -> tuple[Grid, Prepare, Any]:
    """The settings of the lane `fit` that the call has not `given` anew.

    They are further axes, apart from a length, which only the functions keep. Returns that grid,
    what makes a call continue `fit`, and a column for each of them.
    """
    replaced = {*given} - _LENGTHS | {*grid.settings}
    left = {name: value for name, value in fit.settings.items() if name not in replaced}
    if isinstance(name := left.get("optimizer"), str) and name not in (fit.solver, *SECOND_ORDER):
        raise ValueError(
            f"The run to continue had the optimizer {left['optimizer']!r}, of which a folder keeps "
            "only the name: pass it as optimizer=."
        )
    lengths = _LENGTHS if call.options.fixed_length else {*_LENGTHS, "batch_size"}
    options = {n: left[n] for n in {"optimizer", "l1", "batch_size"} - lengths & left.keys()}
    taker = dataclasses.replace(call, options=dataclasses.replace(call.options, **options))
    values = {name: value for name, value in left.items() if name in options or takers(name, taker)}
    columns = {name: column_of(name, [value]).repeat(grid.lanes) for name, value in values.items()}
    axes = {name: column for name, column in columns.items() if name not in lengths}

    def prepare(call: Call, _: np.ndarray) -> Call:
        return bind(continued(call, fit), {name: values[name] for name in lengths & values.keys()})

    return grid._replace(settings=grid.settings | axes), prepare, columns


def with_earlier_axes(grid: Grid, earlier: Sweep, given: Collection[str]) -> Grid:
    """A grid for the same lanes, which keep the settings that the call does not replace."""
    if grid.lanes != len(earlier):
        raise ValueError(
            f"The sweep to continue has {len(earlier)} lanes, and this grid has {grid.lanes}. "
            "Leave out the axes, to keep its own."
        )
    replaced = {*given, *grid.settings}
    replaced |= _LENGTHS if replaced & _LENGTHS else set()
    kept = {name: values for name, values in earlier.settings.items() if name not in replaced}
    return Grid(grid.settings | kept, grid.shape)


def check_each(earlier: Sweep, lengths: Mapping[str, int]) -> None:
    grid = earlier.grid
    had = {name: int(grid.settings[name].max()) + 1 for name in grid.averaged[1:]}
    if earlier.is_selection and all(lengths.get(name, 0) >= n for name, n in had.items()):
        return
    if had != {name: n for name, n in lengths.items() if n > 1 or name not in grid.each_axes}:
        raise ValueError(
            f"The data of the sweep to continue had the `each` axes {had}, and these have "
            f"{dict(lengths)}: pass the same arguments."
        )


def plan_rest(call: Call, grid: Grid, earlier: Sweep) -> list[Plan]:
    def prepare(call: Call, lanes: np.ndarray) -> Call:
        old, rated = earlier.part(lanes).outcome, call.options.learning_rate is not None
        call = continued(call, earlier[lanes[0]])
        if not rated and isinstance(call.options.learning_rate, float):  # "auto" gave each its own
            call = dataclasses.replace(call, swept={**old.settings, **call.swept})
        start = Start(old.params, old.state, _for_verdicts(old.past), old.model_state, by_lane=True)
        return dataclasses.replace(call, start=start)

    def past(name: str) -> np.ndarray:
        return earlier.column(lambda old: old.past.get(name, 0 * old.steps))

    # An axis of the start function alone has done its work, and only tells the lanes apart.
    spent = [name for name in earlier.start_axes if name not in OWN and not takers(name, call)]
    spent = [name for name in spent if name not in call.each_axes]
    axes = {name: values for name, values in grid.settings.items() if name not in spent}
    used_up = np.isin(earlier.status, (Status.COMPLETED, Status.MAX_STEPS))
    lanes = np.flatnonzero(used_up | (past("provisional") > 0))
    apart = [earlier.steps, earlier.stack, past("steps")]
    return plan_groups(call, Grid(axes, grid.shape), lanes, apart, prepare) if len(lanes) else []


def left_alone(plans: Sequence[Plan], earlier: Sweep) -> list[Part]:
    """The lanes that do not go on."""
    rest = np.setdiff1d(np.arange(len(earlier)), [lane for plan in plans for lane in plan.lanes])
    alike = members(classes([earlier.stack[rest]], len(rest))) if len(rest) else ()
    return [earlier.part(rest[some]) for some in alike]


def whole_history(part: Part, start: Any, first_step: int) -> History:
    """With that of the run or the sweep that it continues, if it does."""
    if not isinstance(start, Fit | Sweep):
        return part.history
    old = start.history.of_lanes(part.lanes) if isinstance(start, Sweep) else start.history
    return joined(old, first_step, part.history)


def _for_verdicts(past: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in past.items() if name not in ("steps", *BATCHES)}
