"""A progress bar that appears only for a long run, on a terminal or in a notebook."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxgd.core.tuning import tuning

Reporter = Callable[[float, str], None]
"""Takes the share of the work that is done, and a few words on it."""


@contextlib.contextmanager
def progress(wanted: bool) -> Iterator[Reporter]:
    watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    bar: Any = None
    first_report = None  # the clock starts there, so that compiling does not make a run long

    def report(share: float, words: str) -> None:
        nonlocal bar, first_report
        first_report = first_report or time.monotonic()
        if bar is None and share < 1 and time.monotonic() - first_report >= tuning().quiet_seconds:
            from tqdm import tqdm

            layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
            bar = tqdm(total=1, initial=share, bar_format=layout, leave=False)
        if bar is not None:
            bar.set_postfix_str(words, refresh=False)
            bar.update(min(share, 1) - bar.n)

    try:
        yield report if wanted and watched and jax.process_index() == 0 else lambda *_: None
    finally:
        if bar is not None:
            bar.close()
