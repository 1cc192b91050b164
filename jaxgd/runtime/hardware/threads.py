"""Runs compiled loops on several cores. XLA shares out only large operations, one at a time."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax


@contextlib.contextmanager
def side_by_side(threads: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yields a `map` whose calls run on this many threads, under the caller's settings."""
    if threads == 1:
        yield map
        return
    pool = ThreadPoolExecutor(threads, "jaxgd")
    try:
        yield lambda function, *columns: pool.map(under_callers_settings(function), *columns)
    finally:
        pool.shutdown(cancel_futures=True)


def under_callers_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """For another thread. What `with jax.enable_x64(True)` and its like set holds in one only."""
    settings = dict(jax.config.values)
    context = contextvars.copy_context()  # which holds the tuning and NumPy's error state

    def call(*args: Any) -> Any:
        with contextlib.ExitStack() as scope:
            for name, value in jax.config.values.items():
                setter = getattr(jax, name.removeprefix("jax_"), None)
                if setter is not None and value != settings.get(name, value):
                    scope.enter_context(setter(settings[name]))
            return context.copy().run(function, *args)

    return call
