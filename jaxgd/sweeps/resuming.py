"""Continues a sweep: the lanes that used up their steps go on, and the others stay as they are."""

import dataclasses

import numpy as np

from jaxgd.descent.call import Call
from jaxgd.descent.continuing import after, continued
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


def with_earlier(parts: list[Part], earlier: Sweep, keep_params: bool) -> list[Part]:
    """The new parts with their earlier history, and parts for the lanes that did not go on."""
    whole = []
    for part in parts:
        old = earlier.part(part.lanes)
        whole.append(part._replace(history=after(old.history, old.summary.steps[0], part.history)))
    rest = np.setdiff1d(np.arange(len(earlier)), [lane for p in parts for lane in p.lanes])
    for some in members(classes([earlier.kinds[rest]], len(rest))) if len(rest) else ():
        old = earlier.part(rest[some])
        whole.append(old if keep_params else old._replace(point=(None, None)))
    return whole
