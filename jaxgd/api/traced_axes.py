"""Decides which axes keep their meaning when they are traced, and so can share a compile."""

from typing import Any

import jax
import numpy as np

from jaxgd.core.checks.scalars import cancels, may_wrap
from jaxgd.core.precision import survives_narrowing
from jaxgd.core.tracing.staging import Staged
from jaxgd.loop.task import Plan
from jaxgd.problem.call import Call
from jaxgd.problem.settings.keywords import OWN, takers

_LARGEST_INTEGER = 2**24  # that is traced: float32 holds it, and sums of it fit in int32


def _readers(plan: Plan) -> list[tuple[Staged, Any, Any]]:
    """Each staged function, zeros for its arguments before the settings, and the names of those."""
    objective, like, every = plan.task.objective, plan.start.like, plan.inputs.settings
    readers = [(objective.step_cost, (like, plan.call.data), every)]
    readers += [(f, like, objective.observed) for f in (objective.score, objective.record) if f]
    readers += [(*reader, every) for reader in plan.task.solver.readers(like)]
    starts = plan.start.params, plan.start.model_state
    readers += [(f, (), dict(plan.start.needs)) for f in starts if isinstance(f, Staged)]
    return [(f, jax.tree.map(lambda _: 0, before), names) for f, before, names in readers]


def _swept(plan: Plan, kinds: str) -> dict[str, np.ndarray]:
    """The traced axes that the user's functions take, of these kinds of dtype."""
    routed = {name for route in plan.call.routes.values() for name in route.values()} - {*OWN}
    return {n: v for n, v in plan.call.swept.items() if n in routed and v.dtype.kind in kinds}


def checked(plan: Plan) -> Plan:
    """Raises as a function does that cannot trace a value, if an integer could wrap around."""
    for staged, before, names in _readers(plan) if (integers := _swept(plan, "iu")) else ():
        if integers.keys() & names and may_wrap(staged, before, {n: n in integers for n in names}):
            raise TypeError("A traced integer would not behave as Python's does.")
    return plan


def inexact_lanes(plan: Plan) -> np.ndarray:
    """Those whose settings lose their meaning when they are traced."""
    floats, mask = _swept(plan, "f"), np.zeros(len(plan.lanes), bool)
    for staged, before, names in _readers(plan) if floats else ():
        if floats.keys() & names:
            mask |= cancels(staged, before, {name: floats.get(name, 0) for name in names})
    return plan.lanes[mask]


def is_traceable(name: str, column: np.ndarray, call: Call) -> bool:
    if name in OWN:
        return name == "seed" or (name in ("learning_rate", "l1") and column.dtype.kind == "f")
    if column.dtype.kind in "iu":  # which in a start or an optimizer is mostly a size
        small = -_LARGEST_INTEGER < column.min() < column.max() < _LARGEST_INTEGER
        sizes = {"start", "model_state", "optimizer"} & {*takers(name, call)}
        return call.conventions.traces_integers and small and not sizes
    return column.dtype.kind == "f" and survives_narrowing(column)
