"""Each kernel beside the XLA path, through the public calls, on sizes that fit no tile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import Linear, Status, costs
from tests.fastpaths.cases import both, by_hand, log_cosh, ridged, table

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


momentum = functools.partial(optax.sgd, momentum=0.9)
clipped = optax.chain(
    optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.01, 0.001, 500))
)


@pytest.mark.parametrize(
    ("n", "d", "cost", "options"),
    [
        (512, 32, ridged, {"steps": 700}),
        (3, 1, ridged, {"steps": 700, "optimizer": momentum}),
        (2047, 9, log_cosh, {"steps": 600, "optimizer": optax.adam, "tolerance": 1e-3}),
        (101, 131, ridged, {"steps": 700, "optimizer": clipped, "tolerance": 1e-3}),
        (401, 45, ridged, {"steps": 700, "l1": 0.02, "learning_rate": 0.1}),
        (300, 7, ridged, {"tolerance": 3e-4}),
    ],
)
def test_whole_loop(n, d, cost, options):
    both("whole_loop", jaxgd.minimize, cost, Linear.zeros(d, True), *table(n, d), **options)


@pytest.mark.parametrize("over", [{}, {"lam": [0.0, 1e3]}])
def test_whole_loop_on_a_reduced_quadratic(over):
    over = {"learning_rate": [0.01, 0.3, 1.0, 2.5, 1e3], **over}
    arguments = costs.least_squares, Linear.zeros(37, True), *table(20_011, 37)
    runs, _ = both("quadratic+whole_loop", jaxgd.sweep, *arguments, over=over, steps=600)
    assert (runs.status == Status.DIVERGED).sum() == 2 * len(over)


def test_whole_loop_on_slices_at_odd_offsets():
    def cost(params):
        w = jnp.concatenate([params["a"], params["b"][None], params["c"]])
        return jnp.sum(10 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2) + jnp.max(w[3:137])

    start = {"a": jnp.linspace(-1, 1, 5), "b": 0.5, "c": jnp.linspace(0, 0.9, 135)}
    both("whole_loop", jaxgd.minimize, cost, start, steps=20, learning_rate=1e-3)


def test_whole_loop_freezes_a_lane_at_its_first_nan():
    def cost(w):
        return jnp.sum(w[1:] ** 2) - jnp.log(w[0]) + 5 * w[0]

    options = {"learning_rate": [0.001, 0.1, 0.3], "steps": 600}
    ours, theirs = both("whole_loop", jaxgd.sweep, cost, jnp.ones(3), **options)
    assert ours.status[-1] == Status.NON_FINITE
    np.testing.assert_array_equal(ours.steps, theirs.steps)


@pytest.mark.parametrize(("n", "d"), [(1_200_011, 7), (90_001, 100), (8209, 1030)])
def test_one_pass(n, d):
    both("one_pass", jaxgd.minimize, ridged, Linear.zeros(d, True), *table(n, d), steps=530)


@pytest.mark.parametrize(
    ("n", "d", "lanes"), [(130_003, 5, 17), (20_011, 64, 130), (17_001, 100, 129)]
)
def test_many_lanes(n, d, lanes):
    over = {"learning_rate": np.geomspace(0.01, 2, lanes)}
    both(
        "many_lanes", jaxgd.sweep, ridged, Linear.zeros(d, True), *table(n, d), over=over, steps=530
    )


def test_many_lanes_to_convergence():
    over = {"learning_rate": np.geomspace(0.1, 2, 20), "lam": [0.0, 100.0, 1e4]}
    arguments = costs.logistic, Linear.zeros(20, True), *table(40_001, 20)
    both("many_lanes", jaxgd.sweep, *arguments, over=over, tolerance=3e-4)


@pytest.mark.parametrize(
    ("path", "n", "lanes"),
    [("whole_loop", 333, 5), ("one_pass", 400_003, 1), ("many_lanes", 200_003, 17)],
)
def test_a_cost_written_by_hand(path, n, lanes):
    start = {"w": jnp.zeros(22), "b": 0.0, "scale": 0.0}
    over = {"delta": np.linspace(0.5, 2, lanes)}
    both(path, jaxgd.sweep, by_hand, start, *table(n, 22), over=over, steps=100)


def test_a_sweep_on_a_chosen_device():
    options = {"learning_rate": [0.1, 1.0], "steps": 10, "devices": jax.devices()[:1]}
    both("whole_loop", jaxgd.sweep, ridged, Linear.zeros(3), *table(50, 3), **options)


def test_what_no_kernel_can_do_takes_the_xla_path():
    X, y = table(400_003, 22)
    wavy = costs.linear_model(lambda z, y: jnp.sin(z - y))
    assert jaxgd.minimize(wavy, Linear.zeros(22), X, y, steps=3).path == "loop"
