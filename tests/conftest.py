import contextlib
import gc
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, settings

import jaxgd
from benchmarks.datasets import DATA
from jaxgd.core.tuning import ACCELERATOR, Tuning, tuned

# Compiling takes most of the suite's time. Set this to 0 to test what users run, as CI also does.
_QUICK = "JAX_DISABLE_MOST_OPTIMIZATIONS"
if os.environ.get(_QUICK, "1") == "1":  # XLA reads its flags when the backend starts
    emitter = "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter=true"
    os.environ.setdefault("XLA_FLAGS", emitter)
if jax.default_backend() == "cpu":
    jax.config.update(_QUICK.lower(), os.environ.setdefault(_QUICK, "1") == "1")
else:  # the tests' own reference code would get TF32 products
    jax.config.update("jax_default_matmul_precision", "highest")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=12 if os.environ.get(_QUICK) == "1" else 25,
    suppress_health_check=[*HealthCheck],
)
settings.load_profile("seeded")
TUNINGS = {
    # The same rules in NumPy, as large problems run them, so that only the steps are compiled.
    "host": {
        "host_operations": 0,
        "host_certificate_parameters": 2**16,
        "host_certificate_lanes": 2**8,
    },
    "default": {},
    "accelerator": ACCELERATOR,
}
jax.config.update("jax_traceback_in_locations_limit", 0)  # which slow every lowering
gc.set_threshold(100_000)  # tracing makes many objects, and few cycles


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_code():
    """Each compile maps memory, and Linux allows a process only 65,530 mappings."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def _tuning(request):
    with tuned(**TUNINGS[request.config.getoption("--tuning")]):
        yield


def pytest_addoption(parser):
    parser.addoption("--all-combinations", action="store_true", help="of call, dtype and path")
    usual = "host" if jax.default_backend() == "cpu" else "default"
    parser.addoption("--tuning", choices=TUNINGS, default=usual, help="which code paths run")


def pytest_configure(config):
    if jax.default_backend() == "cpu" and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # The workers, the notebooks and the manual's examples compile many of the same loops.
        cache = tempfile.TemporaryDirectory(prefix="jaxgd-compiles-")
        config.add_cleanup(cache.cleanup)
        shared = {
            "compilation_cache_dir": cache.name,
            "persistent_cache_min_compile_time_secs": 0,
        }
        for name, value in shared.items():
            os.environ[f"JAX_{name.upper()}"] = str(value)
            jax.config.update(f"jax_{name}", value)


def pytest_collection_modifyitems(config, items):
    """Each combination of the `run`, `dtype` and `fast` fixtures compiles anew. Two of them still
    have each value, and which two differs from test to test.
    """

    def is_kept(item):
        chosen = getattr(getattr(item, "callspec", None), "params", {})
        if chosen.get("run") not in ("minimize", "sweep"):
            return True
        in_lane, flips = chosen["run"] == "sweep", len(item.originalname)
        wide, plain = in_lane ^ flips % 2, in_lane ^ flips // 2 % 2
        return (chosen["dtype"] is np.float64) == wide and chosen.get("fast", not plain) != plain

    if not config.getoption("--all-combinations"):
        config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
        items[:] = filter(is_kept, items)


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
def fast(request, tune):
    """The value for `fast=`. With True, even a tiny quadratic is reduced, as if that paid."""
    tune(reduction_operations=-np.inf)
    return request.param


@pytest.fixture
def optimised():
    """For a test that spends longer on its steps than on compiling them."""
    before = jax.config.values[_QUICK.lower()]
    jax.config.update(_QUICK.lower(), False)
    yield
    jax.config.update(_QUICK.lower(), before)


@pytest.fixture
def own_tuning(tune):
    """The thresholds that users have on this machine, whatever --tuning says."""
    tune(**vars(Tuning() if jax.default_backend() == "cpu" else Tuning(**ACCELERATOR)))


@pytest.fixture
def tune():
    """Replaces some of the hardware thresholds until the test ends."""
    with contextlib.ExitStack() as scope:
        yield lambda **changes: scope.enter_context(tuned(**changes))


@pytest.fixture(params=["minimize", "sweep"])
def run(request, dtype):
    """A run, by default of plain descent: by itself or in a lane beside one that blows up."""

    def alone(*args, optimizer="sgd", **options):
        return jaxgd.minimize(*args, optimizer=optimizer, check=False, **options)

    def in_a_lane(*args, learning_rate=0.01, **options):
        if isinstance(options.get("optimizer"), optax.GradientTransformation):
            return jaxgd.sweep(*args, over={"seed": [0, 1]}, **options)[1]
        return jaxgd.sweep(*args, learning_rate=[1e30, learning_rate], **options)[1]

    return alone if request.param == "minimize" else in_a_lane
