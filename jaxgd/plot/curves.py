"""Plots against the step."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgd.analytic import Problem, Quadratic
from jaxgd.comparison import Comparison
from jaxgd.core.vectors import coarsest_eps
from jaxgd.plot import style
from jaxgd.plot.groups import Group, band, draw_band, groups, name_the_band
from jaxgd.plot.predictions import SGD
from jaxgd.plot.style import Runs, Trace
from jaxgd.problem.settings.grid import absent, classes
from jaxgd.problem.settings.labels import table_labels
from jaxgd.results import ranking
from jaxgd.verdicts.status import Status

_HEADROOM = 100  # how far above its start a diverging run is followed


def cost(
    runs: Runs,
    exact: Quadratic | Problem | None = None,
    *,
    by: str | Sequence[str] | None = None,
    metric: str = "cost",
    theory: bool = True,
    ax: Any = None,
    **settings: Any,
) -> Any:
    """The cost against the step, for a `Fit`, a `Sweep`, or a dict of fits by name.

    Args:
        exact: Draws the gap above its minimum. If it is quadratic, dots mark the exact curve of
            `optax.sgd` from its start, at each run's settings: its expected cost, if it drew
            minibatches with `replace=True`.
        by: Axes of a sweep. Each of their values gets a line for its best setting, which is the
            mean over seeds, in a band.
        metric: Draws this entry of the history in place of the cost.
        theory: False leaves out the exact curve, as for another optimizer or other starts.
        **settings: `learning_rate`, `momentum` or `nesterov` for the exact curve, where the run
            does not know them, as with a ready optimizer.
    """
    title, grouped, bands = _best_of_groups(runs, by, metric) if by else (None, [], [])
    traces = [trace for trace, _ in bands] if by else style.traces(runs)
    quadratic = style.quadratic_of(exact)
    if unknown := settings.keys() - set(SGD):
        raise TypeError(f"plot.cost has no option {unknown.pop()!r}.")
    for trace in traces:
        if np.ndim(trace.values.get(metric, 0)) != 1:
            raise ValueError(f"The history has no scalar {metric!r}: it has {list(trace.values)}.")
    gaps = exact is not None and metric == "cost"
    values = [_gap(trace, exact) if gaps else trace.values[metric] for trace in traces]
    ax = style.axes(ax)
    low, high = _limits(traces, values)
    logarithmic = low > 0 and (gaps or high > 20 * low)
    ax.set(xlabel="step", ylabel="cost above the minimum" if gaps else style.text(metric))
    ax.set_yscale("log" if logarithmic else "linear")
    if np.isfinite(low) and low < high:
        ax.set_ylim(_padded(low, high, logarithmic))
    # Far outside the frame, a value only has to give its line a direction.
    far = 1e6 * max(abs(low), abs(high))
    lines = [np.c_[t.step, np.clip(v, -far, far)] for t, v in zip(traces, values, strict=True)]
    style.draw_lines(ax, traces, lines, looks=[group.look for group in grouped])
    banded = 0
    for group, (trace, seeds) in zip(grouped, bands, strict=True):
        # A batch's own cost can lie far below the minimum, so its spread says nothing of the gap.
        if not gaps or "gap" in seeds or not trace.drawn:
            each = seeds.get("gap", seeds["cost"] - exact.minimum) if exact and gaps else None
            each = seeds[metric] if each is None else each
            draw_band(ax, trace.step, np.clip(band(each), -far, far), group.look["color"])
            banded = max(banded, len(each))
    name_the_band(ax, banded)
    if gaps and theory and quadratic is not None:
        _exact_curves(ax, quadratic, traces, lines, settings, far)
    ends = [trace.step.max(initial=0) for trace in traces if not trace.failed]
    if ends and max(ends) > max(1000, 30 * min(ends)):
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(0, None)
    style.legend(ax, loc="lower left" if len(traces) > style.MOST_NAMED else "best", title=title)
    return ax


def _best_of_groups(runs: Any, by: Any, metric: str) -> tuple[str, list[Group], list[Any]]:
    """For each group, the mean trace of its best setting, and the histories of its seeds."""
    (title, found), bands = groups(runs, by), []
    for group in found:
        own = runs[group.lanes]
        setting = ranking.setting_numbers(own.grid)
        if setting.any() and own.score is None and own.grid.varied_cost_axes:
            raise ranking.incomparable(own.grid.varied_cost_axes)
        seeds = own[setting == ranking.tally(setting, own.ranked_by, own.healthy).order()[0]]
        first, label = style.traces(seeds[:1])[0], group.label
        for name in (name for name in own.settings if name not in own.grid.averaged):
            value = table_labels(name, seeds.settings[name])[0]
            if (
                classes([own.settings[name]], len(own)).any()
                and not absent(seeds.settings[name])[0]
            ):
                label += f", {style.axis_name(name)} {style.short(value)}"
        kept = ~np.isnan(seeds.history.cost).any(0)  # while every seed is running
        names = (name for name in first.values if name in ("cost", "gap", metric))
        each = {name: np.asarray(seeds.history[name], float)[:, kept] for name in names}
        means = first.values | {name: column.mean(0) for name, column in each.items()}
        mean = Trace(label, seeds.history.step[kept], means, Status(seeds.status.max()), *first[4:])
        bands.append((mean, each))
    return title, found, bands


def comparison(result: Comparison, *, ax: Any = None) -> Any:
    """Each tuned optimizer's error against the step, with the best slope that theory allows it."""
    if not isinstance(result, Comparison):
        raise TypeError(f"This plot takes the result of jaxgd.compare, not {result!r:.60}.")
    if result.measure == "score":
        return _scores(result, style.axes(ax))
    ax, ends = style.axes(ax), [standing.history.step.max() for standing in result]
    for i, standing in enumerate(result):
        steps = f"{standing.steps:,.0f} steps" if standing.reached else "not reached"
        step, error = standing.history.step, np.minimum(standing.history["error"], 1e30)
        look = style.series(i) | {"markevery": max(1, len(step) // 8)}
        ax.plot(step, error, label=f"{style.text(standing.name)}: {steps}", **look)
    for i, standing in enumerate(result):
        if np.isfinite(standing.best_contraction):
            step = np.r_[0, np.geomspace(1, max(1, *ends), 400)]
            colour = style.series(i)["color"]
            ax.plot(step, standing.best_contraction**step, ":", color=colour, linewidth=1.2)

    if any(np.isfinite(standing.best_contraction) for standing in result):
        ax.plot([], [], ":", color="black", label="best contraction in theory")
    ax.axhline(result.target, color=style.GREY, linewidth=0.8, zorder=0)
    highest = np.nanmax([np.nanmax(standing.history["error"]) for standing in result])
    ax.set(yscale="log", ylim=(result.target / 5, 2 * min(highest, 100)))
    if max(ends) > 10 * min(ends):
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    measure = {"distance": "distance to the minimizer", "gap": "cost above the minimum"}
    ax.set(xlim=(0, None), xlabel="step", ylabel=f"{measure[result.measure]}, relative")
    style.legend(ax)
    return ax


def _scores(result: Comparison, ax: Any) -> Any:
    """The median over seeds, in a band."""
    shown = [np.array([result.target])]
    for i, standing in enumerate(result):
        steps = f"{standing.steps:,.0f} steps" if standing.reached else "not reached"
        step = standing.history.step
        scores = np.nan_to_num(standing.history["score"], nan=1e30, posinf=1e30)
        look, median = style.series(i) | {"markevery": 0.1}, np.median(scores, axis=0)
        ax.plot(step, median, label=f"{style.text(standing.name)}: {steps}", **look)
        draw_band(ax, step, band(scores), look["color"])
        shown.append(np.minimum(median, max(median[0], result.target)))
    ax.axhline(result.target, color="black", linestyle="--", linewidth=0.8, label="target")
    name_the_band(ax, len(result[0].seed_steps))
    low, high = np.concatenate(shown).min(), np.concatenate(shown).max()
    logarithmic = bool(low > 0 and high > 5 * low)
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set(yscale="log" if logarithmic else "linear", ylim=_padded(low, high, logarithmic))
    ax.set(xlim=(0, None), xlabel="step", ylabel="score")
    style.legend(ax)
    return ax


def _gap(trace: Trace, exact: Any) -> np.ndarray:
    """NaN where the rounding of the cost hides it. A recorded gap has no such floor."""
    if "gap" in trace.values:
        gap, floor = trace.values["gap"], 0.0
    else:
        gap = trace.values["cost"] - exact.minimum
        floor = 8 * coarsest_eps(exact.minimizer) * abs(exact.minimum)
    return np.where(gap > floor, gap, np.nan)


def _limits(traces: list[Trace], values: list[np.ndarray]) -> tuple[float, float]:
    """The range to show. Spikes and runs that failed may widen it only so far."""
    finite = [v[np.isfinite(v)] for v in values]
    sound = [
        v[:1] if trace.failed else _without_spikes(v)
        for trace, v in zip(traces, finite, strict=True)
    ]
    sound, every = np.concatenate(sound), np.concatenate(finite)
    if not sound.size:
        return np.nan, np.nan
    if all(trace.failed for trace in traces):
        sound = np.clip(every, -1e30, 1e30)
    low, high = sound.min(), sound.max()
    if low >= 0 and every.min() >= 0 and (positive := every[every > 0]).size:
        low = positive.min()
        return low, min(every.max(), high * (_HEADROOM if high > 20 * low else 1.5))
    return max(every.min(), low - (high - low)), min(every.max(), high + (high - low))


def _without_spikes(values: np.ndarray) -> np.ndarray:
    if not values.size:
        return values
    return np.minimum(values, max(values[0], values[-1], np.quantile(values, 0.9, method="lower")))


def _padded(low: float, high: float, logarithmic: bool) -> np.ndarray:
    ends = np.log([low, high]) if logarithmic else np.array([low, high])
    ends += np.array([-0.04, 0.04]) * np.ptp(ends)
    return np.exp(ends) if logarithmic else ends


def _exact_curves(
    ax: Any, exact: Quadratic, traces: list[Trace], lines: list[Any], given: Any, far: float
) -> None:
    chosen = np.arange(len(traces))
    if len(traces) > style.MOST_NAMED:
        sound = np.flatnonzero([not trace.failed for trace in traces])
        chosen = np.unique(sound[np.linspace(0, len(sound) - 1, min(6, len(sound))).astype(int)])
    label, first = "exact descent", exact.gap(jax.device_get(exact.start))
    for trace, line in ((traces[i], lines[i]) for i in chosen):
        own = {name: trace.settings[name] for name in SGD if name in trace.settings} | given
        if "learning_rate" not in own or not len(line):
            continue
        if trace.drawn > 0:
            mean = exact.expected_cost(exact.start, batch_size=trace.drawn, steps=trace.step, **own)
            gap = np.clip(mean - exact.minimum, None, far)
            ax.plot(trace.step, gap, ":", color="black", label=label and "exact mean", zorder=3)
            label = None
            continue
        seen = line[0, 1] if trace.step[0] == 0 else np.nan  # also NaN where rounding hides it
        if abs(seen - first) > 1e-3 * first + 1e-5 * abs(exact.minimum):
            raise ValueError(
                f"The run starts {seen:.6g} above the minimum, but exact starts {first:.6g} "
                "above it. Make exact from the run's own cost, start and data. With shuffled "
                "minibatches or random starts, pass theory=False."
            )
        gap = exact.gap(exact.descent(exact.start, steps=trace.step, **own))
        ax.plot(trace.step, np.clip(gap, None, far), ":", color="black", label=label, zorder=3)
        label = None
