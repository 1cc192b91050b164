"""Ctrl-C and the progress bar, in a real process on a real terminal."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxgd
from tests.examples import X, Y, line
from tests.saving import after_each_chunk, chunks_of, press_ctrl_c

SCRIPT = """
import jaxgd, optax
try:
    jaxgd.minimize(lambda w: w, 0, learning_rate=1e-9, steps=10**9, optimizer=optax.adam)
except jaxgd.Interrupted as stop:
    print(stop.result.status.name, stop.result.steps, stop.result.params, stop.result.cost)
"""


def test_a_long_run_shows_a_bar_and_ctrl_c_keeps_its_work():
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TQDM_NCOLS": "80", "TQDM_NROWS": "24", "JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        stdout=subprocess.PIPE,
        stderr=terminal,
        cwd=Path(__file__).parents[2],
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        os.close(terminal)
        shown = b""
        while b"step" not in shown:
            shown += os.read(screen, 1000)
        process.send_signal(signal.SIGINT)
        status, steps, params, cost = process.communicate(timeout=60)[0].split()
    os.close(screen)
    assert b"%|" in shown
    assert status == b"MAX_STEPS"
    assert 0 < int(steps) < 10**9
    assert float(params) == float(cost) < 0


def test_a_short_run_prints_nothing(capfd, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    jaxgd.minimize(line, (0, 0), X, Y)
    assert capfd.readouterr() == ("", "")


def test_an_interrupted_sweep_continues_to_the_same_end():
    def sweep(start, steps):
        return jaxgd.sweep(line, start, X, Y, learning_rate=[0.001, 0.002], steps=steps)

    with chunks_of(256), after_each_chunk(press_ctrl_c), pytest.raises(jaxgd.Interrupted) as caught:
        sweep((0, 0), 1000)
    so_far = caught.value.result
    assert 0 < so_far.steps[0] < 1000
    finished = sweep(so_far, 1000 - int(so_far.steps[0]))
    np.testing.assert_allclose(finished.params, sweep((0, 0), 1000).params, rtol=1e-6)
