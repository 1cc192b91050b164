"""The outcome of a sweep against the learning rate."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgd.analytic import Problem, Quadratic
from jaxgd.plot import style
from jaxgd.plot.groups import band, draw_band, groups, name_the_band
from jaxgd.plot.outcomes import outcome_of
from jaxgd.plot.predictions import drawn_sizes, settings_of
from jaxgd.problem.settings.selection import column_named
from jaxgd.results import ranking
from jaxgd.results.sweep import Sweep
from jaxgd.verdicts.status import Status

_STRIP = 0.96  # the height, in the axes, of the marks for lanes that have no outcome
_STAR = {"marker": "*", "linestyle": "", "markersize": 13, "mec": "black", "mew": 0.7, "zorder": 4}


def rates(
    runs: Sweep,
    exact: Quadratic | Problem | None = None,
    *,
    by: str | Sequence[str] | None = None,
    outcome: Any = None,
    label: str | None = None,
    ax: Any = None,
    **settings: Any,
) -> Any:
    """Each lane's outcome against its learning rate, marked by its verdict.

    Lanes that have no outcome, such as diverged ones, sit in a strip along the top.

    Args:
        exact: Marks the predicted stability limit and best rate of `optax.sgd`. On minibatches
            with `replace=True`, it marks the limit for their size, and draws the expected cost.
        by: Other axes. Each of their values gets a line, which is the mean over seeds, in a band.
        outcome: "steps", "cost", "score", or a number for each lane. By default it is the score if
            there is one, the steps if any lane converged, and otherwise the cost.
        label: The outcome's name on its axis.
        **settings: The `momentum` and `nesterov` that the sweep ran with, for the predictions.
    """
    name, values = outcome_of(runs, outcome)
    rate, quadratic = column_named(runs.grid, "learning_rate"), style.quadratic_of(exact)
    ax, shown = style.axes(ax), np.isfinite(values)
    ax.set(xscale="log", xlabel="learning rate", ylabel=style.text(label or name))
    if by:
        title, found = _lines(ax, runs, by, values)
        if quadratic is not None:
            for _, lanes, look in found:
                if name == "cost":
                    _expected(ax, quadratic, runs, lanes, settings, look["color"])
                limit = quadratic.stability_limit(**settings_of(runs, lanes, settings))
                ax.axvline(limit, color=look["color"], linestyle="--", linewidth=0.8)
            ax.plot([], [], "--", color="black", linewidth=0.8, label=_limit_name(runs))
        style.legend(ax, outside=True, title=title)
        return ax
    low, high = _range(values, runs.healthy)
    shown &= values <= high
    ax.set_yscale("log" if style.spans_decades([low, high]) else "linear")
    size, strip = np.clip(3000 / len(runs), 7, 30), ax.get_xaxis_transform()
    for status in np.unique(runs.status):
        lanes, (colour, marker) = runs.status == status, style.VERDICTS[status]
        look, lost = {"s": size, "color": colour, "marker": marker}, lanes & ~shown
        caption = f"{style.verdict_name(status)} ({lanes.sum():,})"
        ax.scatter(rate[lanes & shown], values[lanes & shown], label=caption, **look)
        ax.scatter(rate[lost], np.full(lost.sum(), _STRIP), transform=strip, zorder=3, **look)
    if quadratic is not None:
        _predictions(ax, quadratic, runs, settings)
    ax.update_datalim(np.c_[rate, rate], updatey=False)
    ax.autoscale_view()
    if not shown.any():
        ax.set_yticks([])
    elif not shown.all():
        _make_room(ax)
    if quadratic is not None and name == "cost" and shown.any():
        _expected(ax, quadratic, runs, np.arange(len(runs)), settings, "black")
    style.legend(ax, markerscale=(30 / size) ** 0.5)
    return ax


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
    ax.axhspan(
        top, above, color="#EAEAEA", linewidth=0, zorder=2.2
    )  # over lines that leave the frame


def _limit_name(runs: Sweep) -> str:
    return "full-batch limit" if (drawn_sizes(runs) < 0).any() else "predicted limit"


def _predictions(ax: Any, exact: Quadratic, runs: Sweep, given: dict[str, Any]) -> None:
    settings = settings_of(runs, np.arange(len(runs)), given)
    limit, is_shuffled = exact.stability_limit(**settings), (drawn_sizes(runs) < 0).any()
    ax.axvline(limit, color="black", linestyle="--", label=f"{_limit_name(runs)}, {limit:.5g}")
    # With momentum, a whole range of rates is equally fast.
    if not (settings.get("momentum") or "batch_size" in settings or is_shuffled):
        best = exact.optimal_rate
        ax.axvline(best, color="black", linestyle=":", label=f"predicted best, {best:.5g}")


def _expected(ax: Any, exact: Quadratic, runs: Sweep, lanes: Any, given: Any, colour: Any) -> None:
    """The exact mean of the last cost, at each rate."""
    settings, rate = settings_of(runs, lanes, given), runs.settings["learning_rate"][lanes]
    steps = np.unique(runs.steps[lanes][runs.status[lanes] == Status.COMPLETED])
    if "batch_size" in settings and len(steps) == 1:
        rate = np.geomspace(np.nanmin(rate), np.nanmax(rate), 100)
        mean = exact.expected_cost(exact.start, learning_rate=rate, steps=steps[0], **settings)
        shown = ax.get_ylim()
        ax.plot(rate, mean.clip(max=1e3 * abs(shown[1])), ":", color=colour, linewidth=1.5)
        ax.set_ylim(shown)
        if "exact mean" not in ax.get_legend_handles_labels()[1]:
            ax.plot([], [], ":", color="black", label="exact mean")


def _lines(ax: Any, runs: Sweep, by: Any, values: np.ndarray) -> tuple[str, list[Any]]:
    """For each group and rate, the mean over seeds at the best value of any other axis."""
    (title, found), rate = groups(runs, by), runs.settings["learning_rate"]
    setting, means, seeds = ranking.setting_numbers(runs.grid), [], 0
    values = np.where(runs.status == Status.PRUNED, np.nan, values)  # they took fewer steps
    tally = ranking.tally(setting, values, np.isfinite(values))
    rank, mean = np.argsort(tally.order()), np.where(tally.failures, np.nan, tally.mean)
    for i, (label, lanes, look) in enumerate(found):
        lanes = lanes[~np.isnan(rate[lanes])]
        lanes = lanes[np.argsort(rank[setting[lanes]])]
        x, firsts = np.unique(rate[lanes], return_index=True)
        best = setting[lanes[firsts]]
        each = [values[lanes[setting[lanes] == own]] for own in best]
        ax.plot(x, mean[best], label=label, **look)
        ends = np.reshape([*map(band, each)], (-1, 2)).T
        draw_band(ax, x, ends, look["color"])
        lost, height = x[np.isnan(mean[best])], _STRIP + 0.05 * ((i + 0.5) / len(found) - 0.5)
        strip = {"transform": ax.get_xaxis_transform(), "s": 16, "linewidth": 1, "zorder": 3}
        ax.scatter(lost, np.full(len(lost), height), marker="x", color=look["color"], **strip)
        if np.isfinite(mean[best]).any():
            lowest = np.nanargmin(mean[best])
            ax.plot(x[lowest], mean[best][lowest], **_STAR, color=look["color"])
        means, seeds = [*means, mean[best]], max([seeds, *map(len, each)])
    ax.plot([], [], **_STAR, color="white", label="lowest mean")
    name_the_band(ax, seeds)
    _frame(ax, means)
    if any(np.isnan(own).any() for own in means):
        ax.scatter([], [], marker="x", color=style.GREY, s=16, label="a seed failed or was pruned")
        _make_room(ax)
    return title, found


def _frame(ax: Any, means: list[np.ndarray]) -> None:
    """Shows each group's optimum and most of its line. A spike leaves the frame."""
    finite = [own[np.isfinite(own)] for own in means if np.isfinite(own).any()]
    if not finite:
        return
    every, worst = np.concatenate(finite), max(own.min() for own in finite)
    low, usual = every.min(), max(np.quantile(every, 0.6, method="lower"), worst)
    logarithmic = low > 0 and usual > 3 * low
    ends = np.array([low, usual, every.max()])
    low, usual, high = np.log(ends) if logarithmic else ends
    high = min(high, usual + 1.5 * (usual - low)) if usual > low else high
    limits = np.array([low, high]) + np.array([-0.08, 0.05]) * (high - low or abs(low) or 1)
    ax.set_yscale("log" if logarithmic else "linear")
    ax.set_ylim(np.exp(limits) if logarithmic else limits)
