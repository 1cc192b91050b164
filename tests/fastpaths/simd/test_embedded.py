"""Inside `jit`, a solve that runs as one kernel gives what XLA gives."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from benchmarks.problems import CURVES
from jaxgd import Status
from jaxgd.fastpaths.simd import kernels
from tests.examples import assert_equal
from tests.fastpaths.simd.harness import compiled

CURVE = CURVES["large decay"]
START, TRUTH = np.float32(CURVE.start), np.float32(CURVE.truth)


@pytest.fixture(autouse=True)
def _on_a_cpu(own_tuning):
    if jax.default_backend() != "cpu":
        pytest.skip("needs a CPU")


@functools.partial(jax.jit, static_argnames="fast")
def fitted(start, y, fast=True):
    return jaxgd.minimize(CURVE.cost, start, CURVE.x, y, fast=fast)


def test_it_gives_xlas_results_and_verdicts():
    plateau, missing = np.float32([5000, 1e-3, 0]), np.r_[np.nan, CURVE.y()[1:]]
    cases = (START, CURVE.y()), (plateau, CURVE.y()), (START, missing), (START, 0 * CURVE.y())
    for case in cases:
        ours, theirs = fitted(*case), fitted(*case, fast=False)
        assert (ours.path, theirs.path, ours.status) == ("simd", "loop", theirs.status)
        assert_allclose(ours.history.cost[:3], theirs.history.cost[:3], 1e-3, 10)
    assert_allclose(fitted(*cases[0]).params, fitted(*cases[0], fast=False).params, 1e-5)
    assert [fitted(*case).status for case in cases[:3]] == [0, Status.STALLED, Status.NON_FINITE]


def test_it_runs_in_a_scan_under_vmap_and_on_threads():
    curves = np.float32([[1], [2], [0.1]]) * CURVE.y()
    alone = [fitted(START, y).params for y in curves]
    assert_allclose(alone, TRUTH * [[1, 1, 1], [2, 1, 2], [0.1, 1, 0.1]], 0.5)
    assert_allclose(jax.lax.map(lambda y: fitted(START, y).params, curves), alone, 1e-5)
    assert_allclose(jax.vmap(fitted, (None, 0))(START, curves).params, alone, 1e-4)
    with ThreadPoolExecutor(3) as threads:
        found = threads.map(lambda y: fitted(START, y).params, [*curves] * 50)
        assert_equal([*found], alone * 50)


def test_a_flat_minimum_is_probed():
    @jax.jit
    def solved(start, x):
        return jaxgd.minimize(lambda w, x: jnp.sum((w[0] * w[1] * x - x**2) ** 2), start, x)

    x = np.arange(1.0, 5)
    fit = solved(np.array([1.0, 5]), x)
    assert (fit.path, fit.status) == ("simd", Status.CONVERGED)
    assert_allclose(fit.params.prod(), 100 / 30, 1e-5)
    assert solved(np.zeros(2), x).status == Status.STALLED


def test_a_mismatch_leaves_the_solve_to_xla(monkeypatch):
    monkeypatch.setattr(kernels, "agrees", lambda *_: False)
    with pytest.warns(RuntimeWarning, match="disagrees"):
        fit = jax.jit(lambda c: jaxgd.minimize(lambda w: jnp.cosh(w - c) + c, 0.0))(2.0)
    assert fit.path == "loop"
    assert_allclose(fit.params, 2, 1e-5)


def test_singular_values_match_lapack(dtype):
    rng = np.random.default_rng(0)
    tall = (rng.normal(size=(3, 2, 12, 2)) @ rng.normal(size=(2, 4)) * 1e12).astype(dtype)
    (values,) = compiled(lambda _, a: jnp.linalg.svd(a, compute_uv=False), (), tall, "rows")
    expected = np.linalg.svd(np.float64(tall), compute_uv=False)
    assert_allclose(values, expected, atol=30 * np.finfo(dtype).eps * expected.max())


def test_a_cost_with_eigenvectors_is_left_to_lapack():
    def cost(w):
        return jnp.linalg.eigh(jnp.diag(w) + 1)[1][0, 0]

    runs = (jaxgd.minimize(cost, np.arange(3.0), steps=1, fast=fast) for fast in (True, False))
    assert_array_equal(*(fit.params for fit in runs))


def test_a_key_among_the_data_is_left_to_xla():
    def cost(w, seed):
        return (w - jax.random.uniform(seed)) ** 2

    key = jax.random.key(0)
    fit = jax.jit(lambda key: jaxgd.minimize(cost, 0.0, key))(key)
    assert_allclose(fit.params, jax.random.uniform(key), 1e-6)
