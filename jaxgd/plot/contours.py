"""Paths over the contours of a cost of two parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgd.core.checks.inputs import bound
from jaxgd.core.precision import accurate_products
from jaxgd.core.vectors import map_rows, unflatten
from jaxgd.plot import style
from jaxgd.plot.style import Runs
from jaxgd.results.sweep import Sweep

_POINTS, _LEVELS, _MOST_PATHS = 160, 14, 24


def paths(cost: Callable[..., Any], runs: Runs, *data: Any, ax: Any = None) -> Any:
    """Each run's path over the contours of `cost(params, *data)`, which has two parameters.

    The runs must have kept their parameters, with `record={"params": lambda params: params}`.
    Of a large sweep, evenly spaced lanes are drawn.
    """
    traces = style.traces(runs)
    count, traces = len(traces), traces[:: -(-len(traces) // _MOST_PATHS)]
    fit = next(iter(runs.values())) if isinstance(runs, Mapping) else runs
    fit = fit[0] if isinstance(fit, Sweep) else fit
    keys, names = _coordinates(fit.params)
    if any(key not in trace.values for key in keys for trace in traces):
        raise ValueError(
            'The path was not kept: run with record={"params": lambda params: params}.'
        )
    lines = [
        np.column_stack([t.values[key].reshape(len(t.step), -1) for key in keys]) for t in traces
    ]
    low, high = _frame(lines, [trace.failed for trace in traces])
    ax = style.axes(ax)
    _contours(ax, *bound(cost, data), fit.params, low, high)
    style.draw_lines(ax, traces, [_until_outside(line, low, high) for line in lines], marks=100)
    starts = np.unique([line[0] for line in lines], axis=0)
    ax.plot(*starts.T, "o", color="white", mec="black", label="start")
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), xlabel=names[0], ylabel=names[1])
    style.legend(ax, title=f"{len(traces)} of {count:,} lanes" if len(traces) < count else None)
    return ax


def _coordinates(params: Any) -> tuple[list[str], list[str]]:
    """The history's name for each leaf, and a label for each of the two parameters."""
    keys, names = [], []
    for path, leaf in jax.tree.leaves_with_path({"params": params}):
        keys.append(jax.tree_util.keystr(path, simple=True, separator="."))
        name = f"params{jax.tree_util.keystr(path[1:])}"
        names += [name + (str(list(i)) if i else "") for i in np.ndindex(leaf.shape)][:3]
    if len(names) != 2:
        count = sum(leaf.size for leaf in jax.tree.leaves(params))
        raise ValueError(f"Contours need a cost of two parameters, but this has {count:,}.")
    return keys, [style.text(name) for name in names]


def _frame(lines: list[np.ndarray], failed: list[bool]) -> tuple[np.ndarray, np.ndarray]:
    """The corners of a box around the paths. Of one that failed, only the start must be inside."""
    first = 4 if all(failed) else 1
    inside = [line[:first] if f else line for line, f in zip(lines, failed, strict=True)]
    points = np.concatenate(inside)
    points = points[np.isfinite(points).all(1)]
    span = np.ptp(points, axis=0)
    margin = 0.25 * np.where(span > 0, span, span.max() or 1)
    return points.min(0) - margin, points.max(0) + margin


def _until_outside(line: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A diverging path would cross the frame again and again, and hide the others."""
    outside = np.flatnonzero(((line < low) | (line > high)).any(1))
    return line[: outside[0] + 1] if len(outside) else line


def _contours(ax: Any, cost: Any, data: Any, like: Any, low: Any, high: Any) -> None:
    xs, ys = np.linspace(low, high, _POINTS).T
    points = np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)
    each = 8 * sum(leaf.size for leaf in jax.tree.leaves(data))

    @jax.jit
    def heights(points: Any, data: Any) -> jax.Array:
        return map_rows(lambda w: cost(unflatten(w, like), *data), points, each)

    with accurate_products():
        z = np.asarray(heights(points, data), float).reshape(_POINTS, _POINTS)
    if not np.isfinite(z).any():
        return
    # Quantiles spread the lines over the frame, however steep the cost is.
    levels = np.unique(np.quantile(z[np.isfinite(z)], np.linspace(0.06, 0.98, _LEVELS) ** 2))
    ax.contour(xs, ys, z, levels, colors=style.GREY, linewidths=0.5, linestyles="solid", zorder=0)
