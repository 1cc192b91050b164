"""Checks the arguments of the exact theory, and makes them arrays with an entry for each lane."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_MOST_SCHEDULED_STEPS = 10**6


def numbers(name: str, values: Any, wanted: str, valid: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number or an array of them, not {values!r:.60}.")
    array = array.astype(float)
    if not valid(array).all():
        raise ValueError(f"{name} must be {wanted}, not {array[~valid(array)][0]:g}.")
    return array


def counts(name: str, values: Any, least: int = 0) -> np.ndarray:
    wanted = "a whole number from 1" if least else "whole numbers, zero or more"
    return numbers(name, values, wanted, lambda n: (n >= least) & (n < np.inf) & (n == np.floor(n)))


def rates(values: Any) -> np.ndarray:
    return numbers("learning_rate", values, "finite and positive", lambda x: (x > 0) & (x < np.inf))


def momenta(values: Any) -> np.ndarray:
    values = 0 if values is None else values
    return numbers("momentum", values, "from 0 to 1", lambda x: (x >= 0) & (x <= 1))


def together(**arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    try:
        return np.broadcast_arrays(*arrays.values())
    except ValueError:
        *names, last = arrays
        *shapes, shape = (str(array.shape) for array in arrays.values())
        raise ValueError(
            f"{', '.join(names)} and {last} have shapes {', '.join(shapes)} and {shape}, which do "
            "not broadcast. For a grid, pass rates[:, None]."
        ) from None


def scheduled(schedule: Callable[[Any], Any], steps: int) -> np.ndarray:
    """The rates of the first `steps`, as a run computes them."""
    if steps > _MOST_SCHEDULED_STEPS:
        raise ValueError(
            f"A schedule is followed step by step, for at most {_MOST_SCHEDULED_STEPS:,} steps, "
            f"not {steps:,}. A constant rate has no limit."
        )
    found = jax.vmap(lambda step: jnp.asarray(schedule(step)))(jnp.arange(steps, dtype=jnp.int32))
    if found.ndim != 1:
        raise ValueError("The schedule must give one number for each step.")
    return numbers("The schedule's rates", found, "finite", np.isfinite)
