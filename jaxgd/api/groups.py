"""Groups the lanes that can share a compiled loop."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax
import numpy as np

from jaxgd.api.planning import plan
from jaxgd.core.checks.scalars import cancels
from jaxgd.core.precision import survives_narrowing
from jaxgd.loop.task import Plan
from jaxgd.problem.call import Call
from jaxgd.problem.options import check_numbers
from jaxgd.problem.settings.grid import Grid, classes, members, plain
from jaxgd.problem.settings.keywords import OWN, bind, takers
from jaxgd.solvers.optax_solver import is_bare_sgd, takes_rate

Prepare = Callable[[Call, np.ndarray], Call]
"""Adapts a group's call to its lanes, as a continuation must."""


def plan_groups(
    call: Call, grid: Grid, lanes: np.ndarray, apart: list[np.ndarray], prepare: Prepare
) -> list[Plan]:
    """Plans the chosen `lanes`. Those that differ in a column of `apart` never share a group."""
    traceable = [name for name, column in grid.settings.items() if _is_traceable(name, column)]

    def attempt(lanes: np.ndarray, traced: Collection[str]) -> list[Plan]:
        fixed = [column for name, column in grid.settings.items() if name not in traced]
        numbers = classes((column[lanes] for column in fixed + apart), len(lanes))
        groups = [lanes[i] for i in members(numbers)]
        return [plan(call_of(call, grid, own, traced, prepare), own) for own in groups]

    def traces(traced: Collection[str]) -> bool:
        try:
            attempt(lanes[:1], traced)
        except (TypeError, ValueError):
            return False
        return True

    try:
        groups = attempt(lanes, traced := traceable)
    except (TypeError, ValueError):
        # A function may need a float's value, as in `if decay > 0`. Trace all that it does not.
        if traces(traceable):
            raise
        attempt(lanes[:1], traced := [])  # a fault of the function's own shows here
        for name in traceable:
            traced += [name] * traces([*traced, name])
        groups = attempt(lanes, traced)

    inexact = np.concatenate([*map(_inexact_lanes, groups)])
    if not len(inexact):
        return groups
    rest = np.setdiff1d(lanes, inexact)
    groups = attempt(rest, traced) if len(rest) else []
    return groups + attempt(np.sort(inexact), [name for name in traced if name in OWN])


def _inexact_lanes(plan: Plan) -> np.ndarray:
    """Those whose settings lose their meaning when they are traced."""
    floats = {name: values for name, values in plan.call.swept.items() if name not in OWN}
    objective, like, every = plan.task.objective, plan.start.like, plan.inputs.settings
    # Each staged function, its arguments before the settings, and the names of those.
    readers = [(objective.cost, (like, plan.task.data.arrays), every)]
    readers += [(f, like, objective.observed) for f in (objective.score, objective.record) if f]
    readers += [(*reader, every) for reader in plan.task.solver.readers(like)]
    readers += [(plan.start.params, (), dict(plan.start.needs))]
    mask = np.zeros(len(plan.lanes), bool)
    for staged, before, names in readers:
        if floats.keys() & names:
            own = {name: floats.get(name, 0) for name in names}
            mask |= cancels(staged, jax.tree.map(lambda _: 0, before), own)
    return plan.lanes[mask]


def _is_traceable(name: str, column: np.ndarray) -> bool:
    if name in OWN:
        return name == "seed" or (name in ("learning_rate", "l1") and column.dtype.kind == "f")
    return column.dtype.kind == "f" and survives_narrowing(column)


def call_of(
    call: Call, grid: Grid, lanes: np.ndarray, traced: Collection[str], prepare: Prepare
) -> Call:
    """The call for lanes that are equal in every axis but the `traced` ones."""
    fixed = {n: plain(column[lanes[0]]) for n, column in grid.settings.items() if n not in traced}
    options = dataclasses.replace(call.options, **{n: v for n, v in fixed.items() if n in OWN})
    if isinstance(rate := fixed.get("learning_rate"), float) and takes_rate(options.optimizer):
        check_numbers("learning_rate", rate)
        if not is_bare_sgd(options.optimizer):  # it may need the rate's value
            optimizer = functools.partial(options.optimizer, learning_rate=rate)
            options = dataclasses.replace(options, optimizer=optimizer, learning_rate=None)
    swept = {name: column[lanes] for name, column in grid.settings.items() if name in traced}
    call = dataclasses.replace(call, options=options, swept=swept, lanes=len(lanes))
    return bind(prepare(call, lanes), fixed, list(swept))


def axes_of(role: str, call: Call, grid: Grid) -> tuple[str, ...]:
    return tuple(name for name in grid.settings if role in takers(name, call))


def cost_axes(call: Call, grid: Grid) -> tuple[str, ...]:
    """The axes along which the cost itself changes, so that its values cannot be compared."""
    names = dict.fromkeys([*axes_of("cost", call, grid), *grid.settings.keys() & {"l1"}])
    varied = (name for name in names if classes([grid.settings[name]], grid.lanes).any())
    return tuple(name for name in varied if name != "seed")  # which is averaged over
