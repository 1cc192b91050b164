"""Sees a job through: takes it up where it stopped, and saves it now and then and on a signal."""

import contextlib
import numbers
import signal
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

import jax
import optax

from jaxgd.descent.checkpoints.folder import Folder, Record
from jaxgd.descent.checkpoints.identity import Identity, differences
from jaxgd.descent.checkpoints.records import OR_CONTINUE
from jaxgd.descent.runtime.hosts import Team

_DEFAULT_SECONDS, _DEFAULT_SHARE = 60.0, 0.01

Work = TypeVar("Work")


class Job(Protocol[Work]):
    """A single run or a sweep."""

    def identity(self) -> Identity: ...

    def run(self, pause: Callable[[], None]) -> None:
        """Runs to the end, and calls `pause` wherever `progress` would hold all that it knows."""

    def work(self, evaluate: bool = True) -> Work:
        """The result if the run were to stop here. `conclude` explains `evaluate`."""
        ...

    def stored(self, work: Work) -> Record:
        """The result in the form that every later release reads."""
        ...

    def progress(self, final: Work | None) -> Any:
        """What else it takes to go on without changing a bit. `final` comes with the last save."""

    def resume(self, record: Record) -> None: ...


def carry_out(job: Job[Work], team: Team, checkpoint: Any, every: Any) -> tuple[Work, bool]:
    """The job's work, and whether Ctrl-C cut it short."""
    _check_interval(checkpoint, every)
    if checkpoint is None and not team.together:
        try:
            job.run(lambda: None)
        except KeyboardInterrupt:
            return job.work(), True
        return job.work(), False
    with contextlib.ExitStack() as scope:
        return _Keeper(job, team, every).carry_out(checkpoint, scope)


class _Keeper(Generic[Work]):
    """Every process takes the same branches here, or one would wait for another forever."""

    def __init__(self, job: Job[Work], team: Team, every: float | None) -> None:
        self.job, self.team, self.every = job, team, every
        self.identity = job.identity()
        self.folder: Folder | None = None
        self.due = monotonic() + (_DEFAULT_SECONDS if every is None else every)
        self.signals = _Signals()
        self.heeding = False  # a signal is being delivered, with all processes in step

    def carry_out(self, checkpoint: Any, scope: contextlib.ExitStack) -> tuple[Work, bool]:
        self._check_team()
        if checkpoint is not None and self._resume(checkpoint, scope):
            return self.job.work(), False
        try:
            with self.signals.deferred(signal.SIGINT, *[signal.SIGTERM] * bool(self.folder)):
                self.job.run(self._pause)
                self._save(work := self.job.work())
                self._heed(self.team.most(self.signals.caught)[0])
        except KeyboardInterrupt:
            if not self.heeding:  # a second Ctrl-C, which waits for nothing
                raise
            return self.job.work(), True
        return work, False

    def _check_team(self) -> None:
        for tier in self.identity:
            if names := [name for name, digest in tier.items() if not self.team.agrees(digest)]:
                raise ValueError(
                    f"The processes differ in their {', '.join(names)}, but they share one run. "
                    "Make the same call in each, with any random data seeded. For a sweep of "
                    "each process's own, pass devices=jax.local_devices()."
                )

    def _resume(self, checkpoint: Any, scope: contextlib.ExitStack) -> bool:
        """Says whether the run had finished."""
        stored = None
        with self.team.jointly():
            folder = self.folder = Folder(checkpoint)
            if self.team.leads:
                scope.enter_context(folder.locked())
                stored, faults = folder.newest()
                if stored:
                    self._check_identity(folder, stored.record)
                folder.tidy(faults)
        with self.team.jointly():
            stored = stored if self.team.leads else folder.newest()[0]
        if not self.team.agrees(stored.checksum if stored else "0" * 64):
            raise RuntimeError(
                f"The processes see different checkpoints in {folder.path}: put the folder on a "
                "file system that all of them share."
            )
        if stored:
            self.job.resume(stored.record)
        return bool(stored and stored.record["finished"])

    def _check_identity(self, folder: Folder, record: Record) -> None:
        if not (names := differences(record["identity"], self.identity)):
            return
        old, new = record["versions"], _versions()
        upgrades = ", ".join(f"{name} {old[name]}" for name in old if old[name] != new.get(name))
        hint = f" It was written with {upgrades}, which may trace the same code differently."
        raise ValueError(
            f"{folder.path} holds a run that differs from this call in its {', '.join(names)}."
            f"{hint * bool(upgrades)} Repeat that run's call, or give another folder. {OR_CONTINUE}"
        )

    def _pause(self) -> None:
        due = self.folder is not None and monotonic() >= self.due
        due, caught = self.team.most(due, self.signals.caught)
        if due or caught:
            self._save(None)
            self._heed(caught)

    def _save(self, final: Work | None) -> None:
        if self.folder is None:
            return
        # A pass over all the data can take as long as a third of an epoch: too long for each save.
        began, work = monotonic(), self.job.work(evaluate=False) if final is None else final
        record = {
            "versions": _versions(),
            "identity": self.identity,
            "finished": final is not None,
            "result": self.job.stored(work),
            "progress": self.job.progress(final),
        }
        with self.team.jointly():
            if self.team.leads:
                self.folder.save(record)
        now = monotonic()
        usual = max(_DEFAULT_SECONDS, (now - began) / _DEFAULT_SHARE)
        self.due = now + (usual if self.every is None else self.every)

    def _heed(self, caught: float) -> None:
        if caught:
            self.heeding = True
            self.signals.deliver(int(caught))
            self.heeding = False


class _Signals:
    """Holds back Ctrl-C and a scheduler's SIGTERM until the work is safe."""

    def __init__(self) -> None:
        self.caught = 0
        self.handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def deferred(self, *wanted: int) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            heeded = [s for s in wanted if signal.getsignal(s) not in (None, signal.SIG_IGN)]
            self.handlers = {number: signal.signal(number, self._note) for number in heeded}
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


def _check_interval(checkpoint: Any, every: Any) -> None:
    if every is None:
        return
    if checkpoint is None:
        raise ValueError('checkpoint_every says how often to save: pass checkpoint="folder" too.')
    if isinstance(every, bool) or not isinstance(every, numbers.Real) or not float(every) >= 0:
        raise ValueError(f"checkpoint_every is a number of seconds, not {every!r:.60}.")


def _versions() -> dict[str, str]:
    return {"jax": jax.__version__, "optax": optax.__version__}
