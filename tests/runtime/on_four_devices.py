"""Tests that need four devices, which JAX makes only at start-up. test_devices.py runs them."""

import contextlib
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from benchmarks import kills
from benchmarks.kills import identical
from jaxgd import Status
from jaxgd.runtime.lanes import executor
from tests.saving import STEPS, assert_close, chunks_of, folders_left_by_kills, no_steps

ROWS = 1004
X = np.random.default_rng(0).normal(size=(ROWS, 3)).astype("f")
y = np.float32(X @ [1, -2, 3] + np.sin(np.arange(ROWS)))
COLLECTIVES = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)")


def by_rows(*arrays):
    mesh = jax.make_mesh((4,), ("rows",))
    return jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("rows")))


@contextlib.contextmanager
def watching():
    """Collects the text of each program that runs, and the running lanes on each device."""
    programs, loads, compiled = {}, [], executor._program

    def spy(function, *how):
        def call(*args):
            key = repr(function), *(np.shape(leaf) for leaf in jax.tree.leaves(args))
            program = compiled(function, *how)
            result = program(*args)
            if key not in programs:
                programs[key] = program.lower(*args).compile().as_text()
            if "advance" in key[0]:
                shards = args[1].lanes.status.addressable_shards
                loads.append(
                    [(len(s.data), int(np.less(np.asarray(s.data), 0).sum())) for s in shards]
                )
            return result

        return call

    with mock.patch.object(executor, "_program", spy):
        yield programs, loads


def test_lanes_spread_evenly_and_exchange_nothing(tune):
    """Descent on a bowl of curvature one leaves (1 - rate)ᵏ of the distance after k steps."""
    tune(shrink_operations=0)
    rates = np.r_[np.geomspace(0.004, 0.01, 4), 0.5, 0.9, 2.5]  # the slow ones on two devices

    def run():
        return jaxgd.sweep(lambda w: (w - 1) ** 2 / 2, 0.0, learning_rate=rates, fast=False)

    with watching() as (programs, loads):
        runs = run()
    assert runs.status.tolist() == [Status.CONVERGED] * 6 + [Status.DIVERGED]
    assert_allclose(runs.params[:6], 1 - (1 - rates[:6]) ** runs.steps[:6], atol=1e-6)
    assert not any(map(COLLECTIVES.search, programs.values()))
    assert loads[0] == [(2, 2)] * 4
    assert next(load for load in loads if load[0][0] == 1) == [(1, 1)] * 4
    with chunks_of(37):
        assert identical(run(), runs)


def test_a_sweep_is_the_same_on_any_devices_and_can_move_between_them(tmp_path):
    def on(count):
        devices = jax.devices()[:count] if count < 4 else None
        return functools.partial(kills.run_sweep, STEPS, devices=devices)

    alone, from_one = folders_left_by_kills(on(1), tmp_path / "one", 600)
    spread, from_four = folders_left_by_kills(on(4), tmp_path / "four", 600)
    assert_close(spread, alone)
    assert identical(on(4)(checkpoint=from_four[2]), spread)
    for folder in from_one[0], from_one[-3]:
        assert_close(on(4)(checkpoint=folder), alone)
    for folder in from_four[0], from_four[-3]:
        assert_close(on(1)(checkpoint=folder), alone)


def squares(w, X, y):
    return jnp.mean(jnp.where(jnp.isnan(y), 0.0, X @ w - y) ** 2) / 2


def assert_never_whole(programs):
    assert any(f"f32[{ROWS // 4},3]" in text for text in programs.values())
    assert not any(re.search(rf"f32\[(\d+,)*{ROWS}\b", text) for text in programs.values())


def test_sharded_rows_stay_sharded_in_minimize(tmp_path):
    run = functools.partial(jaxgd.minimize, squares, np.zeros(3), fast=False, checkpoint=tmp_path)
    with watching() as (programs, _):
        fit = run(*by_rows(X, y), learning_rate=0.5)
    assert_never_whole(programs)
    assert_allclose(fit.params, np.linalg.lstsq(X, y)[0], rtol=2e-4)
    assert squares(fit.params, *by_rows(X, y)) == pytest.approx(float(fit.cost))
    with no_steps():  # the folder knows the data, however they lie
        assert identical(run(X, y, learning_rate=0.5), fit)


def test_sharded_rows_stay_sharded_in_minibatches_under_a_mesh():
    rows, rates = by_rows(X, y), np.array([0.1, 0.3])
    options = {"learning_rate": rates, "batch_size": ROWS - 4, "steps": 5}
    with jax.set_mesh(rows[0].sharding.mesh), watching() as (programs, _):
        runs = jaxgd.sweep(
            squares, np.zeros(3), *rows, score=lambda w: squares(w, *rows), **options
        )
    assert_never_whole(programs)
    w = np.zeros((2, 3))
    for _ in range(5):
        w -= rates[:, None] * (w @ X.T - y) @ X / ROWS
    assert_allclose(runs.params, w, atol=0.01)  # a batch lacks four rows
    assert_allclose(runs.score, [squares(own, X, y) for own in runs.params], rtol=1e-5)
    with pytest.raises(ValueError, match=r"with jax\.set_mesh"):
        jaxgd.sweep(squares, np.zeros(3), *rows, score=lambda w: squares(w, *rows), **options)


def test_data_that_were_put_on_one_device_stay_there():
    last = jax.devices()[-1]
    stop = mock.patch.object(executor.Executor, "begin", autospec=True, side_effect=KeyError)
    data = jax.device_put(X, last), y
    with stop as begin, pytest.raises(KeyError):
        jaxgd.sweep(squares, np.zeros(3), *data, over={"seed": [0, 1]}, fast=False)
    chosen = begin.call_args.args[0]
    assert chosen.layout.mesh is None
    assert chosen.task.data.arrays[0].devices() == {last}
    assert_array_equal(chosen.task.data.arrays[0], X)


def test_bad_devices_are_refused():
    run = functools.partial(jaxgd.sweep, squares, np.zeros(3), learning_rate=[1, 2], fast=False)
    for devices in ([], 2, "cpu", jax.devices()[0], jax.devices()[:1] * 2):
        with pytest.raises(TypeError, match="list of distinct devices"):
            run(X, y, devices=devices)
    with pytest.raises(ValueError, match="leave out devices"):
        run(*by_rows(X, y), devices=jax.devices()[:2])
