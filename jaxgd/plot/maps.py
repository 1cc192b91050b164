"""The outcome of a sweep over two of its axes."""

from typing import Any

import numpy as np

from jaxgd.plot import style
from jaxgd.plot.outcomes import outcome_of
from jaxgd.problem.settings.grid import classes
from jaxgd.problem.settings.selection import column_named
from jaxgd.results import ranking
from jaxgd.results.sweep import Sweep
from jaxgd.verdicts.status import Status

_ESCAPED = 1e3  # times the first cost
_HATCHES = {
    Status.STALLED: "oo",
    Status.MAX_STEPS: "..",
    Status.DIVERGED: "xxx",
    Status.NON_FINITE: "+++",
    Status.PRUNED: "///",
}


def grid(
    runs: Sweep,
    x: str | None = None,
    y: str | None = None,
    *,
    outcome: Any = None,
    label: str | None = None,
    escape: bool = False,
    ax: Any = None,
) -> Any:
    """A map of the outcome over two axes of a sweep: by default, its first two other than the seed.

    A cell shows the mean over seeds, at the best value of any other axis. It is hatched if some
    seed failed there. `outcome` and `label` are as for `rates`. With `escape`, a cell that
    diverged is coloured by the steps until its cost had grown a thousandfold.
    """
    name, values = outcome_of(runs, outcome)
    others = [name for name in runs.settings if name not in (x, y)]
    fixed = {name for name in others if not classes([runs.settings[name]], len(runs)).any()}
    others.sort(key=lambda name: (name in fixed, name == "seed"))
    if len(others) < [x, y].count(None) or (x is not None and x == y):
        raise ValueError(f"A map needs two axes, but the sweep has {list(runs.settings)}.")
    x = x or others.pop(0)
    y = y or others.pop(0)
    columns = column_named(runs.grid, x), column_named(runs.grid, y)
    ax = style.axes(ax)
    (xs, x_edges), (ys, y_edges) = _cells(ax.xaxis, columns[0]), _cells(ax.yaxis, columns[1])
    ax.set(xlabel=style.axis_name(x), ylabel=style.axis_name(y))
    place = ys * (len(x_edges) - 1) + xs
    setting = classes([place, ranking.setting_numbers(runs.grid)], len(runs))
    lanes, mean, verdict = _by_cell(runs, place, setting, values)
    look = {
        "cmap": _part_of("Blues_r") if escape else "viridis_r",
        "norm": "log" if style.spans_decades(mean) else "linear",
    }
    fled = np.full(len(lanes), np.nan)
    if escape:
        steps = _escape_steps(runs)
        fled = ranking.tally(setting, steps, np.isfinite(steps)).mean[setting[lanes]]
    verdict, escaped = np.where(np.isfinite(fled), -1, verdict), None
    marked: Any = np.unique(verdict[np.isnan(mean) & (verdict >= 0)])
    warm = {"cmap": _part_of("YlOrRd"), "norm": "log"}
    shape = len(y_edges) - 1, len(x_edges) - 1
    if 2 * len(lanes) < shape[0] * shape[1] and all(map(_is_numeric, columns)):  # exact points
        points = np.c_[columns][lanes]
        drawn = ax.scatter(*points.T, c=mean, **look)
        if np.isfinite(fled).any():
            escaped = ax.scatter(*points.T, c=fled, marker="X", **warm)
        for status in marked:
            lost, (colour, marker) = np.isnan(mean) & (verdict == status), style.VERDICTS[status]
            caption = style.verdict_name(status)
            ax.scatter(*points[lost].T, s=10, c=colour, marker=marker, label=caption)
    else:
        image = np.full(shape, np.nan)
        image.flat[place[lanes]] = mean
        drawn = ax.pcolormesh(x_edges, y_edges, image, rasterized=True, **look)
        if np.isfinite(fled).any():
            times = np.full(shape, np.nan)
            times.flat[place[lanes]] = fled
            escaped = ax.pcolormesh(x_edges, y_edges, times, rasterized=True, **warm)
        for status in marked:
            lost = lanes[np.isnan(mean) & (verdict == status)]
            _hatch(ax, x_edges[xs[lost] + [[0], [1]]], y_edges[ys[lost] + [[0], [1]]], status)
    if escaped is not None:
        ticks = style.matplotlib("ticker").LogLocator(subs=(1, 3))
        bar = ax.figure.colorbar(escaped, ax=ax, label="steps to diverge", ticks=ticks, format="%g")
        bar.minorticks_off()
    if np.isfinite(mean).any():
        ax.figure.colorbar(drawn, ax=ax, label=style.text(label or name))
        best = lanes[np.nanargmin(mean)]
        places = zip(columns, (xs, ys), strict=True)
        spot = (column[best] if _is_numeric(column) else cells[best] for column, cells in places)
        ax.plot(*spot, "*", color="white", mec="black", markersize=12, label="lowest")
    style.legend(ax, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    return ax


def _is_numeric(column: np.ndarray) -> bool:
    return column.dtype.kind in "iuf" and len(np.unique(column)) > 8 and not np.isinf(column).any()


def _cells(axis: Any, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each lane's cell along one axis, and the cells' edges. A few values each get a tick."""
    cells = classes([column], len(column))
    values = column[np.unique(cells, return_index=True)[1]]
    if not _is_numeric(column):
        axis.set_ticks(range(len(values)), [style.short(value) for value in values])
        return cells, np.arange(len(values) + 1) - 0.5
    low, middle, high = np.quantile(values, [0, 0.5, 1])
    # The scale on which the values are more evenly spread.
    logarithmic = low > 0 and abs(middle - (low * high) ** 0.5) < abs(middle - (low + high) / 2)
    axis.axes.set(**{f"{axis.axis_name}scale": "log" if logarithmic else "linear"})
    v = np.log(values) if logarithmic else values
    edges = np.r_[1.5 * v[0] - 0.5 * v[1], (v[1:] + v[:-1]) / 2, 1.5 * v[-1] - 0.5 * v[-2]]
    return cells, np.exp(edges) if logarithmic else edges


def _by_cell(
    runs: Sweep, place: np.ndarray, setting: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, ...]:
    """For each cell: a lane of its best setting, that setting's mean, and its worst verdict."""
    tally = ranking.tally(setting, values, np.isfinite(values))
    worst = np.zeros(setting.max() + 1, int)
    np.maximum.at(worst, setting, np.where(np.isnan(values), runs.status, 0))
    lanes = np.unique(setting, return_index=True)[1][tally.order()]
    lanes = lanes[np.unique(place[lanes], return_index=True)[1]]
    mean = np.where(tally.failures, np.nan, tally.mean)
    return lanes, mean[setting[lanes]], worst[setting[lanes]]


def _hatch(ax: Any, x: np.ndarray, y: np.ndarray, status: Status) -> None:
    """Hatches cells whose edges are the columns of `x` and `y`."""
    path = style.matplotlib("path").Path
    corners = np.stack([x[[0, 1, 1, 0]].T, y[[0, 0, 1, 1]].T], -1)
    name = style.verdict_name(status) if status in _HATCHES else "no outcome"
    look = {"facecolor": "#EEEEEE", "edgecolor": style.VERDICTS[status][0], "linewidth": 0}
    outline = path.make_compound_path_from_polys(corners)
    patch = style.matplotlib("patches").PathPatch
    ax.add_patch(patch(outline, hatch=_HATCHES.get(status), label=name, **look))


def _escape_steps(runs: Sweep) -> np.ndarray:
    """When each failed lane's cost had grown that far, or else when it ended."""
    cost, steps = runs.history.cost, runs.steps.astype(float)
    if cost.size:
        with np.errstate(all="ignore"):
            far = (abs(cost - cost[:, :1]) > _ESCAPED * abs(cost[:, :1])) & (cost[:, :1] != 0)
        steps = np.where(far.any(1), runs.history.step[far.argmax(1)], steps)
    return np.where(np.isin(runs.status, style.FAILED), steps.clip(1), np.nan)


def _part_of(name: str) -> Any:
    """A colour map without its white end, so that two maps side by side stay apart."""
    shares = np.linspace(0, 0.8, 256) + 0.2 * (not name.endswith("_r"))
    colours = style.matplotlib("pyplot").get_cmap(name)(shares)
    return style.matplotlib("colors").ListedColormap(colours)
