"""Holds back Ctrl-C and a scheduler's SIGTERM until the work is safe."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Signals:
    def __init__(self) -> None:
        self.caught = 0
        self.handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def deferred(self, *wanted: int) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            handled = [s for s in wanted if signal.getsignal(s) not in (None, signal.SIG_IGN)]
            self.handlers = {number: signal.signal(number, self._note) for number in handled}
        try:
            yield
        finally:
            for number, handler in self.handlers.items():
                signal.signal(number, handler)

    def deliver(self, number: int) -> None:
        """Does what the signal would have done. If the user's handler returns, the run goes on."""
        self.caught = 0
        if number not in self.handlers:  # it came to another process
            raise KeyboardInterrupt
        signal.signal(number, self.handlers[number])
        signal.raise_signal(number)
        signal.signal(number, self._note)

    def _note(self, number: int, _: Any) -> None:
        if number == self.caught == signal.SIGINT:
            self.deliver(number)
        else:
            self.caught = max(number, self.caught)
