"""A trace is reused only where nothing that the function reads can have changed."""

import dataclasses
import functools
import itertools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgd
from jaxgd.core.tracing.recipes import once
from jaxgd.core.tracing.staging import stage

SCALE, TABLE, ARRAY = 2.0, {"scale": [2.0]}, np.full(1, 2.0)
config = types.ModuleType("config")
config.scale = 2.0
holder = types.SimpleNamespace(scale=2.0)
here = sys.modules[__name__]


def traced(function, argument=np.float32(1)):  # noqa: B008
    return once(lambda: stage(function, argument), function, argument, argument)


def scaled(x):
    return SCALE * x


def with_default(x, scale=2.0):
    return scale * x


def with_attribute(x):
    return with_default.scale * x


with_default.scale = 2.0


def importing(x):
    from tests.core.test_recipes import SCALE

    return SCALE * x


@pytest.mark.parametrize(
    ("function", "owner", "name", "value"),
    [
        (scaled, here, "SCALE", 3.0),
        (lambda x: scaled(x), here, "SCALE", 3.0),
        (lambda x: scaled(x), here, "scaled", lambda x: 3 * x),
        (lambda x: scaled(x), scaled, "__code__", (lambda x: 3 * x).__code__),
        (lambda x: sum(SCALE * v for v in [x]), here, "SCALE", 3.0),
        (lambda x: jax.vmap(scaled)(x[None])[0], here, "SCALE", 3.0),
        (jax.grad(lambda x: scaled(x) * x / 2), here, "SCALE", 3.0),
        (functools.partial(lambda f, x: f(x), scaled), here, "SCALE", 3.0),
        (lambda x: globals()["SCALE"] * x, here, "SCALE", 3.0),
        (lambda x: with_default.__globals__["SCALE"] * x, here, "SCALE", 3.0),
        (importing, here, "SCALE", 3.0),
        (with_default, with_default, "__defaults__", (3.0,)),
        (with_attribute, with_default, "scale", 3.0),
        (lambda x: config.scale * x, config, "scale", 3.0),
        (lambda x: (jnp if x.ndim else config).scale * x, config, "scale", 3.0),
        (lambda x: holder.scale * x, holder, "scale", 3.0),
        (lambda x: jax.nn.relu(2 * x), jax.nn, "relu", lambda x: 1.5 * x),
        (lambda x: TABLE["scale"][0] * x, TABLE["scale"], 0, 3.0),
        (lambda x: ARRAY[0] * x, ARRAY, 0, 3.0),
    ],
)
def test_every_change_is_seen(function, owner, name, value, monkeypatch):
    assert traced(function)(1.0) == 2
    if isinstance(name, str):
        monkeypatch.setattr(owner, name, value)
    else:
        owner[name] = value
    assert traced(function)(1.0) == 3
    if not isinstance(name, str):
        owner[name] = 2.0


@given(st.lists(st.sampled_from([0.0, -0.0, 1, 1.0, True, 2.5, -np.inf]), min_size=2, max_size=4))
def test_equal_numbers_of_another_sign_or_type_are_told_apart(numbers):
    for number in numbers:
        staged = traced(lambda x, number=number: jnp.full(1, number))
        assert staged(1.0).tobytes() == jnp.full(1, number).tobytes()


def test_a_function_that_counts_or_reads_a_file_is_traced_each_time(tmp_path):
    calls, counter, path = 0, itertools.count(1), str(tmp_path / "scale.npy")

    def counting(x):
        nonlocal calls
        calls += 1
        return calls * x

    for expected in (1, 2):
        np.save(path, np.float32(expected))
        for function in (counting, lambda x: next(counter) * x, lambda x: jnp.load(path) * x):
            assert traced(function)(1.0) == expected


def test_a_new_rule_for_a_library_function_is_seen():
    sign = jax.custom_jvp(jnp.sign)
    for slope in (1.0, 2.0):
        sign.defjvp(lambda x, t, slope=slope: (jnp.sign(x[0]), slope * t[0]))
        assert jax.grad(traced(lambda x: sign(x)))(1.0) == slope


def test_a_method_of_the_parameters_is_followed():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        w: float

    for slope in (1.0, 2.0):
        Model.loss = lambda self, slope=slope: slope * self.w
        fit = jaxgd.minimize(lambda model: model.loss(), Model(0.0), learning_rate=1, steps=1)
        assert fit.params.w == -slope


def test_the_settings_of_jax_are_seen():
    def function(x):
        return jnp.ones(())

    assert traced(function).result.dtype == np.float32
    with jax.enable_x64(True):
        assert traced(function).result.dtype == np.float64
    for size in (2, 3):
        count = jax.vmap(lambda _: traced(lambda x: jax.lax.axis_size("i"))(1.0), axis_name="i")
        assert count(jnp.zeros(size))[0] == size


def network_loss(w):
    logits = jax.nn.relu(jnp.stack([scaled(w), with_default(w, scale=3.0)]))
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.int32(0))


def test_ordinary_code_is_traced_once_for_each_dtype():
    assert traced(network_loss) is traced(network_loss)
    assert traced(network_loss, np.float16(1)).result.dtype == np.float16
