"""Every optimizer in optax and `optax.contrib` gives what a hand-written loop gives."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxgd
from tests.examples import assert_close, assert_equal, regression

STEPS, RATE = 7, 0.02
X, Y = (a.astype("f") for a in regression())
START = {"W": np.linspace(-1, 1, 6, dtype="f").reshape(3, 2), "v": np.array([0.5, -1], "f")}


def cost(params):
    return jnp.mean((jnp.tanh(X @ params["W"]) @ params["v"] - Y) ** 2)


def takes_a_rate(function):
    return (
        inspect.isfunction(function) and "learning_rate" in inspect.signature(function).parameters
    )


def named(module):
    """The optimizer functions, which take a rate and are not one of the pieces of another."""
    names = (name for name in dir(module) if not name.startswith(("_", "scale_by")))
    return {name: getattr(module, name) for name in names if takes_a_rate(getattr(module, name))}


def opaque_sam():
    return contrib.sam(optax.sgd(RATE), optax.sgd(0.01), opaque_mode=True)


FUNCTIONS = named(optax) | named(contrib)
READY = {
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=0),
    "polyak_sgd": lambda: optax.polyak_sgd(RATE),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(RATE), 2),
    "lookahead": lambda: optax.lookahead(optax.adam(RATE), 3, 0.5),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adam(RATE), 3),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(RATE),
    "partition": lambda: optax.partition(
        {0: optax.sgd(RATE), 1: optax.adam(RATE)}, {"W": 0, "v": 1}
    ),
    "sam": lambda: contrib.sam(optax.sgd(RATE), optax.sgd(0.01)),
    "opaque_sam": opaque_sam,
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0)),
    "reduce_on_plateau": lambda: optax.chain(optax.adam(RATE), contrib.reduce_on_plateau()),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(RATE), RATE),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.adam(RATE)),
}
NAMES = sorted({*FUNCTIONS, *READY} - {"dpsgd"})


def extras(name, params, value, gradient):
    if name == "sophia":
        return {"obj_fn": cost}
    if name == "opaque_sam":
        return {"grad_fn": lambda params, _: jax.grad(cost)(params)}
    if name == "lbfgs":
        return {"value": value, "grad": gradient, "value_fn": cost}
    return {"value": value} if name.startswith(("polyak", "momo", "reduce_on")) else {}


def by_hand(name, optimizer):
    paired = name == "lookahead"

    @jax.jit
    def step(params, state):
        value, gradient = jax.value_and_grad(cost)(params.fast if paired else params)
        updates, state = optimizer.update(
            gradient, state, params, **extras(name, params, value, gradient)
        )
        return optax.apply_updates(params, updates), state

    params = optax.LookaheadParams.init_synced(START) if paired else START
    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state = step(params, state)
    if name.startswith("schedule_free"):
        return contrib.schedule_free_eval_params(state, params)
    return params.slow if paired else params


def test_the_search_finds_them():
    assert {"sgd", "adam", "lbfgs", "muon", "sophia", "schedule_free_adamw"} <= FUNCTIONS.keys()


@pytest.mark.parametrize("name", NAMES)
def test_an_optimizer_gives_what_a_hand_written_loop_gives(name):
    if name in READY:
        options = {"optimizer": (optimizer := READY[name]())}
    else:
        options = {"optimizer": FUNCTIONS[name], "learning_rate": RATE}
        optimizer = FUNCTIONS[name](learning_rate=RATE)
    fit, expected = jaxgd.minimize(cost, START, steps=STEPS, **options), by_hand(name, optimizer)
    assert_close(fit.params, expected, 1e-5)
    assert_close(optax.tree.sub(fit.params, START), optax.tree.sub(expected, START), 0.02)
    assert fit.cost == pytest.approx(float(cost(expected)), rel=1e-5)


def test_an_optimizer_that_needs_each_rows_gradient_is_refused():
    with pytest.raises(TypeError, match="each row's gradient"):
        jaxgd.minimize(cost, START, optimizer=contrib.dpsgd(RATE, 1.0, 1.0, 0), steps=1)


def test_an_optimizer_whose_rate_is_optional_descends():
    optional = [
        function
        for function in FUNCTIONS.values()
        if inspect.signature(function).parameters["learning_rate"].default is None
    ]
    assert optax.adadelta in optional
    for function in optional:
        assert jaxgd.minimize(cost, START, optimizer=function, steps=STEPS).cost < cost(START)


@pytest.mark.parametrize("name", ["schedule_free", "lookahead"])
def test_an_averaging_optimizer_reports_its_average_and_continues_exactly(name):
    options = {"optimizer": READY[name](), "score": cost}
    whole = jaxgd.minimize(cost, START, steps=STEPS, **options)
    first = jaxgd.minimize(cost, START, steps=4, **options)
    assert_equal(jaxgd.minimize(cost, first, steps=STEPS - 4, **options).params, whole.params)
    expected = float(cost(by_hand(name, options["optimizer"])))
    assert [whole.score, whole.history.cost[-1]] == pytest.approx([expected] * 2, rel=1e-5)


def test_a_schedule_free_sweep_ranks_the_averages():
    rates = [0.01, 0.1, 0.5]
    options = {"optimizer": contrib.schedule_free_sgd, "learning_rate": rates, "steps": STEPS}
    expected = [float(cost(by_hand("schedule_free", contrib.schedule_free_sgd(r)))) for r in rates]
    assert jaxgd.sweep(cost, START, **options).cost == pytest.approx(expected, rel=1e-4)


def test_lbfgs_takes_16_bit_parameters():
    start = jnp.array([1, 2, 3], jnp.bfloat16)
    fit = jaxgd.minimize(lambda x: jnp.sum((x - 1) ** 2), start, optimizer=optax.lbfgs())
    assert (fit.params.dtype, list(fit.params)) == (jnp.bfloat16, [1, 1, 1])


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.sgd(0.1, 0.5)], ids=["adam", "ball"])
def test_a_linear_start_can_be_projected_and_continued(optimizer):
    def fit(start, steps):
        options = {"optimizer": optimizer, "project": optax.projections.projection_non_negative}
        return jaxgd.minimize(jaxgd.costs.least_squares, start, X, -Y, steps=steps, **options)

    start = jaxgd.Linear.zeros(3, intercept=True)
    assert_equal(fit(fit(start, 5), 5).params, fit(start, 10).params)
    assert fit(start, 10).params.intercept == 0
