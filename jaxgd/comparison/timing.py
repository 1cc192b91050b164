"""Times a tuned optimizer."""

import functools
import time
from typing import Any

import jax

from jaxgd.api.minimize import minimize


def seconds(arguments: Any, optimizer: Any, settings: Any, steps: int, **options: Any) -> float:
    """Of a compiled run with no fast path. `arguments` are the cost, the start and the data."""
    optimizer = functools.partial(optimizer, **settings) if settings else optimizer
    options |= {"history": False, "check": False, "progress": False, "fast": False}

    def once() -> float:
        began = time.perf_counter()
        fit = minimize(*arguments, optimizer=optimizer, steps=steps, **options)
        jax.block_until_ready(fit.params)
        return time.perf_counter() - began

    return min(once() for _ in range(3))  # the first compiles
