# ruff: noqa: F401
"""Compiled gradient descent, learning-rate sweeps and closed-form ridge regression on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxgd import analytic, costs, linalg, plot
    from jaxgd.api.load import load
    from jaxgd.api.minimize import minimize
    from jaxgd.api.sweep import sweep
    from jaxgd.checkpoint.folder import CheckpointWarning
    from jaxgd.comparison import Comparison, compare
    from jaxgd.core.linear import Linear
    from jaxgd.problem.data.streams import stream
    from jaxgd.problem.each import each
    from jaxgd.results.fit import ConvergenceError, Fit, Interrupted, RunError
    from jaxgd.results.history import History
    from jaxgd.results.report import Report
    from jaxgd.results.sweep import Sweep
    from jaxgd.search.sampling import sample
    from jaxgd.search.tune import tune
    from jaxgd.verdicts.status import Status

__version__ = "0.2.0"

# Each name is imported when it is first used, so that `jaxgd --help` does not wait for JAX.
# A new one goes in above too, for type checkers.
_MODULES = ("analytic", "costs", "linalg", "plot", "sklearn")
_HOMES = {
    "CheckpointWarning": "checkpoint.folder",
    "Comparison": "comparison",
    "ConvergenceError": "results.fit",
    "Fit": "results.fit",
    "History": "results.history",
    "Interrupted": "results.fit",
    "Linear": "core.linear",
    "Report": "results.report",
    "RunError": "results.fit",
    "Status": "verdicts.status",
    "Sweep": "results.sweep",
    "compare": "comparison",
    "each": "problem.each",
    "load": "api.load",
    "minimize": "api.minimize",
    "sample": "search.sampling",
    "stream": "problem.data.streams",
    "sweep": "api.sweep",
    "tune": "search.tune",
}

__all__ = sorted([*_HOMES, *_MODULES[:-1]])  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxgd.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxgd' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jaxgd.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
