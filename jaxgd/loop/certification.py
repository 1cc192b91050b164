"""Gives each candidate its certificate, or sends it back to work."""

from typing import Any

import numpy as np

from jaxgd.core.backend import Array, cond, map_each, select, xp
from jaxgd.core.vectors import each_lane
from jaxgd.loop.state import Lanes
from jaxgd.verdicts.certificate.minimum import Finding, certify
from jaxgd.verdicts.status import CANDIDATE, RUNNING, Status


def certified(task: Any, lanes: Lanes, probes: bool = True, parallel: bool = False) -> Any:
    """The new status and monitor. Without `probes`, a lane that needs them stays a candidate.

    `task` is a task's `for_certificates`.
    """
    (objective, data, tol, last), now = task, lanes.checked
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
    status = xp.where(stalled & ~monitor.stalled(now.step), going, lanes.fallback)
    status = xp.where(found.minimum, Status.CONVERGED, status).astype(np.int32)
    return select(waits & ~found.undecided, (status, monitor), (lanes.status, lanes.monitor))
