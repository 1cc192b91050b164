"""Compiled gradient descent, learning-rate sweeps and closed-form ridge regression on JAX."""

from jaxgd import analytic, costs, linalg
from jaxgd.core.linear import Linear
from jaxgd.descent.minimize import minimize
from jaxgd.descent.results import ConvergenceError, Fit, History, Interrupted
from jaxgd.descent.status import Status
from jaxgd.sweeps.results import Sweep
from jaxgd.sweeps.sweep import sweep

__all__ = [
    "ConvergenceError",
    "Fit",
    "History",
    "Interrupted",
    "Linear",
    "Status",
    "Sweep",
    "analytic",
    "costs",
    "linalg",
    "minimize",
    "sweep",
]
