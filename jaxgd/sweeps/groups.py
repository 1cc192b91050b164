"""Groups the lanes that can share a compiled loop."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import optax

from jaxgd.core.precision import survives_narrowing
from jaxgd.descent.planning.call import Call
from jaxgd.descent.planning.keywords import OWN, bind, takers
from jaxgd.descent.planning.optimizers import takes_rate
from jaxgd.descent.planning.options import check_numbers
from jaxgd.descent.planning.plan import Plan, plan
from jaxgd.sweeps.grid import Grid, classes, members, plain

Prepare = Callable[[Call, np.ndarray], Call]
"""Adapts a group's call to its lanes, as a continued sweep must."""


class Group(NamedTuple):
    lanes: np.ndarray
    call: Call
    plan: Plan


def plan_groups(
    call: Call, grid: Grid, lanes: np.ndarray, apart: list[np.ndarray], prepare: Prepare
) -> list[Group]:
    """Plans the chosen `lanes`. Those that differ in a column of `apart` never share a group."""
    traceable = [name for name, column in grid.settings.items() if _is_traceable(name, column)]

    def attempt(lanes: np.ndarray, traced: Collection[str]) -> list[Group]:
        fixed = [column for name, column in grid.settings.items() if name not in traced]
        numbers = classes((column[lanes] for column in fixed + apart), len(lanes))
        calls = [_bound(call, grid, lanes[i], traced, prepare) for i in members(numbers)]
        return [
            Group(lanes[i], own, plan(own)) for i, own in zip(members(numbers), calls, strict=True)
        ]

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

    inexact = np.concatenate(
        [g.lanes[np.broadcast_to(g.plan.inexact, len(g.lanes))] for g in groups]
    )
    if not len(inexact):
        return groups
    rest = np.setdiff1d(lanes, inexact)
    groups = attempt(rest, traced) if len(rest) else []
    return groups + attempt(np.sort(inexact), [name for name in traced if name in OWN])


def _is_traceable(name: str, column: np.ndarray) -> bool:
    if name in OWN:
        return name == "seed" or (name in ("learning_rate", "l1") and column.dtype.kind == "f")
    return column.dtype.kind == "f" and survives_narrowing(column)


def _bound(
    call: Call, grid: Grid, lanes: np.ndarray, traced: Collection[str], prepare: Prepare
) -> Call:
    """The call for lanes that are equal in every axis but the `traced` ones."""
    fixed = {n: plain(column[lanes[0]]) for n, column in grid.settings.items() if n not in traced}
    options = dataclasses.replace(call.options, **{n: v for n, v in fixed.items() if n in OWN})
    if isinstance(rate := fixed.get("learning_rate"), float) and takes_rate(options.optimizer):
        check_numbers("learning_rate", rate)
        if options.optimizer is not optax.sgd:  # it may need the rate's value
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
