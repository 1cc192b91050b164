"""Counts what a warm call costs on an accelerator, whatever its steps: launches and waits."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd.core.backend import to_host
from jaxgd.core.tuning import ACCELERATOR

X = jnp.asarray(np.random.default_rng(0).normal(size=(20, 3)), "f")


def cost(w, X):
    return jnp.mean(jnp.cosh(X @ w - 1))


def waits(call):
    """How often the host reads an array from the device that it has not read or asked for."""
    count, asked = 0, []

    def watch(frame, event, _):
        nonlocal count
        if event == "call" and frame.f_code.co_name in (to_host.__name__, "prefetch"):
            leaves = jax.tree.leaves(frame.f_locals["tree"])
            new = [x for x in leaves if isinstance(x, jax.Array) and not any(x is y for y in asked)]
            is_early = frame.f_code.co_name == "prefetch" and frame.f_back.f_code.co_name != "fetch"
            count += bool(new) and not is_early
            asked.extend(new)

    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


def launches(call, folder):
    with jax.profiler.trace(folder):
        call()
    profile = jax.profiler.ProfileData.from_file(str(next(folder.glob("**/*.xplane.pb"))))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    spans = [(e.start_ns, e.end_ns) for e in events if e.name.startswith("PjitFunction(")]
    return sum(not any(a < first and last < b for a, b in spans) for first, last in spans)


def sweep(lanes, **options):
    rates = np.geomspace(1e-3, 0.1, lanes)
    return lambda: jaxgd.sweep(cost, np.zeros(3), X, learning_rate=rates, steps=320, **options)


@pytest.fixture(autouse=True)
def _as_on_an_accelerator(tune):
    tune(**ACCELERATOR | {"hopper": False, "shrink_operations": 0})


def test_a_short_call_waits_twice(tmp_path):
    for call in sweep(16), lambda: jaxgd.minimize(cost, np.zeros(3), X, steps=320):
        call()
        assert waits(call) == 2  # for the steps, and for the outcome
    assert 3 <= launches(call, tmp_path) <= 7


def test_pruning_waits_for_each_rung_and_not_for_each_lane():
    few, many = sweep(32, prune=True), sweep(512, prune=True)
    few(), many()
    assert 4 < waits(few) == waits(many) <= 3 * 4 + 3
