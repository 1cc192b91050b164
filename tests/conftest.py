import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from benchmarks.datasets import DATA

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Runs a test with JAX's float64 flag off, and again with it on."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", request.param is np.float64)
    yield request.param
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def float64():
    """Runs a test with JAX's float64 flag on."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which is not part of the project."""
    if not DATA.is_dir():
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing(f"the public data sets are not in {DATA}: set JAXGD_DATA to their folder")
    return DATA


@pytest.fixture(params=[True, False], ids=["fast", "plain"])
def fast(request, monkeypatch):
    """The value for `fast=`. With True, even a tiny quadratic is reduced, as if that paid."""
    monkeypatch.setattr("jaxgd.descent.fastpath._OVERHEAD", -np.inf)
    return request.param
