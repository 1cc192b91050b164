"""What the plots by group share: the groups, their colours, and the band over seeds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgd.plot import style
from jaxgd.problem.settings.grid import classes, members
from jaxgd.problem.settings.labels import table_labels
from jaxgd.problem.settings.selection import column_named
from jaxgd.results.sweep import Sweep

_WHOLE_RANGE_UP_TO = 10  # seeds


class Group(NamedTuple):
    label: str
    lanes: np.ndarray
    look: dict[str, Any]


def groups(runs: Sweep, by: str | Sequence[str]) -> tuple[str, list[Group]]:
    """A title for the legend, and the groups. Those of one numeric axis go from dark to light."""
    if not isinstance(runs, Sweep):
        raise TypeError(f"by= groups the lanes of a sweep, and cannot group {runs!r:.60}.")
    names = [by] if isinstance(by, str) else list(by)
    columns = [table_labels(name, column_named(runs.grid, name)) for name in names]
    found = members(classes([runs.settings[name] for name in names], len(runs)))
    if len(found) > style.MOST_NAMED:
        raise ValueError(
            f"{' and '.join(names)} make {len(found)} groups, and a plot can name "
            f"{style.MOST_NAMED}. Choose some with runs.where(...), or use plot.grid."
        )
    looks = [style.series(i) for i in range(len(found))]
    if len(names) == 1 and columns[0].dtype.kind in "iuf" and len(found) > 2:
        shades = style.matplotlib("pyplot").get_cmap("viridis")(np.linspace(0, 0.85, len(found)))
        looks = [look | {"color": tuple(shade)} for look, shade in zip(looks, shades, strict=True)]
    labels = [", ".join(style.short(column[lanes[0]]) for column in columns) for lanes in found]
    return ", ".join(map(style.axis_name, names)), [*map(Group, labels, found, looks)]


def band(values: np.ndarray) -> np.ndarray:
    """The low and high ends over the first axis: of all of a few seeds, and of most of many."""
    shares = [0, 1] if len(values) <= _WHOLE_RANGE_UP_TO else [0.1, 0.9]
    return np.quantile(np.minimum(values.astype(float), 1e300), shares, axis=0)


def draw_band(ax: Any, x: np.ndarray, ends: np.ndarray, colour: Any) -> None:
    ax.fill_between(x, *ends, color=colour, alpha=0.2, linewidth=0)


def name_the_band(ax: Any, seeds: int) -> None:
    if seeds > 1:
        spread = "range" if seeds <= _WHOLE_RANGE_UP_TO else "10% to 90%"
        label = f"{spread} of {seeds:,} seeds"
        ax.fill_between([], [], color=style.GREY, alpha=0.25, linewidth=0, label=label)
