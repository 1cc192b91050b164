import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxgd
from benchmarks import kills
from benchmarks.kills import X, cost, identical, y
from jaxgd.core.tracing.digests import _checksum, _sums_on_devices
from tests.saving import STEPS, no_steps

OPTIONS = {"optimizer": optax.adam, "batch_size": 128, "steps": 3 * STEPS}


def run(folder, cost=cost, start=kills.start, X=X, y=y, **changes):
    return jaxgd.minimize(cost, start, X, y, checkpoint=folder, **OPTIONS | changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("run"))
    return folder


def nudged(array):
    array = array.copy()
    array.flat[-1] = np.nextafter(array.flat[-1], np.inf)
    return array


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"cost": lambda p, X, y: cost(p, X, y) * 1.001}, "cost"),
        ({"X": nudged(X)}, r"data\[0\]"),
        ({"y": y[::-1]}, r"data\[1\]"),
        ({"X": X[:999], "y": y[:999]}, r"data\[0\], data\[1\]"),
        ({"start": lambda key: jax.tree.map(jnp.negative, kills.start(key))}, "start"),
        ({"optimizer": functools.partial(optax.adam, b2=0.99)}, "optimizer"),
        ({"optimizer": optax.adam(0.01)}, "optimizer, learning_rate"),
        ({"learning_rate": 0.02}, "learning_rate"),
        ({"seed": 1}, "seed"),
        ({"steps": 5000}, "steps"),
        ({"batch_size": 64}, "batch_size"),
        ({"replace": True}, "replace"),
        ({"history": False}, "history"),
        ({"score": lambda p: p["out"].sum()}, "score"),
        ({"project": lambda p: jax.tree.map(jnp.abs, p)}, "project"),
    ],
)
def test_another_call_is_refused_by_name(folder, change, named):
    with pytest.raises(ValueError, match=rf"differs from this call in its {named}\. Repeat"):
        run(folder, **change)


def test_a_sweep_is_refused_the_folder_of_a_single_run(folder):
    with pytest.raises(ValueError, match="in its function"):
        kills.run_sweep(STEPS, checkpoint=folder)


def test_the_same_run_spelled_anew_is_accepted(folder):
    def renamed(weights, inputs, targets):
        return jnp.mean((jnp.tanh(inputs @ weights["hidden"]) @ weights["out"] - targets) ** 2)

    same = {"X": np.asfortranarray(X), "y": y.tolist(), "learning_rate": 0.01, "seed": 0}
    with no_steps():
        assert identical(run(folder, renamed, **same, checkpoint_every=5), jaxgd.load(folder))


def scaled_gradient(factor):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return lambda p, X, y: same(cost(p, X, y))


def closing_over(value):
    return lambda p, X, y: cost(p, X, y + np.full(1, value, "f"))


def nested_literal(value):
    return lambda p, X, y: jax.jit(lambda c: c * value)(cost(p, X, y))


def keyed(value):
    key = jax.random.key(int(value))
    return lambda p, X, y: cost(p, X, y) * jax.random.uniform(key)


@pytest.mark.parametrize("make", [scaled_gradient, closing_over, nested_literal, keyed])
def test_a_number_hidden_in_the_cost_counts(tmp_path, make):
    first = run(tmp_path, make(1.0), steps=0, batch_size=None)
    assert identical(run(tmp_path, make(1.0), steps=0, batch_size=None), first)
    with pytest.raises(ValueError, match="in its cost"):
        run(tmp_path, make(2.0), steps=0, batch_size=None)


def test_a_refusal_leaves_the_folder_as_it_was(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "jaxgd-checkpoint-000002.orbax-checkpoint-tmp").mkdir()
    before = sorted(copy.rglob("*"))
    with pytest.raises(ValueError, match="seed"):
        run(copy, seed=1)
    assert sorted(copy.rglob("*")) == before


@pytest.mark.parametrize("kind", [bool, np.int8, jnp.bfloat16, np.float32, np.complex64])
def test_numpy_and_xla_agree_on_a_checksum(kind):
    array = np.random.default_rng(0).integers(0, 3, (5, 7)).astype(kind)
    assert _checksum(array) == _sums_on_devices(array, jnp).tolist()


@given(arrays(np.float64, (4, 3)), st.permutations(range(4)), st.integers(0, 12 * 64 - 1))
def test_a_checksum_sees_any_bit_and_any_order(array, order, bit):
    flipped = array.copy()
    flipped.view(np.uint8).ravel()[bit // 8] ^= 1 << bit % 8
    assert _checksum(flipped) != _checksum(array)
    same = array[order].tobytes() == array.tobytes()
    assert (_checksum(array[order]) == _checksum(array)) == same


def test_a_cost_that_differs_only_inside_a_callback_is_refused(tmp_path):
    def fit(target):
        def cost(w):
            shape = jax.ShapeDtypeStruct((), "f")
            return (w - jax.pure_callback(lambda: np.float32(target), shape)) ** 2

        return jaxgd.minimize(cost, 0.0, learning_rate=0.5, steps=1, checkpoint=tmp_path)

    assert fit(1.0).params == fit(1.0).params == 1
    with pytest.raises(ValueError, match="in its cost"):
        fit(2.0)


@pytest.mark.parametrize("name", ["lr=[0.1,0.2]/run", "a*b?/{c}", "é 100%#1", "x/[y]"])
def test_a_folder_with_any_name_reads_back(tmp_path, name):
    fit = run(tmp_path / name)
    with no_steps():
        assert identical(run(tmp_path / name), fit)
    np.testing.assert_array_equal(jaxgd.load(tmp_path / name).params["out"], fit.params["out"])


def test_a_folder_that_could_not_be_read_is_refused_before_the_first_step(tmp_path):
    with no_steps(), pytest.raises(ValueError, match="backslash"):
        run(tmp_path / "a\\b")
