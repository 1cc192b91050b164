"""The same code never compiles twice, and changed numbers never give a stale result."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from tests.examples import X, Y, line

_events, _names = [], set()
jax.monitoring.register_event_duration_secs_listener(lambda *_, **e: _names.add(e.get("fun_name")))
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: _events.append(name))


@contextlib.contextmanager
def lowerings():
    """Yields a list that ends up with an entry for each program that JAX traced and lowered."""
    found = []
    _events.clear()
    yield found
    found += [name for name in _events if name.endswith("jaxpr_to_mlir_module_duration")]


def test_the_count_sees_a_compile():
    with lowerings() as found:
        jax.jit(lambda x: x + 1)(np.float32(1))
    assert len(found) == 1


@pytest.mark.parametrize(
    "call", [jaxgd.minimize, functools.partial(jaxgd.sweep, over={"seed": [0, 1]})]
)
def test_new_numbers_and_fresh_lambdas_do_not_recompile(call, fast):
    def run(rate, scale, y):
        call(lambda *a: scale * line(*a) + 0.0, (0, 0), X, y, learning_rate=rate, fast=fast)
        call(lambda *a: scale * line(*a) + 0.0, (0, 0), X, y, optimizer=optax.adam(rate), fast=fast)

    run(0.01, 1.5, Y)
    with lowerings() as found:
        run(0.02, 1.0, 2 * Y)
    assert not found


def test_a_new_length_and_a_custom_rule_do_not_recompile(own_tuning):
    def run(steps):
        jaxgd.minimize(lambda w: jax.nn.relu(w) ** 2, 1, steps=steps)

    run(10)
    with lowerings() as found:
        run(5000)
    assert not found


def one_step(cost, **options):
    """From zero at rate 1, a step goes to minus the gradient."""
    return -float(jaxgd.minimize(cost, 0, **{"learning_rate": 1, **options}, steps=1).params)


def test_a_changed_closure_is_seen(dtype):
    number, array, failures = 1.0, np.ones(3), []

    def cost(w):
        return jnp.sum(w * array) * number

    assert one_step(cost) == 3
    number = 2.0
    assert one_step(cost) == 6
    with pytest.raises(jaxgd.ConvergenceError) as caught:
        jaxgd.minimize(cost, np.nan, learning_rate=1, steps=1)
    failures.append(caught.value)  # as a notebook keeps the last error, and all that it refers to
    array[0] = 3
    assert one_step(cost) == 10


def test_a_change_in_an_array_of_a_nested_function_is_seen():
    array = np.ones(3)

    def cost(w):
        return jax.jit(lambda w: jnp.sum(w * array))(w)

    assert one_step(cost) == 3
    array[0] = 3
    assert one_step(cost) == 5


def test_a_change_inside_a_nested_function_is_seen():
    def nested(number):
        return lambda w: jax.jit(lambda w: w * number)(w)

    assert [one_step(nested(number)) for number in (2.0, 3.0)] == [2, 3]


def test_a_change_in_a_derivative_rule_is_seen():
    slope = 2.0

    @jax.custom_vjp
    def steered(w):
        return w

    steered.defvjp(lambda w: (w, None), lambda _, push: (push * slope,))
    assert one_step(steered) == 2
    slope = 3.0
    assert one_step(steered) == 3


def test_a_change_behind_a_schedule_is_seen():
    rates = [1.0]
    optimizer = optax.sgd(lambda step: rates[0])
    assert one_step(lambda w: w, learning_rate=None, optimizer=optimizer) == 1
    rates[0] = 2.0
    assert one_step(lambda w: w, learning_rate=None, optimizer=optimizer) == 2


def test_costly_steps_compile_no_verdict_rule(own_tuning, tune):
    """Each program is a part that depends on the cost. A loop that judged would be `advance`."""
    tune(host_parameters=2**16)
    A = np.linalg.qr(np.random.default_rng(0).normal(size=(512, 512)))[0].astype("f")
    _names.clear()
    fit = jaxgd.minimize(
        lambda w, A: jnp.mean(jnp.cosh((w - 1) * A @ A.T)), 0.5, A, learning_rate=200
    )
    assert fit.params == pytest.approx(1, rel=1e-3)
    assert {"jit(_steps)", "jit(measure)"} <= _names
    assert not _names & {"jit(begin)", "jit(advance)", "jit(certified)", "jit(conclude)"}


def test_a_function_that_is_reloaded_in_place_gets_its_new_keywords():
    def cost(w):
        return w

    assert one_step(cost) == 1
    cost.__code__ = (lambda w, key: w * (2 + 0 * jax.random.normal(key))).__code__
    assert one_step(cost) == 2
