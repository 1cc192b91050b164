import contextlib
import pickle
import signal
import socket
import subprocess
import sys

import jax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from benchmarks import kills
from benchmarks.kills import identical
from tests.runtime.on_two_hosts import fits, run
from tests.saving import STEPS, assert_close, child


def two_processes(root):
    """Their exit statuses and what they printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.runtime.on_two_hosts", address]
    with contextlib.ExitStack() as scope:
        processes = []
        for rank in "01":
            log = scope.enter_context((root / f"{rank}.log").open("w"))
            options = child(2, root / "compiled") | {"stdout": log}
            processes.append(subprocess.Popen([*command, rank, root], **options))
            scope.callback(processes[-1].kill)
        statuses = [process.wait(600) for process in processes]
    return statuses, "\n".join((root / f"{rank}.log").read_text() for rank in "01")


@pytest.mark.slow
def test_two_processes_survive_a_death_and_agree_with_one(tmp_path):
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        pytest.skip("JAX's CPU collectives listen on the host's name, which is not 127.0.0.1 here")
    (survivor, victim), said = two_processes(tmp_path)
    assert victim == -signal.SIGKILL, said
    assert survivor != 0, said
    with pytest.warns(jaxgd.CheckpointWarning, match="not finished"):
        assert 0 < jaxgd.load(tmp_path / "killed").steps.max() < STEPS
    assert_close(run(checkpoint=tmp_path / "killed"), run())

    first, second = (pickle.loads((tmp_path / f"found{rank}").read_bytes()) for rank in "01")
    assert (first.pop("has_bar"), second.pop("has_bar")) == (True, False)
    assert identical(first, second)
    assert identical(first["resumed"], first["whole"])
    assert_close(first["whole"], run())
    for name, expected in fits(kills.X, kills.y).items():
        for ours, theirs in zip(*map(jax.tree.leaves, (first[name], expected)), strict=True):
            assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6, err_msg=name)
