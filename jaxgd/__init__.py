"""Compiled gradient descent, learning-rate sweeps and closed-form ridge regression on JAX."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxgd import analytic, costs, linalg, plot
    from jaxgd.compare import Comparison, compare
    from jaxgd.core.linear import Linear
    from jaxgd.descent.checkpoints.folder import CheckpointWarning
    from jaxgd.descent.minimize import minimize
    from jaxgd.descent.results import ConvergenceError, Fit, History, Interrupted
    from jaxgd.descent.status import Status
    from jaxgd.sweeps.results import Sweep
    from jaxgd.sweeps.stored import load
    from jaxgd.sweeps.sweep import sweep

# Each name is imported when it is first used, so that `jaxgd --help` does not wait for JAX.
# A new one goes in three places: above, here and in `__all__`.
_MODULES = ("analytic", "costs", "linalg", "plot", "sklearn")
_HOMES = {
    "CheckpointWarning": "descent.checkpoints.folder",
    "Comparison": "compare",
    "ConvergenceError": "descent.results",
    "Fit": "descent.results",
    "History": "descent.results",
    "Interrupted": "descent.results",
    "Linear": "core.linear",
    "Status": "descent.status",
    "Sweep": "sweeps.results",
    "compare": "compare",
    "load": "sweeps.stored",
    "minimize": "descent.minimize",
    "sweep": "sweeps.sweep",
}

__all__ = [
    "CheckpointWarning",
    "Comparison",
    "ConvergenceError",
    "Fit",
    "History",
    "Interrupted",
    "Linear",
    "Status",
    "Sweep",
    "analytic",
    "compare",
    "costs",
    "linalg",
    "load",
    "minimize",
    "plot",
    "sweep",
]


class _LazyPackage(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"jaxgd.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxgd' has no attribute {name!r}", name=name, obj=self)
        value = getattr(importlib.import_module(f"jaxgd.{_HOMES[name]}"), name)
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a module must not put it in the place of the function that shares its name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _LazyPackage
