"""The script that each of two processes runs. test_hosts.py starts them."""

import functools
import io
import os
import pickle
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxgd
from benchmarks import kills
from jaxgd.core.tuning import tuned
from tests.saving import STEPS, after_each_chunk

run = functools.partial(kills.run_sweep, STEPS)
LAMS = [0.1, 10, 1000]


def die(root, rank):
    """The second process is killed once the first has saved twice."""

    def report():
        if rank == 1 and (root / "killed" / "jaxgd-checkpoint-000002").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    with after_each_chunk(report):
        run(checkpoint=root / "killed", checkpoint_every=0)


def fits(X, y):
    """What is compared with a single process, on sharded rows here and on plain ones there."""
    start = jaxgd.Linear.zeros(X.shape[1])
    options = {"learning_rate": 0.5, "steps": 20, "fast": False}
    return {
        "ridge": jaxgd.linalg.ridge(X, y, 1.0, intercept=True),
        "errors": jaxgd.linalg.ridge_cv(X, y, LAMS).errors,
        "descent": jaxgd.minimize(jaxgd.costs.least_squares, start, X, y, **options).params,
    }


def work(root, rank):
    found = {}
    terminal = mock.Mock(io.StringIO(), wraps=io.StringIO(), isatty=lambda: True)
    with tuned(quiet_seconds=0), mock.patch("sys.stderr", terminal):
        found["whole"] = run()
    found["has_bar"] = "%|" in terminal.getvalue()  # JAX's warnings go there too

    def interrupt():
        if rank == 1:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with after_each_chunk(interrupt), pytest.raises(jaxgd.Interrupted):
        run(checkpoint=root / "run")
    found["resumed"] = run(checkpoint=root / "run")

    with pytest.raises(ValueError, match="processes differ in their steps"):
        kills.run_sweep(STEPS + rank)
    with pytest.raises((ValueError, RuntimeError), match=["in its steps", "Process 0"][rank]):
        kills.run_sweep(STEPS + 1, checkpoint=root / "run")
    with pytest.raises(RuntimeError, match="file system that all of them share"):
        run(checkpoint=root / ["run", "elsewhere"][rank])

    rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    own = (np.split(array, 2)[rank] for array in (kills.X, kills.y))
    found |= fits(*(jax.make_array_from_process_local_data(rows, part) for part in own))
    (root / f"found{rank}").write_bytes(pickle.dumps(jax.device_get(found)))


if __name__ == "__main__":
    address, rank, root = sys.argv[1:]
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,  # a survivor waits this long to exit
    )
    work(Path(root), int(rank))
    die(Path(root), int(rank))
