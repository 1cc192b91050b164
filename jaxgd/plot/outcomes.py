"""Plots of how a sweep's lanes ended."""

from typing import Any

import numpy as np

from jaxgd.analytic import Problem, Quadratic
from jaxgd.plot import style
from jaxgd.problem.settings.grid import classes
from jaxgd.results import ranking
from jaxgd.results.sweep import Sweep
from jaxgd.verdicts.status import Status

_STRIP = 0.96  # the height, in the axes, of the marks for lanes that have no outcome
_HATCHES = {
    Status.STALLED: "oo",
    Status.MAX_STEPS: "..",
    Status.DIVERGED: "xxx",
    Status.NON_FINITE: "+++",
    Status.PRUNED: "///",
}


def rates(
    runs: Sweep,
    exact: Quadratic | Problem | None = None,
    *,
    outcome: Any = None,
    label: str | None = None,
    ax: Any = None,
    **settings: Any,
) -> Any:
    """Each lane's outcome against its learning rate, marked by its verdict.

    Lanes that have no outcome, such as diverged ones, sit in a strip along the top.

    Args:
        exact: Marks the predicted stability limit and best rate of `optax.sgd`.
        outcome: "steps", "cost", "score", or a number for each lane. By default it is the score if
            there is one, the steps if any lane converged, and otherwise the cost.
        label: The outcome's name on its axis.
        **settings: The `momentum` and `nesterov` that the sweep ran with, for the predictions.
    """
    name, values = _outcome(runs, outcome)
    rate, quadratic = _axis(runs, "learning_rate"), style.quadratic_of(exact)
    ax, shown = style.axes(ax), np.isfinite(values)
    ax.set(xscale="log", xlabel="learning rate", ylabel=style.text(label or name))
    low, high = _range(values, runs.healthy)
    shown &= values <= high
    ax.set_yscale("log" if style.spans_decades([low, high]) else "linear")
    size, strip = np.clip(3000 / len(runs), 7, 30), ax.get_xaxis_transform()
    for status in np.unique(runs.status):
        lanes, (colour, marker) = runs.status == status, style.VERDICTS[status]
        look, lost = {"s": size, "color": colour, "marker": marker}, lanes & ~shown
        caption = f"{style.verdict_name(status)} ({lanes.sum():,})"
        ax.scatter(rate[lanes & shown], values[lanes & shown], label=caption, **look)
        ax.scatter(rate[lost], np.full(lost.sum(), _STRIP), transform=strip, **look)
    if quadratic is not None:
        _predictions(ax, quadratic, runs, settings)
    ax.update_datalim(np.c_[rate, rate], updatey=False)
    ax.autoscale_view()
    if not shown.any():
        ax.set_yticks([])
    elif not shown.all():
        _make_room(ax)
    style.legend(ax, markerscale=(30 / size) ** 0.5)
    return ax


