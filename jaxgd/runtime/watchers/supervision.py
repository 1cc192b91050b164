"""Takes a run to its end, and lets each watcher see it after every chunk."""

import collections
import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

from jaxgd.problem.call import Call
from jaxgd.runtime.hardware.processes import Processes
from jaxgd.runtime.run import Run
from jaxgd.runtime.watchers.progress import progress
from jaxgd.runtime.watchers.signals import Signals


def supervise(run: Run, call: Call, processes: Processes, about: Callable[[], Any]) -> bool:
    """Says whether the run ended, or else Ctrl-C stopped it. `about` is part of its identity."""
    options = call.options
    with progress(options.progress) as report, contextlib.ExitStack() as scope:
        chunks = (report(*news) for news in run)
        if options.checkpoint is None and not processes.together:
            with contextlib.suppress(KeyboardInterrupt):
                collections.deque(chunks, maxlen=0)
                return True
            return False
        from jaxgd.runtime.watchers.identity import agreed_identity

        shared, saver = about(), None
        identity = agreed_identity(run.plans, shared, processes)
        if options.checkpoint is not None:
            from jaxgd.runtime.watchers.checkpoints import Checkpointer

            saver = Checkpointer(
                run, processes, identity, options.checkpoint_every, call.conventions
            )
            if saver.resume(options.checkpoint, shared, scope):
                return True
        return _with_signals_deferred(run, chunks, processes, saver)


def _with_signals_deferred(
    run: Run, chunks: Iterator[None], processes: Processes, saver: Any
) -> bool:
    """Stops only between chunks, after any save, and with all processes in step."""
    signals = Signals()

    def goes_on(finished: bool) -> bool:
        due, caught = processes.most(finished or bool(saver and saver.is_due), signals.caught)
        if saver and (due or caught):
            saver.save(finished and run.is_finished)
            (caught,) = processes.most(signals.caught) if finished else (caught,)
        try:
            if caught:
                signals.deliver(int(caught))
        except KeyboardInterrupt:
            return False
        return True

    with signals.deferred(signal.SIGINT, *[signal.SIGTERM] * bool(saver)):
        return all(goes_on(finished=False) for _ in chunks) and goes_on(finished=True)
