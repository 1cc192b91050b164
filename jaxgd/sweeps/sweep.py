"""Runs one cost under many settings at once."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from jaxgd.core.checks.inputs import as_data, with_checked_keywords
from jaxgd.core.precision import accurate_products, lenient
from jaxgd.descent.checkpoints.keeper import carry_out
from jaxgd.descent.planning.call import Call
from jaxgd.descent.planning.columns import with_checked_columns
from jaxgd.descent.planning.continuing import continued
from jaxgd.descent.planning.keywords import OWN
from jaxgd.descent.planning.options import Options
from jaxgd.descent.results import Fit, Interrupted
from jaxgd.descent.runtime.devices import automatic, team_of
from jaxgd.descent.runtime.progress import progress as progress_bar
from jaxgd.sweeps import grid as grids
from jaxgd.sweeps import ranking, resuming
from jaxgd.sweeps.groups import axes_of, cost_axes, plan_groups
from jaxgd.sweeps.results import Sweep, assemble
from jaxgd.sweeps.running import RUNGS, Runner
from jaxgd.sweeps.stored import Frame


@accurate_products()
def sweep(
    cost: Callable[..., Any],
    start: Any,
    *data: Any,
    learning_rate: Any = None,
    over: Any = None,
    prune: bool = False,
    keep: Literal["all", "costs"] = "all",
    progress: bool = True,
    devices: Sequence[Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    **options: Any,
) -> Sweep:
    """Runs `minimize` for every setting, side by side. A lane that fails harms no other.

    Args:
        cost, start, *data: As for `minimize`. The start may also be a `Sweep` to continue.
        learning_rate: Many rates, which are the grid's first axis, or one for all lanes.
        over: A dict of axes, for a grid whose last axis varies fastest. A list of dicts or a data
            frame gives exact points. A name goes to each of the cost, the start function and the
            optimizer function that has a parameter of that name, and to a score or a record that
            has one with no default. Where it clashes with one of optax's own, write "cost.eps" or
            "optimizer.eps". jaxgd itself also takes "learning_rate", "seed", "batch_size",
            "steps", "epochs", "optimizer" and "l1".
        prune: Stop the worse half of the settings after 1/16, 1/8, 1/4 and 1/2 of the run.
        keep: "costs" keeps only the verdicts, steps, costs and scores: no parameters or history.
        progress: False hides the bar that a long sweep shows on a terminal or in a notebook.
        devices: Those to spread the lanes over. By default all, of every process, unless the data
            have been sharded or put on one device: then the sweep runs where they are.
        checkpoint, checkpoint_every: As for `minimize`.
        **options: Any other option of `minimize`, except `check`.

    Raises:
        Interrupted: Ctrl-C was pressed. Its `result` holds the lanes that had begun.
    """
    many = isinstance(learning_rate, Iterable) and not isinstance(learning_rate, str)
    many = many and getattr(learning_rate, "ndim", 1) > 0
    options = options if many else {**options, "learning_rate": learning_rate}
    options = {
        name: value for name, value in options.items() if value is not None or name not in OWN
    }
    if isinstance(start, Sweep) and not many and over is None:
        grid = grids.Grid(start.settings, start.shape)
    else:
        grid = grids.read(learning_rate if many else None, over)
        grid = (
            resuming.with_earlier_axes(grid, start, options) if isinstance(start, Sweep) else grid
        )
    given = _given(options, grid, keep)
    begun = start if isinstance(start, Sweep) else automatic(start)
    begun = with_checked_columns(begun, cost, data, given)
    cost = with_checked_keywords(cost)
    call = Call(cost, begun, automatic(as_data(cost, data)), given, pauses=RUNGS if prune else ())
    if isinstance(begun, Fit):
        call, grid = resuming.from_fit(call, grid, begun, options)
    changing = cost_axes(call, grid)
    if prune and not given.fixed_length:
        raise ValueError(
            "prune=True halves the settings at shares of the run: pass steps or epochs."
        )
    if prune and changing and given.score is None:
        raise ranking.incomparable(changing)

    if isinstance(start, Sweep):
        groups = resuming.plan_rest(call, grid, start)
    else:

        def prepare(call: Call, _: np.ndarray) -> Call:
            return continued(call, begun) if isinstance(begun, Fit) else call

        groups = plan_groups(call, grid, np.arange(grid.lanes), [], prepare)
    if any(group.plan.traced for group in groups):
        raise TypeError("sweep cannot run inside a JAX transformation: use jax.vmap on minimize.")

    starting = start.start_axes if isinstance(start, Sweep) else axes_of("start", call, grid)
    frame = Frame(grid, changing, starting)
    with progress_bar(progress) as report, lenient():
        runner = Runner(call, groups, frame, start, keep == "all", devices, report)
        parts, interrupted = carry_out(runner, team_of(devices), checkpoint, checkpoint_every)
    if interrupted:
        raise Interrupted(assemble(parts, *frame)) if parts else KeyboardInterrupt
    return assemble(parts, *frame)


def _given(options: dict[str, Any], grid: grids.Grid, keep: str) -> Options:
    """The options, with the first lane's value of any that is an axis."""
    known = [field.name for field in dataclasses.fields(Options)]
    for name, value in options.items():
        if name not in known:
            raise TypeError(
                f"sweep has no option {name!r}. Put an axis in over={{...}}, and bind an argument "
                f"of the cost with functools.partial. The options are {', '.join(known)}."
            )
        if name in grid.settings and value is not None:
            raise ValueError(f"{name} is given twice, as an argument and in over: keep one.")
    if keep not in ("all", "costs"):
        raise ValueError(f'keep is "all" or "costs", not {keep!r}.')
    history = options.get("history", keep == "all")
    history = tuple(history) if isinstance(history, Iterable) else history
    axes = ("steps", "epochs", "batch_size")
    firsts = {name: grids.plain(grid.settings[name][0]) for name in axes if name in grid.settings}
    return Options(**{**options, **firsts, "history": history})
