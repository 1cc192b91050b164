"""Gives each candidate its certificate, or sends it back to work."""

from typing import Any

import numpy as np

from jaxgd.core.backend import Array, cond, map_each, select, xp
from jaxgd.core.vectors import each_lane
from jaxgd.loop.state import Lanes
from jaxgd.verdicts.certificate.minimum import Finding, certify
from jaxgd.verdicts.status import CANDIDATE, RUNNING, Status


def certified_by_kernel(shared: Any, lanes: Lanes) -> Any:
    """For `over_lanes`. A second-order lane that seems to need probes first tries once more.

    Rounding makes a few of many minima look flat, and probes take seconds to compile. Its further
    steps change nothing else.
    """
    task, step, before = shared[0], lanes.checked.step, lanes.monitor
    status, monitor = certified(task.for_certificates, lanes, probes=False, parallel=True)
    if not task.solver.is_second_order:
        return status, monitor
    again = (status == CANDIDATE) & (lanes.fallback == RUNNING) & (before.distance > 0)
    tried = before.after_certificate(step, xp.zeros_like(before.distance))
    return select(again, (lanes.fallback, tried), (status, monitor))


def certified(task: Any, lanes: Lanes, probes: bool = True, parallel: bool = False) -> Any:
    """The new status and monitor. Without `probes`, a lane that needs them stays a candidate.

    `task` is a task's `for_certificates`.
    """
    (objective, data, tol, last, stall_steps), now = task, lanes.checked
    stalled, waits = lanes.fallback == Status.STALLED, lanes.status == CANDIDATE

    def find(wanted: Array, lane: Any, *point: Any) -> Finding:
        cost = objective.on_all(data.whole(lane.index), lane.settings)
        nothing = Finding(np.False_, np.zeros((), lanes.first_norm.dtype), np.False_)
        return cond(wanted, lambda: certify(cost, tol, probes, *point), lambda: nothing)

    # One lane after another skips those that need nothing.
    points = now.params, now.cost, now.step, lanes.monitor, stalled
    found = (each_lane if parallel else map_each)(find, waits, lanes.inputs, *points)
    monitor = lanes.monitor.after_certificate(
        now.step, found.distance.astype(lanes.first_norm.dtype)
    )
    going = xp.where(now.step < last, RUNNING, Status.MAX_STEPS)
    status = xp.where(stalled & ~monitor.stalled(now.step, stall_steps), going, lanes.fallback)
    status = xp.where(found.minimum, Status.CONVERGED, status).astype(np.int32)
    return select(waits & ~found.undecided, (status, monitor), (lanes.status, lanes.monitor))
