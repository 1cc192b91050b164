"""Groups the lanes that can share a compiled loop."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import numpy as np

from jaxgd.api.planning import plan
from jaxgd.api.traced_axes import checked, inexact_lanes, is_traceable
from jaxgd.loop.task import Plan
from jaxgd.problem.call import Call
from jaxgd.problem.each import entries_in, index_name, of_lanes
from jaxgd.problem.options import check_numbers
from jaxgd.problem.settings.grid import Grid, absent, classes, column_of, is_absent, members, plain
from jaxgd.problem.settings.keywords import OWN, bind, takers
from jaxgd.problem.start import Start
from jaxgd.solvers.optax_solver import is_bare_sgd, takes_rate

Prepare = Callable[[Call, np.ndarray], Call]
"""Adapts a group's call to its lanes, as a continuation must."""


def plan_groups(
    call: Call, grid: Grid, lanes: np.ndarray, apart: list[np.ndarray], prepare: Prepare
) -> list[Plan]:
    """Plans the chosen `lanes`. Those that differ in a column of `apart` never share a group."""
    gaps = [mask[lanes] for mask in map(absent, grid.settings.values()) if mask.any()]
    if not gaps:
        return _plan_alike(call, grid, lanes, apart, prepare)
    alike = (lanes[some] for some in members(classes(gaps, len(lanes))))
    return [p for own in alike for p in _plan_alike(call, _given(grid, own), own, apart, prepare)]


def _given(grid: Grid, lanes: np.ndarray) -> Grid:
    """With the axes that these lanes have. The other lanes get the values of the first."""
    chosen = np.where(np.isin(np.arange(grid.lanes), lanes), np.arange(grid.lanes), lanes[0])
    pairs = ((name, column[chosen]) for name, column in grid.settings.items())
    return grid._replace(settings={n: column_of(n, [*v]) for n, v in pairs if not is_absent(v[0])})


def _plan_alike(
    call: Call, grid: Grid, lanes: np.ndarray, apart: list[np.ndarray], prepare: Prepare
) -> list[Plan]:
    """For lanes that have the same axes."""
    columns = _taken(call, grid)
    traceable = [name for name, column in columns.items() if is_traceable(name, column, call)]

    def attempt(lanes: np.ndarray, traced: Collection[str]) -> list[Plan]:
        fixed = [column for name, column in columns.items() if name not in traced]
        numbers = classes((column[lanes] for column in fixed + apart), len(lanes))
        groups = [lanes[i] for i in members(numbers)]
        return [checked(plan(call_of(call, grid, own, traced, prepare), own)) for own in groups]

    def traces(traced: Collection[str]) -> bool:
        try:
            attempt(lanes[:1], traced)
        except Exception:
            return False
        return True

    try:
        groups = attempt(lanes, traced := traceable)
    except Exception:
        # A function may need a number's value, as in `if decay > 0`. Trace all that it does not.
        if traces(traceable):
            raise
        attempt(lanes[:1], traced := [])  # a fault of the function's own shows here
        for name in traceable:
            traced += [name] * traces([*traced, name])
        groups = attempt(lanes, traced)

    inexact = np.concatenate([*map(inexact_lanes, groups)])
    if not len(inexact):
        return groups
    rest = np.setdiff1d(lanes, inexact)
    groups = attempt(rest, traced) if len(rest) else []
    return groups + attempt(np.sort(inexact), [name for name in traced if name in OWN])


def _taken(call: Call, grid: Grid) -> dict[str, np.ndarray]:
    """The axes, without any of `each` whose index no function takes."""
    pairs = grid.settings.items()
    return {
        name: column for name, column in pairs if name not in call.each_axes or takers(name, call)
    }


def call_of(
    call: Call, grid: Grid, lanes: np.ndarray, traced: Collection[str], prepare: Prepare
) -> Call:
    """The call for lanes that are equal in every axis but the `traced` ones."""
    fixed = {n: plain(c[lanes[0]]) for n, c in _taken(call, grid).items() if n not in traced}
    options = dataclasses.replace(call.options, **{n: v for n, v in fixed.items() if n in OWN})
    if isinstance(rate := fixed.get("learning_rate"), float) and takes_rate(options.optimizer):
        check_numbers("learning_rate", rate)
        if not is_bare_sgd(options.optimizer):  # it may need the rate's value
            optimizer = functools.partial(options.optimizer, learning_rate=rate)
            options = dataclasses.replace(options, optimizer=optimizer, learning_rate=None)
    swept = {name: column[lanes] for name, column in grid.settings.items() if name in traced}
    indices, start = {index_name(n): grid.settings[n][lanes] for n in call.each_axes}, call.start
    if entries_in(start):
        start = Start(of_lanes(start, indices), by_lane=True)
    call = dataclasses.replace(
        call, start=start, options=options, swept=swept | indices, lanes=len(lanes)
    )
    return bind(prepare(call, lanes), fixed, list(swept))


def axes_of(role: str, call: Call, grid: Grid) -> tuple[str, ...]:
    marked = {
        entries.axis for entries in entries_in(call.start if role == "start" else call.all_data)
    }
    roles = {role, "model_state"} if role == "start" else {role}
    return tuple(name for name in grid.settings if name in marked or roles & {*takers(name, call)})


def cost_axes(call: Call, grid: Grid) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*axes_of("cost", call, grid), *grid.settings.keys() & {"l1"}]))
