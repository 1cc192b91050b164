"""Continues a sweep: the lanes that used up their steps go on, and the others stay as they are."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxgd.descent.planning.call import Call
from jaxgd.descent.planning.continuing import (
    after,
    continued,
    first_length,
    for_verdicts,
    inheritance,
)
from jaxgd.descent.planning.keywords import OWN, bind, takers
from jaxgd.descent.planning.starts import Start
from jaxgd.descent.results import Fit
from jaxgd.descent.status import Status
from jaxgd.sweeps.grid import Grid, classes, column_of, members
from jaxgd.sweeps.groups import Group, plan_groups
from jaxgd.sweeps.parts import Part
from jaxgd.sweeps.results import Sweep


def with_earlier_axes(grid: Grid, earlier: Sweep, given: Collection[str]) -> Grid:
    """A grid for the same lanes, which keep the settings that the call does not replace."""
    if grid.lanes != len(earlier):
        raise ValueError(
            f"The sweep to continue has {len(earlier)} lanes, and this grid has {grid.lanes}. "
            "Leave out the axes, to keep its own."
        )
    replaced = {*given, *grid.settings}
    replaced |= {"steps", "epochs"} if replaced & {"steps", "epochs"} else set()
    kept = {name: values for name, values in earlier.settings.items() if name not in replaced}
    return Grid(grid.settings | kept, grid.shape)


def from_fit(call: Call, grid: Grid, fit: Fit, given: Collection[str]) -> tuple[Call, Grid]:
    """For lanes that all take up `fit`. Its own settings are the same in each."""
    values = inheritance(call, fit, {*given, *grid.settings})
    length = {name: values.pop(name) for name in ("steps", "epochs") if name in values}
    columns = {name: column_of(name, [value]).repeat(grid.lanes) for name, value in values.items()}
    call = dataclasses.replace(call, first_length=first_length(fit))
    return bind(call, length), Grid(grid.settings | columns, grid.shape)


def plan_rest(call: Call, grid: Grid, earlier: Sweep) -> list[Group]:
    def prepare(call: Call, lanes: np.ndarray) -> Call:
        part, rated = earlier.part(lanes), call.options.learning_rate is not None
        call, (params, state, past) = continued(call, earlier[lanes[0]]), part.point
        if not rated and isinstance(call.options.learning_rate, float):  # "auto" gave each its own
            call = dataclasses.replace(
                call, swept={"learning_rate": part.summary.rate, **call.swept}
            )
        return dataclasses.replace(call, start=Start(params, state, for_verdicts(past), True))

    # An axis of the start function alone has done its work, and only tells the lanes apart.
    spent = [name for name in earlier.start_axes if name not in OWN and not takers(name, call)]
    axes = {name: values for name, values in grid.settings.items() if name not in spent}
    used_up = np.isin(earlier.status, (Status.COMPLETED, Status.MAX_STEPS))
    lanes = np.flatnonzero(used_up | (earlier.past("provisional") > 0))
    apart = [earlier.steps, earlier.kinds, earlier.past("steps")]
    return plan_groups(call, Grid(axes, grid.shape), lanes, apart, prepare) if len(lanes) else []


def with_earlier(part: Part, start: Any) -> Part:
    """A new part, with the history of the run or the sweep that it continues, if it does."""
    if isinstance(start, Sweep):
        old = start.part(part.lanes)
        return part._replace(history=after(old.history, old.summary.steps[0], part.history))
    if isinstance(start, Fit):
        return part._replace(history=after(start.history, start.steps, part.history))
    return part


def left_alone(groups: Sequence[Group], earlier: Sweep, keep_params: bool) -> list[Part]:
    """Parts for the lanes that do not go on."""
    rest = np.setdiff1d(np.arange(len(earlier)), [lane for g in groups for lane in g.lanes])
    alike = members(classes([earlier.kinds[rest]], len(rest))) if len(rest) else ()
    parts = [earlier.part(rest[some]) for some in alike]
    return parts if keep_params else [part._replace(point=(None, None, {})) for part in parts]
