"""Says which exact theory covers a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgd.results.fit import Fit
from jaxgd.results.sweep import Sweep

SGD = "learning_rate", "momentum", "nesterov"


def drawn_size(past: Mapping[str, Any]) -> Any:
    """The size of batches that were drawn with replacement: 0 for all the rows, -1 if shuffled."""
    return np.where(past["replace"], past["batch_size"], -1) if "replace" in past else 0


def drawn_sizes(runs: Sweep | Fit) -> Any:
    if isinstance(runs, Fit):
        return int(drawn_size(runs.past))
    return runs.column(lambda outcome: drawn_size(outcome.past) + 0 * outcome.steps)


def settings_of(runs: Sweep, lanes: np.ndarray, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of the theory, other than the rate, which these lanes must share."""
    columns = {name: runs.settings[name] for name in SGD[1:] if name in runs.settings}
    columns["batch_size"] = drawn_sizes(runs)
    for name, column in columns.items():
        if len(set(column[lanes].clip(0) if name == "batch_size" else column[lanes])) > 1:
            raise ValueError(
                f"Each {name} has its own limit: pass by={name!r}, leave out exact, or use "
                "plot.grid."
            )
    settings = {name: column[lanes[0]] for name, column in columns.items()} | dict(given)
    return {name: v for name, v in settings.items() if name != "batch_size" or v > 0}
