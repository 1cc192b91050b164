"""Jobs 8 to 10: linear models on a GPU, where the fused kernels run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.harness import Race, job
from benchmarks.jobs.descent import by_hand, compiled


def logistic(w, X, y):
    logits = X @ w
    return jnp.mean(jax.nn.softplus(logits) - y * logits)


@functools.partial(jax.jit, static_argnums=(0, 1))
def classification(n, d):
    """Made on the device, because the largest has 4 GB."""
    rows, noise = jax.random.split(jax.random.key(0))
    X = jax.random.normal(rows, (n, d))
    return X, (X @ jnp.linspace(-3, 3, d) / d**0.5 > jax.random.logistic(noise, (n,))).astype("f")


def one_run(n, d, steps, target):
    X, y = classification(n, d)
    start = jaxgd.Linear.zeros(d)
    hand = functools.partial(by_hand, logistic, steps, start.coef, optax.sgd(0.01))
    return Race(
        f"logistic {n:,}×{d}, {steps:,} steps",
        lambda: jaxgd.minimize(jaxgd.costs.logistic, start, X, y, steps=steps).params.coef,
        {"hand-written": compiled(hand, X, y)},
        target,
    )


@job("8", "gpu")
def small():
    yield one_run(512, 32, 10_000, target=6)
    yield one_run(512, 32, 100_000, target=6)


@job("9", "gpu")
def many_rates(n=262_144, d=64, lanes=1024, steps=200):
    X, y = classification(n, d)
    start, rates = jaxgd.Linear.zeros(d), np.geomspace(1e-2, 1, lanes, dtype="f")

    def ours():
        runs = jaxgd.sweep(jaxgd.costs.logistic, start, X, y, learning_rate=rates, steps=steps)
        return runs.params.coef

    def hand(rate, X, y):
        return by_hand(logistic, steps, start.coef, optax.sgd(rate), X, y)

    yield Race(
        f"logistic {n:,}×{d}, {lanes:,} rates, {steps} steps",
        ours,
        {"hand-written, vmapped": compiled(jax.vmap(hand, (0, None, None)), rates, X, y)},
        target=3.5,
    )


@job("10", "gpu")
def large():
    yield one_run(4_194_304, 256, 200, target=1.8)
