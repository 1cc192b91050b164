"""The plot of a comparison."""

from typing import Any

import numpy as np

from jaxgd.comparison import Comparison
from jaxgd.plot import style


def comparison(result: Comparison, *, ax: Any = None) -> Any:
    """Each tuned optimizer's error against the step, with the best slope that theory allows it."""
    if not isinstance(result, Comparison):
        raise TypeError(f"This plot takes the result of jaxgd.compare, not {result!r:.60}.")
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
    ax.set(xlim=(0, None), xlabel="step", ylabel="distance to the minimizer, relative")
    style.legend(ax)
    return ax
