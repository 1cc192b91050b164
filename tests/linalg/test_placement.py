import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd.linalg import ridge, ridge_cv, ridge_path
from tests.linalg.references import flat, table


def test_sharded_rows_give_the_same_answers_and_stay_sharded(tmp_path):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # halves the time to compile
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text",
    }
    command = [sys.executable, "-m", "tests.linalg.sharded"]
    subprocess.run(command, env=os.environ | settings, cwd=Path(__file__).parents[2], check=True)
    programs = "".join(path.read_text() for path in tmp_path.glob("*after_optimizations.txt"))
    assert "[1000,6]" in programs
    assert "[4000,6]" not in programs


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [0, 0.5, 100])
def test_tensor_cores_cost_no_accuracy(shared):
    """The last is too ill-conditioned for them, and has to fall back to float64."""
    X, y = table(2**17, 256)
    X = np.float32(X - X[:, :1] + shared * X[:, :1])
    X[:, 0], y = np.cos(np.arange(len(X))), np.float32(y)
    expected = flat(ridge(X, y, 1, intercept=True))
    found = flat(ridge(jnp.asarray(X), jnp.asarray(y), 1, intercept=True))
    assert np.linalg.norm(found - expected) < 2e-7 * np.linalg.norm(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(300, 40), (30, 50)])
def test_a_gpu_agrees_with_the_host_on_awkward_data(shape):
    X, y = table(*shape)
    X[:, 0], X[1:, 2] = X[:, 1], 0
    X, y = np.float32(X * np.geomspace(1e-3, 1e3, shape[1]).round(3)), np.float32(y)
    for fit in [
        lambda X: ridge_path(X, y, [0, 1], intercept=True),
        lambda X: ridge_cv(X, y, [0.1, 1], intercept=True),
        lambda X: ridge_cv(X, y, [0.1, 1], intercept=True, folds=3),
    ]:
        for found, expected in zip(
            *map(jax.tree.leaves, (fit(jnp.asarray(X)), fit(X))), strict=True
        ):
            assert next(iter(found.devices())).platform == "gpu"
            assert_allclose(found, expected, atol=1e-6 * abs(expected).max())
