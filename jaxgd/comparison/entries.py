"""Reads what the user wants compared: optimizers, and the first grid of each."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import optax

from jaxgd.analytic import Problem, sharpness
from jaxgd.core.checks.inputs import keywords
from jaxgd.core.vectors import flatten
from jaxgd.problem.optimizers import IN_OPTAX, is_ready
from jaxgd.problem.settings.grid import is_distribution
from jaxgd.solvers.optax_solver import is_sgd, needs_rate

_POINTS = 13
_MOMENTA = {"momentum": 1 - np.geomspace(1, 1e-3, _POINTS)}
_NOISY_MOMENTA = {"momentum": 1 - np.geomspace(1, 0.02, _POINTS)}
_ANY_RATES = np.geomspace(1e-4, 10, _POINTS)
METHODS = {
    "descent": (optax.sgd, {}),
    "heavy_ball": (optax.sgd, _MOMENTA),
    "nesterov": (functools.partial(optax.sgd, nesterov=True), _MOMENTA),
}


class Entry(NamedTuple):
    name: str
    optimizer: Any
    axes: dict[str, Any]


def axis_name(setting: str) -> str:
    """In a sweep, whose cost may have a keyword of the same name."""
    return setting if setting == "learning_rate" else f"optimizer.{setting}"


def read(problem: Problem | None, optimizers: Any, rates: Any) -> list[Entry]:
    single = isinstance(optimizers, str) or is_ready(optimizers)
    if isinstance(optimizers, Mapping):
        named = [(str(name), given) for name, given in optimizers.items()]
    elif isinstance(optimizers, Iterable) and not single:
        named = [(_name(given), given) for given in optimizers]
    else:
        raise TypeError(f"optimizers is a list, or a dict by name, not {optimizers!r:.60}.")
    names = [name for name, _ in named]
    if not names or len(set(names)) < len(names):
        raise ValueError(
            f"Each optimizer needs a name of its own, but these are {names}: pass a dict."
        )
    entries = [_entry(name, given, problem is None) for name, given in named]
    return [_with_rates(entry, problem, rates) for entry in entries]


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)


def _name(given: Any) -> str:
    given = given[0] if _is_pair(given) else given
    if is_ready(given):
        raise ValueError(
            'A ready optimizer has no name: pass a dict, as in {"adam": optax.adam(0.1)}.'
        )
    return str(getattr(getattr(given, "func", given), "__name__", given))


def _entry(name: str, given: Any, is_noisy: bool) -> Entry:
    optimizer, axes = given if _is_pair(given) else (given, {})
    if isinstance(optimizer, str) and optimizer in METHODS:
        optimizer, usual = METHODS[optimizer]
        axes = {**(_NOISY_MOMENTA if usual and is_noisy else usual), **axes}
    optimizer = IN_OPTAX.get(optimizer, optimizer) if isinstance(optimizer, str) else optimizer
    if not (is_ready(optimizer) or callable(optimizer)):
        raise TypeError(
            f"{optimizer!r:.60} is not an optimizer. Pass one of {list(METHODS)}, a function such "
            "as optax.adam, a ready transformation, or a pair of a function and a dict of axes."
        )
    offered = keywords(optimizer, 0) if callable(optimizer) else {}
    if unknown := axes.keys() - offered.keys():
        raise ValueError(
            f"{name} has no setting {unknown.pop()!r} to tune: it has {list(offered)}."
        )
    return Entry(name, optimizer, dict(axes))


def _with_rates(entry: Entry, problem: Problem | None, rates: Any) -> Entry:
    """Adds the learning rate as an axis, if the optimizer needs one."""
    if not needs_rate(entry.optimizer) or "learning_rate" in entry.axes:
        return entry
    if rates is None:
        rates = _ANY_RATES if problem is None else _usual_rates(problem, is_sgd(entry.optimizer))
    rates = rates if is_distribution(rates) else np.atleast_1d(rates)
    return entry._replace(axes={"learning_rate": rates, **entry.axes})


def _usual_rates(problem: Problem, sgd: bool) -> np.ndarray:
    """A rate for SGD is an inverse curvature. For an optimizer like Adam it is a length."""
    if problem.exact is not None:
        top = problem.exact.eigenvalues[-1]
    else:
        top = abs(float(sharpness(problem.cost, problem.start, *problem.data)))
    scales = [1 / top] if 0 < top < np.inf else []
    if not (sgd and scales):
        way = flatten(problem.minimizer, np) - flatten(problem.start, np)
        scales.append(float(abs(way).max()) / 10)
    return np.geomspace(min(scales) / 100, max(scales) * 10, _POINTS)
