"""Continues a sweep: the lanes that used up their steps go on, and the others stay as they are."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgd.descent.call import Call
from jaxgd.descent.continuing import after, continued
from jaxgd.descent.results import Fit
from jaxgd.descent.starts import Start
from jaxgd.descent.status import Status
from jaxgd.sweeps.grid import Grid, classes, members
from jaxgd.sweeps.groups import Group, plan_groups
from jaxgd.sweeps.parts import Part
from jaxgd.sweeps.results import Sweep


def plan_rest(call: Call, grid: Grid, earlier: Sweep) -> list[Group]:
    if grid.lanes != len(earlier):
        raise ValueError(
            f"The sweep to continue has {len(earlier)} lanes, and this grid has {grid.lanes}. "
            "Leave out the axes, to keep its own."
        )

    def prepare(call: Call, lanes: np.ndarray) -> Call:
        start = Start(*earlier.part(lanes).point, by_lane=True)
        return dataclasses.replace(continued(call, earlier[lanes[0]]), start=start)

    # An axis of the start function has done its work, and only tells the lanes apart.
    axes = {name: v for name, v in grid.settings.items() if name not in earlier.start_axes}
    lanes = np.flatnonzero(np.isin(earlier.status, (Status.COMPLETED, Status.MAX_STEPS)))
    apart = [earlier.steps, earlier.kinds]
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
    return parts if keep_params else [part._replace(point=(None, None)) for part in parts]
