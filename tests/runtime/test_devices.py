import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from tests.saving import child


def test_on_four_devices(tmp_path):
    tests = Path(__file__).with_name("on_four_devices.py")
    command = [sys.executable, "-m", "pytest", "-q", tests, "--basetemp", tmp_path / "base"]
    done = subprocess.run(command, **child(4, tmp_path / "compiled"), timeout=900)
    assert done.returncode == 0, done.stdout


def test_a_script_that_shards_its_rows_also_runs_on_one_device():
    mesh = jax.make_mesh((1,), ("rows",), devices=jax.devices()[:1])
    X = jax.device_put(np.ones((4, 1), "f"), jax.NamedSharding(mesh, jax.P("rows")))
    fit = jaxgd.minimize(lambda w, X: jnp.mean((X @ w - 1) ** 2), np.zeros(1), X, steps=3)
    assert np.asarray(X @ fit.params) == pytest.approx(1 - 0.98**3)
