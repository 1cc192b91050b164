"""Sweeps of costs that are not quadratic, beside a vmapped hand-written loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.harness import Race, job
from benchmarks.jobs.descent import by_hand, compiled, logistic


def rates_race(title, cost, start, data, optimizer, lanes, steps, target, highest=3e-3):
    start, data = jax.tree.map(jnp.asarray, (start, data))
    rates = np.geomspace(highest / 30, highest, lanes, dtype=jax.tree.leaves(start)[0].dtype)
    options = {"optimizer": optimizer, "learning_rate": rates, "steps": steps}

    def hand(rate, data):
        return by_hand(cost, steps, start, optimizer(rate), *data)

    return Race(
        f"{title}, {lanes:,} rates, {steps:,} steps",
        lambda: jaxgd.sweep(cost, start, *data, **options).params,
        {"hand-written, vmapped": compiled(jax.vmap(hand, (0, None)), rates, data)},
        target,
    )


def classifier(params, X, y):
    first, bias, last = params
    logits = jnp.tanh(X @ first + bias) @ last
    return jnp.mean(
        jax.nn.logsumexp(logits, 1) - jnp.sum(logits * jax.nn.one_hot(y, last.shape[1]), 1)
    )


def damped_wave(params, t, y):
    height, damping, frequency, phase = params
    return jnp.mean((height * jnp.exp(-damping * t) * jnp.cos(frequency * t + phase) - y) ** 2)


@job("16", "cpu")
def any_cost():
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype="f")
    for n, d, *rest in (2048, 9, 128, 1000, 3), (704, 24, 304, 1000, 2.3), (60_000, 8, 64, 100, 3):
        X = normal((n, d))
        data = X, (X[:, 0] + normal(n) > 0).astype("f")
        yield rates_race(f"logistic {n:,}×{d}", logistic, np.zeros(d, "f"), data, optax.adam, *rest)
    networks = (
        (256, 32, 32, 10, 256, 100, 4),
        (24, 20, 6, 2, 512, 1000, 8),
        (1024, 64, 128, 10, 32, 30, 2.3),
    )
    for n, d, h, k, *rest in networks:
        start = normal((d, h)) / d**0.5, np.zeros(h, "f"), np.zeros((h, k), "f")
        data = normal((n, d)), normal((n, k)).argmax(1)
        yield rates_race(
            f"network {d}-{h}-{k} on {n:,} rows", classifier, start, data, optax.adamw, *rest
        )
    t = np.linspace(0, 5, 192, dtype="f")
    data, start = (
        (t, 2 * np.exp(-t / 2) * np.cos(3 * t) + normal(192) / 10),
        [*np.float32([1, 1, 2.8, 0.1])],
    )
    yield rates_race(
        "damped wave on 192 points", damped_wave, start, data, optax.adam, 1024, 500, 4
    )