def grid(
    runs: Sweep,
    x: str | None = None,
    y: str | None = None,
    *,
    outcome: Any = None,
    label: str | None = None,
    ax: Any = None,
) -> Any:
    """A map of the outcome over two axes of a sweep: by default, its first two other than the seed.

    A cell shows the mean over seeds, at the best value of any other axis. It is hatched if some
    seed failed there. `outcome` and `label` are as for `rates`.
    """
    name, values = _outcome(runs, outcome)
    others = [name for name in runs.settings if name not in (x, y)]
    fixed = {name for name in others if not classes([runs.settings[name]], len(runs)).any()}
    others.sort(key=lambda name: (name in fixed, name == "seed"))
    if len(others) < [x, y].count(None) or (x is not None and x == y):
        raise ValueError(f"A map needs two axes, but the sweep has {list(runs.settings)}.")
    x = x or others.pop(0)
    y = y or others.pop(0)
    columns = _axis(runs, x), _axis(runs, y)
    ax = style.axes(ax)
    (xs, x_edges), (ys, y_edges) = _cells(ax.xaxis, columns[0]), _cells(ax.yaxis, columns[1])
    ax.set(xlabel=style.axis_name(x), ylabel=style.axis_name(y))
    place = ys * (len(x_edges) - 1) + xs
    lanes, mean, verdict = _by_cell(runs, place, values)
    look = {"cmap": "viridis_r", "norm": "log" if style.spans_decades(mean) else "linear"}
    shape = len(y_edges) - 1, len(x_edges) - 1
    if 2 * len(lanes) < shape[0] * shape[1] and all(map(_is_numeric, columns)):  # exact points
        points = np.c_[columns][lanes]
        drawn = ax.scatter(*points.T, c=mean, **look)
        for status in np.unique(verdict[np.isnan(mean)]):
            lost, (colour, marker) = np.isnan(mean) & (verdict == status), style.VERDICTS[status]
            caption = style.verdict_name(status)
            ax.scatter(*points[lost].T, s=10, c=colour, marker=marker, label=caption)
    else:
        image = np.full(shape, np.nan)
        image.flat[place[lanes]] = mean
        drawn = ax.pcolormesh(x_edges, y_edges, image, rasterized=True, **look)
        for status in np.unique(verdict[np.isnan(mean)]):
            lost = lanes[np.isnan(mean) & (verdict == status)]
            _hatch(ax, x_edges[xs[lost] + [[0], [1]]], y_edges[ys[lost] + [[0], [1]]], status)
    if np.isfinite(mean).any():
        ax.figure.colorbar(drawn, ax=ax, label=style.text(label or name))
        best = lanes[np.nanargmin(mean)]
        places = zip(columns, (xs, ys), strict=True)
        spot = (column[best] if _is_numeric(column) else cells[best] for column, cells in places)
        ax.plot(*spot, "*", color="white", mec="black", markersize=12, label="lowest")
    style.legend(ax, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    return ax


def _outcome(runs: Sweep, outcome: Any) -> tuple[str, np.ndarray]:
    """Its name, and its value in each lane: NaN where there is none to speak of."""
    if not isinstance(runs, Sweep):
        raise TypeError(f"This plot takes the result of jaxgd.sweep, not {runs!r:.60}.")
    known = {"score": runs.score, "steps": runs.steps, "cost": runs.cost}
    known = {name: values for name, values in known.items() if values is not None}
    if outcome is None:
        converged = (runs.status == Status.CONVERGED).any()
        outcome = "score" if "score" in known else "steps" if converged else "cost"
    named = isinstance(outcome, str)
    name, values = (outcome, known.get(outcome, 0)) if named else ("outcome", outcome)
    if np.shape(values) != (len(runs),):
        raise ValueError(
            f"outcome is one of {list(known)}, or a number for each of the {len(runs):,} lanes, "
            f"not {outcome!r:.60}."
        )
    # A run that was cut short took few steps, but that is not to its credit.
    lost = ~runs.healthy if name == "steps" else np.isin(runs.status, style.FAILED)
    values = np.asarray(values, float)
    return name, np.where(lost | np.isinf(values), np.nan, values)


def _axis(runs: Sweep, name: str) -> np.ndarray:
    if name not in runs.settings:
        raise ValueError(f"The sweep has no axis {name!r}: it has {list(runs.settings)}.")
    return runs.settings[name]


def _range(values: np.ndarray, healthy: np.ndarray) -> tuple[float, float]:
    """Of the outcomes to draw in place. One that is far above every healthy lane is left out."""
    finite = np.isfinite(values)
    if not finite.any():
        return np.nan, np.nan
    top = values[finite & healthy if (finite & healthy).any() else finite].max()
    return values[finite].min(), values[values <= top + 1e3 * abs(top)].max()


def _make_room(ax: Any) -> None:
    """Keeps the top of the axes for the strip, and takes the ticks off it."""
    scale = ax.yaxis.get_transform()
    low, high = scale.transform(np.array(ax.get_ylim()))
    heights = np.array([low, high, low + (high - low) / 0.92])
    bottom, top, above = scale.inverted().transform(heights)
    ax.set_ylim(bottom, above)
    ax.axhspan(top, above, color=style.GREY, alpha=0.15, linewidth=0, zorder=0)


def _predictions(ax: Any, exact: Quadratic, runs: Sweep, given: dict[str, Any]) -> None:
    names = "momentum", "nesterov"
    swept = {name: runs.settings[name] for name in names if name in runs.settings}
    if any(len(set(column)) > 1 for column in swept.values()):
        raise ValueError("Each momentum has its own limit: leave out exact, or use plot.grid.")
    settings = {name: column[0] for name, column in swept.items()} | given
    limit = exact.stability_limit(**settings)
    ax.axvline(limit, color="black", linestyle="--", label=f"predicted limit, {limit:.5g}")
    if not settings.get("momentum"):  # with momentum, a whole range of rates is equally fast
        best = exact.optimal_rate
        ax.axvline(best, color="black", linestyle=":", label=f"predicted best, {best:.5g}")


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


def _by_cell(runs: Sweep, place: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each cell: a lane of its best setting, that setting's mean, and its worst verdict."""
    setting = classes([place, ranking.setting_numbers(runs.grid)], len(runs))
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
