"""Sends each axis to the function that takes it, and groups the lanes that can share a loop."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from jaxgd.core.inputs import keywords
from jaxgd.descent.call import Call, Routes, is_start_function
from jaxgd.descent.optimizers import is_ready
from jaxgd.descent.options import check_numbers
from jaxgd.descent.plan import Plan, plan
from jaxgd.sweeps.grid import Grid, classes, members, plain

OWN = ("seed", "batch_size", "steps", "epochs", "optimizer", "l1", "learning_rate")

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
    floats = [name for name, column in grid.settings.items() if column.dtype.kind == "f"]
    floats = [name for name in floats if name not in ("batch_size", "steps", "epochs", "seed")]

    def attempt(lanes: np.ndarray, untraced: Collection[str]) -> list[Group]:
        traced = {"seed", *floats}.difference(untraced)
        fixed = [column for name, column in grid.settings.items() if name not in traced]
        numbers = classes((column[lanes] for column in fixed + apart), len(lanes))
        calls = [
            (own := lanes[i], prepare(_bound(call, grid, own, traced), own))
            for i in members(numbers)
        ]
        return [Group(own, call, plan(call)) for own, call in calls]

    def traces(untraced: Collection[str]) -> bool:
        try:
            attempt(lanes[:1], untraced)
        except (TypeError, ValueError):
            return False
        return True

    try:
        return attempt(lanes, ())
    except (TypeError, ValueError):
        # A function may need a float's value, as in `if decay > 0`. Find the fewest that it needs.
        choices = (c for n in range(len(floats) + 1) for c in itertools.combinations(floats, n))
        if not (untraced := next(filter(traces, choices), None)):
            raise
    return attempt(lanes, untraced)


def _bound(call: Call, grid: Grid, lanes: np.ndarray, traced: Collection[str]) -> Call:
    """The call for lanes that are equal in every axis but the `traced` ones."""
    fixed = {n: plain(column[lanes[0]]) for n, column in grid.settings.items() if n not in traced}
    options = dataclasses.replace(call.options, **{n: v for n, v in fixed.items() if n in OWN})
    functions = {"cost": call.cost, "start": call.start, "optimizer": options.optimizer}
    routes: dict[str, dict[str, str]] = {role: {} for role in functions}
    names = [name for name in grid.settings if name not in OWN]
    if isinstance(fixed.get("learning_rate"), float) and not is_ready(options.optimizer):
        check_numbers("learning_rate", fixed["learning_rate"])
        options = dataclasses.replace(options, learning_rate=None)
        names.append("learning_rate")
    for name in names:
        role, keyword = taker(name, dataclasses.replace(call, options=options))
        if name in traced:
            routes[role][keyword] = name
        else:
            functions[role] = functools.partial(functions[role], **{keyword: fixed[name]})
    return dataclasses.replace(
        call,
        cost=functions["cost"],
        start=functions["start"],
        options=dataclasses.replace(options, optimizer=functions["optimizer"]),
        swept={n: column[lanes] for n, column in grid.settings.items() if n in traced},
        routes=Routes(**routes),
        lanes=len(lanes),
    )


def offers(call: Call) -> dict[str, Collection[str]]:
    """The keywords of the cost, the start function and the optimizer function."""
    optimizer = call.options.optimizer
    return {
        "cost": keywords(call.cost, 1 + len(call.data)),
        "start": keywords(call.start, 1) if is_start_function(call.start) else (),
        "optimizer": keywords(optimizer, 0) if callable(optimizer) else (),
    }


def taker(name: str, call: Call) -> tuple[str, str]:
    """Which function gets the axis `name`, and under which keyword."""
    prefix, _, keyword = str(name).rpartition(".")
    offered = offers(call)
    roles = [role for role in offered if keyword in offered[role] and prefix in ("", role)]
    if len(roles) > 1:
        choices = " or ".join(f"'{role}.{keyword}'" for role in roles)
        raise ValueError(f"Both the {' and the '.join(roles)} take {name!r}: write {choices}.")
    if not roles:
        known = "; ".join(f"the {r} takes {', '.join(k) or 'none'}" for r, k in offered.items())
        hint = " A ready optimizer takes none: pass its function, as in optimizer=optax.adam."
        raise ValueError(
            f"Nothing takes the axis {name!r}: {known}; and jaxgd takes {', '.join(OWN)}."
            + hint * is_ready(call.options.optimizer)
        )
    return roles[0], keyword


def axes_of(role: str, call: Call, grid: Grid) -> tuple[str, ...]:
    offered = offers(call)[role]
    return tuple(n for n in grid.settings if n not in OWN and n.removeprefix(f"{role}.") in offered)


def cost_axes(call: Call, grid: Grid) -> tuple[str, ...]:
    """The axes along which the cost itself changes, so that its values cannot be compared."""
    names = [*axes_of("cost", call, grid), *grid.settings.keys() & {"l1"}]
    return tuple(name for name in names if classes([grid.settings[name]], grid.lanes).any())
