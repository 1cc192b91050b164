"""The options that `minimize` and `sweep` share, and their checks."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from jaxgd.problem.optimizers import resolved

MOST_STEPS = 2**30
_DEFAULT_MAX_STEPS, _DEFAULT_SECOND_ORDER_STEPS = 100_000, 5_000


@dataclasses.dataclass(frozen=True)
class Options:
    """Options:
    optimizer: An optax transformation, a function that makes one, or a name: "gauss_newton",
        "newton", "newton_cg", "lbfgs", "sgd", "momentum", "nesterov", "adam", "adagrad" or
        "rmsprop". By default jaxgd chooses a solver, as "auto" does. With `learning_rate`, `steps`,
        `epochs`, `batch_size` or `patience` it is "sgd". A run that is continued keeps its own.
    learning_rate: For an optimizer function: a number, a schedule, or "auto", which follows
        the curvature. It is 0.01 if the function needs one.
    steps: Take exactly this many steps. By default, the run goes on until it converges.
    epochs: Or pass over the data this many times.
    tol: The relative distance to a minimum that counts as converged: by default 1e-4 in
        float32, and 1e-6 in float64.
    max_steps: The most steps that a run to convergence may take: by default 100,000, or 5,000
        for a second-order solver.
    batch_size: Step on this many rows, cut from one shuffled epoch after another.
    replace: Draw each batch independently, with replacement.
    seed: Drives a start function, the batches and `key`. By default 0.
    model_state: What a model keeps beside its parameters, such as the statistics of batch
        normalisation: a pytree, or a function from a key to one. The cost takes `model_state`, and
        returns `(cost, model_state)`, or with `has_aux` `(cost, (model_state, metrics))`.
    has_aux: The cost returns `(cost, metrics)`, and the history keeps the metrics.
    record: Functions of the parameters, by name, whose values the history keeps.
    history: The steps that the history keeps. True is every step at first, and then ever
        fewer. False is none.
    callback: Gets a `Report` for each step that the history keeps, while the run goes on. It
        ends the run by returning True.
    score: A function of the parameters that is lower for better ones, as a validation loss is.
    patience: Stop once `score` has not improved for this many steps, and return the best
        parameters seen.
    bounds: `(low, high)`, each a number or a pytree like the start. Equal bounds fix a parameter.
    project: Maps parameters to the nearest allowed ones, after each step.
    l1: Adds `l1 * sum(abs(params))` to the cost, by proximal steps that give exact zeros.
        A number, or a pytree of weights for the leaves.
    fast: False turns every fast path off.
    progress: False hides the bar that a long run shows on a terminal or in a notebook.
    checkpoint: A folder to save the run in. The same call again resumes it.
    checkpoint_every: The seconds between saves. By default 60, or more if saving would
        otherwise take over 1% of the time.
    """

    optimizer: Any = None
    learning_rate: Any = None
    steps: int | None = None
    epochs: int | None = None
    tol: float | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    replace: bool = False
    seed: Any = None
    model_state: Any = None
    has_aux: bool = False
    record: Mapping[str, Callable[[Any], Any]] | None = None
    history: bool | Iterable[int] = True
    callback: Callable[[Any], Any] | None = None
    score: Callable[[Any], Any] | None = None
    patience: int | None = None
    bounds: tuple[Any, Any] | None = None
    project: Callable[[Any], Any] | None = None
    l1: Any = None
    fast: bool = True
    progress: bool = True
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "optimizer", resolved(self.optimizer))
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
        if not isinstance(self.history, bool | Iterable):
            raise TypeError(
                "history is True, False, or the steps to keep, as in range(0, 1001, 50)."
            )
        _check_callback(self.callback, self.history)
        _check_bounds(self.bounds, self.project)
        _check_interval(self.checkpoint, self.checkpoint_every)

    @property
    def fixed_length(self) -> bool:
        return self.steps is not None or self.epochs is not None

    @property
    def is_second_order(self) -> bool:
        return isinstance(self.optimizer, str)  # the other names have been resolved

    def length(self, rows: int) -> int:
        """The most steps that a run on this many rows takes."""
        if self.epochs is not None and self.batch_size is not None:
            return -(-int(self.epochs) * rows // int(self.batch_size))
        usual = _DEFAULT_SECOND_ORDER_STEPS if self.is_second_order else _DEFAULT_MAX_STEPS
        given = self.steps, self.epochs, self.max_steps, usual
        return int(next(length for length in given if length is not None))


def _check_callback(callback: Any, history: Any) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"callback is a function of one report, not {callback!r:.60}.")
    if callback is not None and history is False:
        raise ValueError(
            "callback runs at the steps that the history keeps, and this run keeps none. Name "
            "them, as in history=range(0, 1001, 50)."
        )


def _check_bounds(bounds: Any, project: Any) -> None:
    if bounds is None:
        return
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise TypeError(
            f"bounds is a pair (low, high), each a number or shaped like the start, not "
            f"{bounds!r:.60}."
        )
    if project is not None:
        raise ValueError(
            "One projection after another need not give the nearest point of both sets. Leave out "
            "bounds, and make project keep to them too."
        )


def _check_interval(checkpoint: Any, every: Any) -> None:
    if every is None:
        return
    if checkpoint is None:
        raise ValueError('checkpoint_every says how often to save: pass checkpoint="folder" too.')
    if isinstance(every, bool) or not isinstance(every, numbers.Real) or not float(every) >= 0:
        raise ValueError(f"checkpoint_every is a number of seconds, not {every!r:.60}.")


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
