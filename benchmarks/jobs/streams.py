"""Training on batches that come from Python, beside a hand-written loop over the same source."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.harness import Race, job
from jaxgd.core.precision import accurate_products


def loss(params, X, y):
    logits = jax.nn.relu(X @ params[0]) @ params[1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def race(features, width, size, steps, rates, source_repeats=1):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, features)).astype("f")
    y = np.int32((X @ rng.normal(size=(features, 10))).argmax(1))
    start = [np.float32(rng.normal(size=s) / s[0] ** 0.5) for s in ((features, width), (width, 10))]
    rates = np.geomspace(1e-3, 1e-2, rates, dtype="f")

    def source(step):
        for _ in range(source_repeats):  # as an augmentation would take
            rows = np.random.default_rng(step).integers(len(X), size=size)
            batch = X[rows], y[rows]
        return batch

    def update(params, state, rate, X, y):
        change, state = optax.sgd(rate, 0.9).update(jax.grad(loss)(params, X, y), state)
        return optax.apply_updates(params, change), state

    many = len(rates) > 1
    step = jax.vmap(update, (0, 0, 0, None, None)) if many else update
    step, own = jax.jit(step, donate_argnums=(0, 1)), jnp.asarray(rates if many else rates[0])

    @accurate_products()
    def by_hand():
        params = [jnp.array(np.broadcast_to(w, own.shape + w.shape)) for w in start]
        state = optax.sgd(1.0, 0.9).init(params)
        for number in range(steps):
            params, state = step(params, state, own, *source(number))
        return params

    def ours():
        run, rate = (jaxgd.sweep, rates) if many else (jaxgd.minimize, rates[0])
        stream = jaxgd.stream(source)
        return run(
            loss, start, stream, optimizer="momentum", learning_rate=rate, steps=steps
        ).params

    title = f"network {features}-{width}-10, batches of {size}, {len(rates)} rates, {steps:,} steps"
    return Race(title + ", slow source" * (source_repeats > 1), ours, {"by hand": by_hand}, 1, 0.03)


@job("streams", "cpu", "gpu")
def streams():
    yield race(20, 32, 32, 5000, 1)
    yield race(20, 32, 32, 500, 1, source_repeats=100)
    yield race(784, 256, 128, 1000, 1)
    yield race(3072, 64, 512, 200, 1)
    yield race(64, 64, 64, 1000, 32)
