"""A folder of numbered checkpoints. Orbax writes each, and renames it into place when it is whole.

A record is JSON with NumPy arrays among its values. The arrays are the checkpoint's tree, and the
rest is its custom metadata.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.checkpoint import format_1, format_2, format_3
from jaxgd.checkpoint.records import Record
from jaxgd.core.extras import require

FORMAT = 4
_WHOLE = re.compile(r"jaxgd-checkpoint-(\d{6,})")
_PARTIAL = re.compile(_WHOLE.pattern + r"\.orbax-checkpoint-tmp(-\d+)?")
_ANY = re.compile(_WHOLE.pattern + r"(\..*)?")
_UNUSABLE = re.compile(r"\\|\.__lock(/|\0|$)")


class CheckpointWarning(UserWarning):
    """A checkpoint could not be written or read, so a kill costs, or has cost, some more work."""


class Stored(NamedTuple):
    path: Path
    record: Record  # in the present format
    checksum: str
    format: int  # in which it was written


@contextlib.contextmanager
def _logging_left_alone() -> Iterator[None]:
    """Orbax logs through absl, which configures the root logger if it finds no handler there."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


class Folder:
    """Touches only the entries that it names, so other files may lie beside them."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"A checkpoint is the path of a folder, not {path!r:.60}.")
        if re.match(r"\w{2,}:/", str(path)):
            raise ValueError(f"{path} is a URL, which cannot be locked: give a mounted folder.")
        self.path = Path(path).expanduser().absolute()
        if _UNUSABLE.search(f"{self.path}\0{self.path.resolve()}"):
            raise ValueError(
                f"A checkpoint cannot be kept in {self.path}, because TensorStore takes no path "
                'with a backslash, or with a name that ends in ".__lock": choose another folder.'
            )
        with _logging_left_alone():
            self.orbax = require("orbax.checkpoint", "checkpoint")
        self.last_good: Path | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its holder dies, so a kill never leaves one behind."""
        import fcntl

        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / "jaxgd.lock", "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RuntimeError(
                    f"Another run is writing to {self.path}. Wait for it to end, or give this "
                    "run a folder of its own."
                ) from None
            yield

    def newest(self) -> tuple[Stored | None, dict[Path, str]]:
        """The newest checkpoint that is sound, and what is wrong with each newer one."""
        faults: dict[Path, str] = {}
        for path in reversed(self._entries(_WHOLE)):
            try:
                stored = self._read(path)
            except (PermissionError, _NewerFormatError):
                raise
            except Exception as error:  # orbax has no one type for a broken file
                faults[path] = _brief(error)
            else:
                self.last_good = path
                return stored, faults
        return None, faults

    def tidy(self, faults: dict[Path, str]) -> None:
        """Clears away what a kill left, sets aside what is damaged, and says so."""
        onward = f"goes on from {self.last_good.name}" if self.last_good else "starts afresh"
        for path in self._entries(_PARTIAL):
            shutil.rmtree(path, ignore_errors=True)
            warn(f"The last save in {self.path} was cut short, so the run {onward}.")
        for path, fault in faults.items():
            kept = path.rename(path.with_suffix(".damaged"))
            warn(f"A checkpoint is damaged ({fault}), so the run {onward}. It is kept as {kept}.")

    @_logging_left_alone()
    def save(self, record: Record) -> None:
        """Keeps the last good checkpoint beside the new one. A failure does not end the run."""
        arrays: dict[str, np.ndarray] = {}
        text = json.dumps(_without_arrays(record, arrays))
        about = {"format": FORMAT, "record": text, "checksum": _checksum(text, arrays)}
        try:
            numbers = [_number(path) for path in self._entries(_ANY)]
            path = self.path / f"jaxgd-checkpoint-{max(numbers, default=0) + 1:06}"
            self._checkpointer().save(path, arrays, custom_metadata=about)
        except Exception as error:  # a full disk is an OSError, or a ValueError from TensorStore
            kept = f"since {self.last_good.name}" if self.last_good else "so far"
            warn(
                f"No checkpoint could be saved in {self.path} ({_brief(error)}). "
                f"The work {kept} is only in memory."
            )
            stale = []
        else:
            stale = [old for old in self._entries(_WHOLE) if old not in (path, self.last_good)]
            self.last_good = path
        for old in stale + self._entries(_PARTIAL):
            shutil.rmtree(old, ignore_errors=True)

    @_logging_left_alone()
    def _read(self, path: Path) -> Stored:
        checkpointer = self._checkpointer()
        about = checkpointer.metadata(path).custom_metadata
        if about["format"] > FORMAT:
            raise _NewerFormatError(
                f"{path} has format {about['format']}, and this jaxgd reads up to {FORMAT}: "
                "upgrade jaxgd."
            )
        arrays = checkpointer.restore(path)
        if _checksum(about["record"], arrays) != about["checksum"]:
            raise ValueError("its checksum does not match")
        record = _with_arrays(about["record"], arrays)
        for migration in (format_1, format_2, format_3)[about["format"] - 1 :]:
            record = migration.upgraded(record)
        return Stored(path, record, about["checksum"], about["format"])

    def _checkpointer(self) -> Any:
        # Every process has the whole record on its host, so orbax need not wait for the others.
        own = jax.process_index()
        alone = self.orbax.options.MultiprocessingOptions(own, {own})
        # Orbax finds the parts of an OCDBT database by a glob that does not escape the path.
        merges = "[" not in f"{self.path}{self.path.resolve()}"
        handler = self.orbax.PyTreeCheckpointHandler(
            multiprocessing_options=alone, use_ocdbt=merges
        )
        return self.orbax.Checkpointer(handler, multiprocessing_options=alone)

    def _entries(self, pattern: re.Pattern[str]) -> list[Path]:
        paths = self.path.glob("jaxgd-checkpoint-*")
        return sorted((path for path in paths if pattern.fullmatch(path.name)), key=_number)


class _NewerFormatError(ValueError):
    pass


def warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)


def _number(path: Path) -> int:
    return int(path.name.partition(".")[0].rpartition("-")[2])


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def _without_arrays(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, dict):
        return {name: _without_arrays(item, arrays) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_arrays(item, arrays) for item in value]
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        return value
    name = f"array{len(arrays)}"
    arrays[name] = np.asarray(value) if value.size else np.zeros(1, value.dtype)  # none is empty
    return {"$array": name, "shape": value.shape}


def _with_arrays(text: str, arrays: dict[str, np.ndarray]) -> Record:
    def fill(value: dict[str, Any]) -> Any:
        if not isinstance(value.get("$array"), str):
            return value
        array = arrays[value["$array"]]
        return array if all(value["shape"]) else np.zeros(value["shape"], array.dtype)

    return json.loads(text, object_hook=fill)


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    """Orbax does not notice a changed byte in an array."""
    total = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        total.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        total.update(arrays[name].ravel().view(np.uint8).data)
    return total.hexdigest()
