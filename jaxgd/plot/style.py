"""What the plots share: axes, colours that colour-blind readers can tell apart, and labels."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxgd.analytic import Problem, Quadratic
from jaxgd.core.display import cell
from jaxgd.core.extras import require
from jaxgd.plot.predictions import drawn_sizes
from jaxgd.results.fit import Fit
from jaxgd.results.sweep import Sweep
from jaxgd.verdicts.status import Status, healthy

# Okabe and Ito's palette. A marker or a dash always repeats what a colour says.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
BLUE, RED, GREEN, PURPLE, ORANGE, SKY = COLOURS
GREY = "#777777"
MARKERS = "osD^vP"
VERDICTS = {
    Status.CONVERGED: (BLUE, "o"),
    Status.COMPLETED: (SKY, "D"),
    Status.STALLED: (GREEN, "s"),
    Status.MAX_STEPS: (ORANGE, "^"),
    Status.DIVERGED: (RED, "x"),
    Status.NON_FINITE: (PURPLE, "+"),
    Status.PRUNED: (GREY, "v"),
}
FAILED = Status.DIVERGED, Status.NON_FINITE
MOST_NAMED = 12  # beyond this many lines, a legend hides more than it says

Runs = Fit | Sweep | Mapping[str, Fit]


def matplotlib(module: str) -> ModuleType:
    return require(f"matplotlib.{module}", "plot")


def axes(ax: Any) -> Any:
    return matplotlib("pyplot").subplots(layout="constrained")[1] if ax is None else ax


def text(value: Any) -> str:
    """A user's label as matplotlib will show it: not as mathematics, and not hidden by a `_`."""
    label = cell(value).replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def axis_name(name: str) -> str:
    return name.replace("_", " ") if name in ("learning_rate", "batch_size") else text(name)


def verdict_name(status: Any) -> str:
    return Status(status).name.lower().replace("_", " ")


def legend(ax: Any, outside: bool = False, **options: Any) -> None:
    if ax.get_legend_handles_labels()[0]:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {"loc": "best"}
        ax.legend(fontsize="small", **place | options)


def series(i: int) -> dict[str, Any]:
    """The look of the i-th of several named lines."""
    return {"color": COLOURS[i % 6], "marker": MARKERS[(i + i // 6) % 6], "markersize": 4}


def spans_decades(values: Any) -> bool:
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    return bool(values.size and values.min() > 0 and values.max() > 20 * values.min())


def quadratic_of(exact: Quadratic | Problem | None) -> Quadratic | None:
    if not isinstance(exact, Quadratic | Problem | None):
        raise TypeError(f"exact comes from jaxgd.analytic.quadratic or problem, not {exact!r:.60}.")
    return exact.exact if isinstance(exact, Problem) else exact


class Trace(NamedTuple):
    """One run, as a line."""

    label: str
    step: np.ndarray
    values: dict[str, np.ndarray]  # the cost and the metrics, at each step
    status: Status
    settings: dict[str, Any]
    drawn: int  # as `drawn_size` gives it

    @property
    def failed(self) -> bool:
        return self.status in FAILED

    @property
    def caption(self) -> str:
        if healthy(self.status):
            return self.label
        verdict = verdict_name(self.status)
        return f"{self.label} ({verdict})" if self.label else verdict


def traces(runs: Runs) -> list[Trace]:
    if isinstance(runs, Sweep):
        varied = [name for name, column in runs.settings.items() if len(set(map(cell, column))) > 1]
        found, sizes = [], drawn_sizes(runs)
        for i, status in enumerate(runs.status):
            settings = {name: column[i] for name, column in runs.settings.items()}
            label = ", ".join(f"{axis_name(name)} {short(settings[name])}" for name in varied)
            found.append(_trace(label, runs.history.of_lanes(i), status, settings, sizes[i]))
        return found
    named = {"": runs} if isinstance(runs, Fit) else runs
    if not (isinstance(named, Mapping) and {type(fit) for fit in named.values()} == {Fit}):
        raise TypeError(f"Pass a Fit, a Sweep, or a dict of Fits by name, not {runs!r:.60}.")
    return [
        _trace(text(name), fit.history, fit.status, dict(fit.settings), drawn_sizes(fit))
        for name, fit in named.items()
    ]


def short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | np.floating) else text(value)


def _trace(label: str, history: Any, status: Any, settings: dict[str, Any], drawn: int) -> Trace:
    if not len(history.step):
        raise ValueError('The run kept no history: leave out history=False and keep="costs".')
    kept = ~np.isnan(history.cost)
    values = {name: np.asarray(history[name], float)[kept] for name in ("cost", *history.metrics)}
    return Trace(
        label, np.asarray(history.step)[kept], values, Status(int(status)), settings, drawn
    )


def draw_lines(
    ax: Any, runs: list[Trace], lines: list[np.ndarray], marks: int = 12, looks: Any = ()
) -> None:
    """A line of shape (points, 2) for each run: named if they are few, and else shaded."""
    if len(runs) <= MOST_NAMED:
        for i, (run, line) in enumerate(zip(runs, lines, strict=True)):
            evenly = np.linspace(run.step.min(initial=0), run.step.max(initial=0), marks)
            at = np.unique(np.searchsorted(run.step, evenly))
            look = (looks[i] if looks else series(i)) | {"markevery": at[at < len(line)].tolist()}
            ax.plot(*line.T, "--" if run.failed else "-", label=run.caption, **look)
        return
    collection = matplotlib("collections").LineCollection
    failed = np.array([run.failed for run in runs])
    if failed.any():
        lost = [line for line, flag in zip(lines, failed, strict=True) if flag]
        look = {"color": RED, "linestyle": "--", "linewidth": 0.6}
        ax.add_collection(collection(lost, alpha=0.4, zorder=1, **look))
        ax.plot([], [], label=f"{len(lost):,} diverged or non-finite", **look)
    name, shade = _shading(runs)
    sound = [line for line, flag in zip(lines, failed, strict=True) if not flag]
    if sound:
        norm = "log" if spans_decades(shade[~failed]) else "linear"
        shaded = collection(sound, array=shade[~failed], cmap="viridis", norm=norm, linewidth=0.8)
        ax.figure.colorbar(ax.add_collection(shaded), ax=ax, label=name)
    ax.autoscale_view()


def _shading(runs: list[Trace]) -> tuple[str, np.ndarray]:
    """The numeric setting that tells many runs apart: the learning rate, if it varies."""
    names = sorted(runs[0].settings, key=lambda name: (name != "learning_rate", name == "seed"))
    for name in names:
        values = [run.settings.get(name) for run in runs]
        if all(isinstance(v, float | int | np.number) for v in values) and len(set(values)) > 1:
            return axis_name(name), np.array(values, float)
    return "lane", np.arange(len(runs))
