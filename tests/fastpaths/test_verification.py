"""A kernel that fails or is wrong never reaches the user's result."""

import jax
import numpy as np
import pytest

import jaxgd
from jaxgd import Linear, costs
from jaxgd.core.tuning import ACCELERATOR
from jaxgd.fastpaths import verification
from jaxgd.fastpaths.gpu import paths
from jaxgd.fastpaths.simd import kernels
from tests.fastpaths.cases import table


@pytest.fixture
def run(tune):
    tune(**ACCELERATOR)
    verification.remembered.cache_clear()
    arguments = costs.logistic, Linear.zeros(5, True), *table(77, 5)
    plain = jaxgd.minimize(*arguments, steps=9, fast=False)

    def run(warning):
        with pytest.warns(RuntimeWarning, match=warning) as caught:
            fits = [jaxgd.minimize(*arguments, steps=9) for _ in range(2)]
        assert (len(caught), fits[1].path) == (1, "loop")
        np.testing.assert_array_equal(fits[0].params.coef, plain.params.coef)

    yield run
    verification.remembered.cache_clear()
    jax.clear_caches()


def stand_in(factor):
    """A repeater in plain JAX, whose steps are off by this factor."""
    from jaxgd.core.vectors import each_lane
    from jaxgd.loop.stepping import repeat

    def repeater(kept, inputs, *rest):
        settings = inputs.settings | {"learning_rate": inputs.settings["learning_rate"] * factor}
        return repeat(each_lane, 1, kept, inputs._replace(settings=settings), *rest)

    return repeater


def test_a_gpu_kernel_that_does_not_compile_gives_xlas_answer(run, tune, monkeypatch):
    tune(hopper=True, **ACCELERATOR)
    if jax.default_backend() == "gpu":  # on a CPU, the real kernel lowers and cannot compile
        missing = jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct((), np.float32))
        monkeypatch.setattr(paths, "_repeat_in_one_launch", lambda *a: stand_in(missing())(*a))
        jax.clear_caches()
    run("whole_loop kernel for this problem failed to compile")


def test_a_gpu_kernel_that_disagrees_gives_xlas_answer(run, tune, monkeypatch):
    tune(hopper=True, **ACCELERATOR)
    monkeypatch.setattr(paths, "_repeat_in_one_launch", stand_in(1.02))
    jax.clear_caches()
    run("whole_loop kernel for this problem disagrees with XLA")


def test_a_gpu_kernel_that_agrees_is_used(run, tune, monkeypatch, recwarn):
    tune(hopper=True, **ACCELERATOR)
    monkeypatch.setattr(paths, "_repeat_in_one_launch", stand_in(1 + 1e-5))
    jax.clear_caches()
    fit = jaxgd.minimize(costs.logistic, Linear.zeros(5, True), *table(77, 5), steps=9)
    assert (fit.path, len(recwarn)) == ("whole_loop", 0)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU")
def test_a_simd_kernel_that_does_not_compile_gives_xlas_answer(monkeypatch, recwarn):
    def broken(*_):
        raise RuntimeError("LLVM has no such target")

    verification.remembered.cache_clear()
    monkeypatch.setattr(kernels, "Executable", broken)
    fit = jaxgd.minimize(lambda w: w**4, 1.0, learning_rate=1 / 8, steps=1)
    verification.remembered.cache_clear()
    assert (fit.path, fit.params) == ("loop", 0.5)
    assert "no such target" in str(recwarn[0].message)


@pytest.mark.filterwarnings("error:jaxgd's .* kernel")
@pytest.mark.parametrize(
    ("path", "lanes"), [("whole_loop", 3), ("one_pass", 1), ("many_lanes", 17)]
)
def test_each_real_kernel_passes_on_raw_columns(interpreted, tune, path, lanes):
    if path != "whole_loop":
        tune(whole_loop_operations=0, one_pass_entries=0, many_lanes_predictions=0)
    X, y = table(600, 5)
    X, rates = X * np.float32([1, 300, 0.01, 1, 20]), np.geomspace(1e-6, 1e3, lanes)
    runs = jaxgd.sweep(costs.logistic, Linear.zeros(5, True), X, y, learning_rate=rates, steps=1)
    assert runs.path == path
