"""What the tests of checkpoints share."""

import contextlib
import itertools
import shutil
from unittest import mock

from jaxgd.descent import driver
from jaxgd.descent.checkpoints.folder import Folder

STEPS = 600  # of the jobs in benchmarks.kills


def chunks_of(steps):
    """Makes every chunk this long, whatever the speed of the machine."""
    chunks = driver.Driver.chunks

    def short(self, chunk, until, fewest=0):
        while chunk.is_due(until, fewest):
            *_, chunk = chunks(self, chunk, min(until, chunk.step + steps), fewest)
            yield chunk

    return mock.patch.object(driver.Driver, "chunks", short)


@contextlib.contextmanager
def after_each_save(action):
    """Calls `action(number)` when save `number`, from one, has been written."""
    save, numbers = Folder.save, itertools.count(1)

    def and_then(self, record):
        save(self, record)
        action(next(numbers))

    with mock.patch.object(Folder, "save", and_then):
        yield


def folders_left_by_kills(run, root, chunk):
    """The result of a run that saves after each chunk, and its folder as it was after each save."""
    copies = []

    def copy(number):
        copies.append(shutil.copytree(root / "run", root / f"after{number}"))

    with chunks_of(chunk), after_each_save(copy):
        return run(checkpoint=root / "run", checkpoint_every=0), copies


def no_steps():
    return mock.patch.object(driver.Driver, "_advance", side_effect=AssertionError("it ran"))
