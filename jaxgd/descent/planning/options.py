"""The options that `minimize` and `sweep` share, and their checks."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax
from jax.core import Tracer

from jaxgd.descent.stepping.schedule import MOST_STEPS


@dataclass(frozen=True)
class Options:
    """`minimize` explains each."""

    optimizer: Any = optax.sgd
    learning_rate: Any = None
    steps: int | None = None
    epochs: int | None = None
    tol: float | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    replace: bool = False
    seed: Any = None
    has_aux: bool = False
    record: Mapping[str, Callable[[Any], Any]] | None = None
    history: bool | Iterable[int] = True
    score: Callable[[Any], Any] | None = None
    patience: int | None = None
    project: Callable[[Any], Any] | None = None
    l1: Any = None
    fast: bool = True

    def __post_init__(self) -> None:
        least = {"steps": 0, "epochs": 0, "max_steps": 0, "batch_size": 1, "patience": 1}
        for name, low in least.items():
            _check_count(name, getattr(self, name), low)
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs both set the length of the run: pass one of them.")
        if self.fixed_length and (self.tol is not None or self.max_steps is not None):
            raise ValueError(
                "tol and max_steps are for a run that goes on until it converges, but steps or "
                "epochs sets an exact length. To cap such a run, pass max_steps in place of steps."
            )
        if self.tol is not None and not (isinstance(self.tol, numbers.Real) and 0 < self.tol < 1):
            raise ValueError(f"tol is a relative distance between 0 and 1, not {self.tol!r}.")
        if self.patience is not None and (self.score is None or not self.fixed_length):
            raise ValueError(
                "Early stopping needs score=, a function of the parameters to watch, and steps= or "
                "epochs= as the most to take."
            )
        if self.replace and self.batch_size is None:
            raise ValueError("replace=True says how minibatches are drawn: pass batch_size too.")
        if self.record is not None and not isinstance(self.record, Mapping):
            raise TypeError('record maps names to functions of the parameters: {"norm": function}.')

    @property
    def fixed_length(self) -> bool:
        return self.steps is not None or self.epochs is not None


def _check_count(name: str, value: Any, least: int) -> None:
    if value is None:
        return
    if isinstance(value, Tracer):
        raise TypeError(f"{name} cannot be traced: make it a static argument of jax.jit.")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not least <= int(value) <= MOST_STEPS:
        raise ValueError(f"{name} must be from {least} to {MOST_STEPS:,}, not {value}.")


def check_numbers(name: str, values: Any, zero: bool = False) -> None:
    """Refuses values that are not finite and positive, or `zero`. Tracers cannot be checked."""
    if isinstance(values, Tracer):
        return
    array = np.asarray(values)
    if array.dtype.kind not in "iuf" and not jax.numpy.issubdtype(array.dtype, np.floating):
        raise TypeError(f"{name} must be a number, not {values!r:.60}.")
    good = (array >= 0 if zero else array > 0) & (array < math.inf)
    if not good.all():
        wanted = "zero or more" if zero else "positive"
        raise ValueError(f"{name} must be finite and {wanted}, not {array[~good].flat[0]}.")


def check_seeds(seeds: Any) -> None:
    if isinstance(seeds, Tracer) and seeds.dtype.kind in "iu":
        return
    keyed = isinstance(seeds, jax.Array) and not jax.numpy.issubdtype(seeds.dtype, np.integer)
    array = np.asarray(None if keyed else seeds)
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**32:
        raise ValueError(f"A seed must be an integer from 0 to 2**32 - 1, not {seeds!r:.60}.")
