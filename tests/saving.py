"""What the tests of checkpoints, devices and hosts share."""

import contextlib
import itertools
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import jax
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd.checkpoint.folder import Folder
from jaxgd.core.tuning import tuned
from jaxgd.runtime.lanes.executor import Executor
from jaxgd.runtime.run import Run

STEPS = 600  # of the jobs in benchmarks.kills


def chunks_of(steps):
    """Makes every chunk this long, whatever the speed of the machine."""
    return tuned(chunk_steps=(steps, steps))


def after_each_chunk(action):
    """Watches every run, ahead of its own watchers."""
    chunks = Run.__iter__

    def watched(run):
        for news in chunks(run):
            action()
            yield news

    return mock.patch.object(Run, "__iter__", watched)


def press_ctrl_c():
    raise KeyboardInterrupt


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
    return mock.patch.object(Executor, "_advance", side_effect=AssertionError("it ran"))


def assert_close(runs, expected):
    """The same verdicts, and the same numbers up to rounding."""
    assert_array_equal(runs.status, expected.status)
    assert_array_equal(runs.steps, expected.steps)
    assert_allclose(runs.history.cost, expected.history.cost, rtol=2e-3)
    for ours, theirs in zip(*map(jax.tree.leaves, (runs.params, expected.params)), strict=True):
        assert_allclose(ours, theirs, atol=2e-3)


def child(devices, cache):
    """Arguments for `subprocess`: a child on CPU devices, which keeps its compiles in `cache`."""
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment = {"JAX_COMPILATION_CACHE_DIR": str(cache), **environment}
    environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_PLATFORMS": "cpu"}
    environment |= {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return {"cwd": Path(__file__).parents[1], "env": environment, **output}
