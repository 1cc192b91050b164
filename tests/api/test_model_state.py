"""Model state and the other values that functions get by name, against hand-written loops."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status
from tests.saving import folders_left_by_kills

rng = np.random.default_rng(0)
X = np.float32(rng.normal(size=(64, 3)) * [1, 30, 0.01] + [5, -200, 0])
y = np.float32(X @ [1, 0.1, 50] + 15 + rng.normal(size=64) / 10)
ADAMW = functools.partial(optax.adamw, weight_decay=0.1)
STEPS = 20


def batch_at(step):
    rows = np.random.default_rng(step).choice(64, 16)
    return X[rows], y[rows]


def noise_key(step, seed=0):
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 2**31 - 2), step)


def by_hand(loss, params, state, rate, data=batch_at, keyed=False):
    optimizer = ADAMW(rate)

    @jax.jit
    def update(params, state, moments, key, *batch):
        keywords = {"key": key} if keyed else {}
        gradient, state = jax.grad(loss, has_aux=True)(params, *batch, state, **keywords)
        change, moments = optimizer.update(gradient, moments, params)
        return optax.apply_updates(params, change), state, moments

    moments = optimizer.init(params)
    for step in range(STEPS):
        params, state, moments = update(params, state, moments, noise_key(step), *data(step))
    return params, state


def assert_same(ours, theirs, tolerance=2e-3):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        if jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert_allclose(a, b, rtol=tolerance, atol=tolerance / 10)


def flax_nnx():
    from flax import nnx

    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
    graph, params, rest = nnx.split(nnx.Sequential(*layers), nnx.Param, ...)

    def loss(params, X, y, model_state):
        model = nnx.merge(graph, params, model_state, copy=True)
        return jnp.mean((model(X)[:, 0] - y) ** 2), nnx.split(model, nnx.Param, ...)[2]

    return loss, params, rest, False


def flax_linen():
    from flax import linen

    layers = [linen.BatchNorm(False), linen.Dropout(0.2, deterministic=False), linen.Dense(1)]
    model = linen.Sequential(layers)
    state = model.init(jax.random.key(0), X)

    def loss(params, X, y, model_state, key):
        variables = {"params": params, **model_state}
        out, model_state = model.apply(variables, X, rngs=key, mutable=["batch_stats"])
        return jnp.mean((out[:, 0] - y) ** 2), model_state

    return loss, state.pop("params"), state, True


class Network(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    out: eqx.nn.Linear

    def __init__(self):
        self.norm, self.dropout = eqx.nn.BatchNorm(3, "rows", mode="batch"), eqx.nn.Dropout(0.2)
        self.out = eqx.nn.Linear(3, "scalar", key=jax.random.key(0))

    def __call__(self, x, state, key):
        x, state = self.norm(x, state)
        return self.out(self.dropout(x, key=key)), state


def equinox():
    model, state = eqx.nn.make_with_state(Network)()
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, X, y, model_state, key):
        rows = jax.vmap(eqx.combine(params, static), (0, None, 0), (0, None), axis_name="rows")
        out, model_state = rows(X, model_state, jax.random.split(key, len(X)))
        return jnp.mean((out - y) ** 2), model_state

    return loss, params, state, True


@pytest.mark.parametrize("library", [flax_nnx, flax_linen, equinox])
def test_a_model_trains_as_in_a_hand_written_loop_and_goes_on_from_a_folder(library, tmp_path):
    loss, params, state, keyed = library()
    expected = by_hand(loss, params, state, 0.05, keyed=keyed)
    options = {"optimizer": ADAMW, "steps": STEPS // 2}
    jaxgd.sweep(
        loss, params, jaxgd.stream(batch_at), model_state=state, learning_rate=[1e-3, 0.05],
        checkpoint=tmp_path, **options,
    )  # fmt: skip
    stored = jaxgd.load(tmp_path, like=(params, state))
    runs = jaxgd.sweep(loss, stored, jaxgd.stream(batch_at), **options)
    assert_same((runs[1].params, runs[1].model_state), expected)
    assert {len(leaf) for leaf in jax.tree.leaves(runs.model_state)} == {2}
    if library is not flax_linen:  # which has only dicts
        with pytest.raises(ValueError, match=r"model state has a State .* `like` has none"):
            jaxgd.load(tmp_path, like=params)


def centred(w, X, y, model_state):
    mean, count = model_state["mean"], model_state["count"]
    state = {"mean": mean + (X.mean(0) - mean) / (count + 1), "count": count + 1}
    return jnp.mean(((X - state["mean"]) / X.std(0) @ w - y) ** 2), state


START, STATE = np.zeros(3, "f"), {"mean": np.zeros(3), "count": 0}


def test_a_state_is_neither_trained_nor_decayed(fast):
    options = {"optimizer": ADAMW, "learning_rate": 0.1, "steps": STEPS, "fast": fast}
    fit = jaxgd.minimize(centred, START, X, y, model_state=STATE, **options)
    assert_allclose(fit.model_state["mean"], X.mean(0), rtol=1e-5)
    assert (fit.model_state["count"], fit.model_state["count"].dtype) == (STEPS, np.int32)
    assert_same(fit.params, by_hand(centred, START, STATE, 0.1, lambda _: (X, y))[0])
    assert fit.cost == pytest.approx(float(centred(fit.params, X, y, fit.model_state)[0]), 1e-4)


def test_a_killed_sweep_resumes_with_each_lanes_state(tmp_path):
    def state(key, shift):
        return {"mean": shift + jax.random.normal(key, (3,)), "count": 5}

    def run(**options):
        over = {"learning_rate": [0.01, 0.1], "shift": [0.0, 1e3], "seed": [0, 1]}
        options |= {"model_state": state, "batch_size": 16, "steps": 12}
        return jaxgd.sweep(centred, START, X, y, over=over, optimizer="adam", **options)

    whole, folders = folders_left_by_kills(run, tmp_path, 5)
    resumed = run(checkpoint=folders[0])
    assert_array_equal(resumed.model_state["mean"], whole.model_state["mean"])
    assert_array_equal(resumed.params, whole.params)
    first = state(jax.random.key(1), 1e3)["mean"]  # 12 batches are 3 epochs
    assert_allclose(whole[3].model_state["mean"], (5 * first + 12 * X.mean(0)) / 17, rtol=1e-4)


def test_early_stopping_gives_the_state_of_the_best_step():
    def score(w, model_state, step):
        return abs(step - 16.0) + abs(model_state["count"] - step)

    fit = jaxgd.minimize(centred, START, X, y, model_state=STATE, steps=99, score=score, patience=9)
    assert (fit.best_step, fit.model_state["count"], fit.score) == (16, 16, 0)


def test_a_derivative_goes_through_the_state():
    def cost(w, model_state):
        return (w - model_state) ** 2 / 2, model_state / 2

    def end(first):
        fit = jaxgd.minimize(cost, 0.0, model_state=first, learning_rate=0.5, steps=2)
        return fit.params + fit.model_state

    assert jax.value_and_grad(end)(1.0) == (0.75, 0.75)  # w is s / 2, then s / 4 + s / 4


def test_metrics_follow_the_state():
    def cost(w, model_state):
        return w**2, (model_state + 1, {"seen": model_state})

    fit = jaxgd.minimize(cost, 1.0, model_state=0, has_aux=True, steps=3)
    assert_array_equal(fit.history["seen"], range(4))


def test_a_state_that_turns_to_nan_is_reported():
    with pytest.raises(jaxgd.ConvergenceError, match=r"model_state\['v'\] is nan"):
        jaxgd.minimize(
            lambda w, model_state: (w**2, {"v": jnp.sqrt(model_state["v"] - 1)}), 1.0,
            model_state={"v": 2.0}, steps=9,
        )  # fmt: skip


@pytest.mark.parametrize(
    ("cost", "options", "message"),
    [
        (lambda w: w**2, {}, "needs a parameter `model_state`"),
        (lambda w, model_state: w**2, {}, r"must return \(cost, model_state\)"),
        (lambda w, model_state: (w**2, {"a": 1.0, "b": 2}), {}, r"also has model_state\['b'\]"),
        (lambda w, model_state: (w**2, (model_state, {})), {}, "pass has_aux=True"),
        (lambda w, model_state: (w**2, {"a": w}), {}, r"\['a'\] goes into the cost as int32"),
        (lambda w, model_state: (w**2, model_state), {"model_state": None}, "the run has none"),
        (lambda w, model_state: (w**2, model_state), {"steps": None}, "Pass steps="),
        (lambda w, model_state: (w**2, model_state), {"optimizer": "newton"}, "optax optimizer"),
        (lambda w, model_state: (w**2, model_state), {"model_state": ["a"]}, "must be a number"),
    ],
)
def test_a_misused_state_is_refused(cost, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgd.minimize(cost, 1.0, **{"model_state": {"a": 0}, "steps": 2} | options)


def test_a_continued_run_does_not_take_a_second_state():
    fit = jaxgd.minimize(centred, START, X, y, model_state=STATE, steps=2)
    with pytest.raises(ValueError, match="has its own model state"):
        jaxgd.minimize(centred, fit, X, y, model_state=STATE, steps=2)


def test_the_cost_gets_the_step_and_a_growing_term_is_not_divergence(run):
    def annealed(w, step):
        return (w - step) ** 2 / 2 + jnp.exp(step / 4)

    fit = run(annealed, 0.0, learning_rate=1.0, steps=200)
    assert (fit.status, fit.params) == (Status.COMPLETED, 199)
    assert_allclose(fit.history.cost[1:], 0.5 + np.exp(np.arange(1, 201) / 4), rtol=1e-5)
    assert run(annealed, 0.0, learning_rate=2.5, steps=200).status == Status.DIVERGED


def test_a_default_or_a_bound_step_is_left_alone():
    for cost in (lambda w, step=7: (w - step) ** 2, functools.partial(_with_step, step=7)):
        assert jaxgd.minimize(cost, 0.0, learning_rate=0.5, steps=1).params == 7


def _with_step(w, step):
    return (w - step) ** 2


def test_the_score_and_the_records_get_the_optimizers_state():
    optimizer = optax.sgd(0.25, momentum=0.5)

    def velocity(w, opt_state):
        return optax.tree.get(opt_state, "trace")

    options = {"score": velocity, "record": {"trace": velocity, "at": lambda w, step: step}}
    fit = jaxgd.minimize(lambda w: w**2, 8.0, optimizer=optimizer, steps=3, **options)
    assert_array_equal(fit.history["at"], range(4))
    assert fit.score == fit.history["trace"][-1] == 16 / 4 + 8 / 2 + 0  # w is 8, 4 and 0
