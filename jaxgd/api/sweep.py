"""Runs one cost under many settings at once."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from jaxgd.api import continuation
from jaxgd.api.execution import execute, read_call, takes_options
from jaxgd.api.groups import axes_of, cost_axes, plan_groups
from jaxgd.core.precision import accurate_products
from jaxgd.problem.data.streams import refuse_iterators
from jaxgd.problem.each import read_each
from jaxgd.problem.settings import grid as grids
from jaxgd.problem.settings.keywords import OWN
from jaxgd.results import ranking
from jaxgd.results.fit import Fit
from jaxgd.results.sweep import Sweep
from jaxgd.runtime.lanes.pruning import rungs


@takes_options
@accurate_products()
def sweep(
    cost: Callable[..., Any],
    start: Any,
    *data: Any,
    learning_rate: Any = None,
    over: Any = None,
    prune: bool | Sequence[float] = False,
    keep: Literal["all", "costs"] = "all",
    devices: Sequence[Any] | None = None,
    **options: Any,
) -> Sweep:
    """Runs `minimize` for every setting, side by side. A lane that fails harms no other.

    Args:
        cost, start, *data: As for `minimize`. The start may also be a `Sweep` to continue.
            `jaxgd.each` marks a start or a data argument that has an entry for each lane.
        learning_rate: Many rates, which are the grid's first axis, or one for all lanes.
        over: A dict of axes, for a grid whose last axis varies fastest. A list of dicts or a data
            frame gives exact points, whose names may differ if each has its "optimizer".
            A name goes to each of the cost, the start function and the
            optimizer function that has a parameter of that name, and to a score or a record that
            has one with no default. Where it clashes with one of optax's own, write "cost.eps" or
            "optimizer.eps". jaxgd itself also takes "learning_rate", "seed", "batch_size",
            "steps", "epochs", "optimizer" and "l1".
        prune: Stop the worse half of the settings after 1/16, 1/8, 1/4 and 1/2 of the run, or
            after each of these shares.
        keep: "costs" keeps only the verdicts, steps, costs and scores: no parameters or history.
        devices: Those to spread the lanes over. By default all, of every process, unless the data
            have been sharded or put on one device: then the sweep runs where they are.

    Raises:
        RunError: The stream or the callback failed. Its `result` holds the work so far.
        Interrupted: Ctrl-C was pressed. Its `result` holds the lanes that had begun.
    """
    many = isinstance(learning_rate, Iterable) and not isinstance(learning_rate, str)
    many = many and getattr(learning_rate, "ndim", 1) > 0
    options = options if many else {**options, "learning_rate": learning_rate}
    options = {name: value for name, value in options.items() if value is not None}
    refuse_iterators(data)
    start, data, each = read_each(cost, start, data)
    if taken := each.keys() & OWN:
        raise ValueError(f"{taken.pop()} is one of jaxgd's own axes: give each another name.")
    if isinstance(start, Sweep) and not many and over is None:
        grid = grids.Grid(start.settings, start.shape)
    else:
        grid = grids.read(learning_rate if many else None, over, each)
        if isinstance(start, Sweep):
            grid = continuation.with_earlier_axes(grid, start, options)
    if isinstance(start, Sweep):
        continuation.check_each(start, each)
    each_axes = start.grid.each_axes if isinstance(start, Sweep) else tuple(each)
    given = _with_first_lane(options, grid, keep)
    call = read_call("sweep", cost, start, data, given, grid.settings)
    call = dataclasses.replace(call, pauses=rungs(prune), each_axes=each_axes)
    prepare: Any = lambda call, _: call  # noqa: E731
    if isinstance(call.start, Fit):
        grid, prepare, _ = continuation.inherited(call, grid, call.start, options)
    starting = start.start_axes if isinstance(start, Sweep) else axes_of("start", call, grid)
    grid = grid._replace(cost_axes=cost_axes(call, grid), start_axes=starting, each_axes=each_axes)
    if call.pauses and not call.options.fixed_length:
        raise ValueError(
            "prune=True halves the settings at shares of the run: pass steps or epochs."
        )
    if call.pauses and grid.varied_cost_axes and call.options.score is None:
        raise ranking.incomparable(grid.varied_cost_axes)

    if isinstance(start, Sweep):
        plans = continuation.plan_rest(call, grid, start)
    else:
        plans = plan_groups(call, grid, np.arange(grid.lanes), [], prepare)
    if any(plan.traced for plan in plans):
        raise TypeError("sweep cannot run inside a JAX transformation: use jax.vmap on minimize.")
    return execute(call, plans, grid, devices, keep == "all")[0]


def _with_first_lane(options: dict[str, Any], grid: grids.Grid, keep: str) -> dict[str, Any]:
    """The options, with the first lane's value of any size that is an axis."""
    if twice := options.keys() & grid.settings.keys():
        raise ValueError(f"{twice.pop()} is given twice, as an argument and in over: keep one.")
    if keep not in ("all", "costs"):
        raise ValueError(f'keep is "all" or "costs", not {keep!r}.')
    sizes = grid.settings.keys() & {"steps", "epochs", "batch_size"}
    firsts = {name: grids.plain(grid.settings[name][0]) for name in sizes}
    return {"history": keep == "all", **options, **firsts}
