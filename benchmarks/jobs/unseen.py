"""Sweeps of costs as researchers write them, at sizes that no threshold was set by."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxgd
from benchmarks.harness import Race, job
from benchmarks.jobs.descent import compiled
from jaxgd.problem.functions import SHUFFLE, derived_key

RNG = np.random.default_rng(0)
MOMENTUM = functools.partial(optax.sgd, momentum=0.9)


class Study(NamedTuple):
    title: str
    cost: Callable
    start: Any
    data: tuple
    optimizer: Callable
    rates: int
    steps: int
    batch_size: int | None = None
    seeds: int = 1


def normal(*shape):
    return RNG.normal(size=shape)


def layers(*widths):
    return [(normal(a, b) / a**0.5, np.zeros(b)) for a, b in itertools.pairwise(widths)]


def forward(params, x, activation):
    for weights, bias in params[:-1]:
        x = activation(x @ weights + bias)
    return x @ params[-1][0] + params[-1][1]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def labelled(n, d, classes):
    X = normal(n, d)
    return X, (X @ normal(d, classes) + normal(n, classes)).argmax(1)


def clipped(learning_rate):
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, 20, 400)
    adam = optax.adamw(lambda step: learning_rate * schedule(step))
    return optax.chain(optax.clip_by_global_norm(1.0), adam)


def studies():
    def poisson(w, X, y):
        return jnp.mean(jnp.exp(X @ w) - y * (X @ w))

    data = normal(1777, 13), RNG.poisson(2, 1777).astype(float)
    yield Study("Poisson 1,777×13", poisson, np.zeros(13), data, optax.rmsprop, 45, 1500)

    def softmax(params, X, y):
        return cross_entropy(forward(params, X, None), y)

    yield Study(
        "softmax 901×21, 7 classes", softmax, layers(21, 7), labelled(901, 21, 7), MOMENTUM, 50, 300
    )

    def relu(params, X, y):
        return cross_entropy(forward(params, X, jax.nn.relu), y)

    title, data = "ReLU network 15-40-24-5, batches of 50", labelled(3000, 15, 5)
    yield Study(title, relu, layers(15, 40, 24, 5), data, optax.adam, 40, 400, 50)
    yield Study(f"{title}, 4 seeds", relu, layers(15, 40, 24, 5), data, clipped, 12, 400, 50, 4)

    def normed(params, X, y):
        predictions = forward(params, X, lambda h: jax.nn.gelu(jax.nn.standardize(h)))
        return optax.huber_loss(predictions[:, 0], y).mean()

    data = normal(333, 6), normal(333)
    yield Study(
        "GELU network 6-19-19-1 with layer norm",
        normed,
        layers(6, 19, 19, 1),
        data,
        optax.adamw,
        33,
        200,
    )

    def embedded(params, tokens, y):
        return cross_entropy(forward(params[1], params[0][tokens].mean(1), jax.nn.silu), y)

    start, data = (
        (normal(97, 12), layers(12, 16, 4)),
        (RNG.integers(97, size=(500, 5)), RNG.integers(4, size=500)),
    )
    yield Study("embeddings of 97 tokens", embedded, start, data, optax.adam, 24, 300)

    def ratings(params, users, items, y):
        return jnp.mean((jnp.sum(params[0][users] * params[1][items], 1) - y) ** 2)

    start, data = (
        (normal(120, 6) / 3, normal(75, 6) / 3),
        (RNG.integers(120, size=2500), RNG.integers(75, size=2500), normal(2500)),
    )
    yield Study("factorisation of 2,500 ratings", ratings, start, data, optax.adagrad, 64, 200)

    def low_rank(params, M):
        return jnp.mean((params[0] @ params[1] - M) ** 2)

    start = normal(90, 5) / 3, normal(5, 61) / 3
    yield Study(
        "factorisation of a 90×61 matrix", low_rank, start, (normal(90, 61),), optax.adam, 100, 400
    )

    def peaks(p, x, y):
        shapes = p["height"] * jnp.exp(-(((x[:, None] - p["centre"]) / p["width"]) ** 2))
        return jnp.mean((shapes.sum(1) + p["floor"] - y) ** 2)

    x = np.linspace(0, 10, 257)
    start = {
        "height": np.ones(3),
        "centre": np.array([2.0, 5, 8]),
        "width": np.ones(3),
        "floor": 0.0,
    }
    yield Study(
        "three peaks on 257 points", peaks, start, (x, np.sin(x) ** 2), optax.adam, 200, 600
    )

    def logistic(w, X, y):
        return optax.sigmoid_binary_cross_entropy(X @ w, y).mean()

    X, y = labelled(5000, 30, 2)
    yield Study(
        "logistic 5,000×30, batches of 64, 3 seeds",
        logistic,
        np.zeros(30),
        (X, y * 1.0),
        optax.sgd,
        37,
        2000,
        64,
        3,
    )


def further_studies():
    def recurrent(params, sequences, y):
        def cell(h, x):
            return jnp.tanh(forward(params[:1], jnp.concatenate([h, x], 1), None)), None

        h, _ = lax.scan(cell, jnp.zeros((len(y), 10), y.dtype), sequences.swapaxes(0, 1))
        return jnp.mean((forward(params[1:], h, None)[:, 0] - y) ** 2)

    start, data = layers(13, 10) + layers(10, 1), (normal(110, 12, 3), normal(110))
    yield Study("recurrent network on 12 time steps", recurrent, start, data, optax.adam, 48, 150)

    def attention(params, tokens, y):
        q, k, v = (tokens @ weights for weights, _ in params[:3])
        mixed = jax.nn.softmax(jnp.einsum("nid,njd->nij", q, k) / 3) @ v
        return cross_entropy(forward(params[3:], (tokens + mixed).mean(1), None), y)

    start, data = layers(9, 9, 9, 9, 3), (normal(700, 7, 9), RNG.integers(3, size=700))
    yield Study("attention, batches of 40", attention, start, data, optax.adamw, 32, 200, 40)

    def convolutional(params, images, y):
        maps = jax.nn.relu(lax.conv(images, params[0], (2, 2), "SAME"))
        return cross_entropy(forward(params[1], maps.reshape(len(y), -1), None), y)

    start, data = (
        (normal(6, 2, 3, 3) / 4, layers(150, 4)),
        (normal(130, 2, 10, 10), RNG.integers(4, size=130)),
    )
    yield Study("convolutions of 10×10 images", convolutional, start, data, MOMENTUM, 24, 100)

    def mixture(p, X):
        z = (X[:, None] - p["means"]) * jnp.exp(-p["scales"])
        densities = jax.nn.log_softmax(p["weights"]) - jnp.sum(z**2 / 2 + p["scales"], -1)
        return -jax.nn.logsumexp(densities, 1).mean()

    start = {"means": normal(4, 3), "scales": np.zeros((4, 3)), "weights": np.zeros(4)}
    yield Study("mixture of 4 Gaussians", mixture, start, (normal(1234, 3),), optax.adam, 56, 250)

    def epidemic(rates, cases):
        def day(state, _):
            infections = rates[0] * state[0] * state[1]
            return (state[0] - infections, state[1] * (1 - rates[1]) + infections), infections

        first = jnp.asarray(0.99, cases.dtype), jnp.asarray(0.01, cases.dtype)
        return jnp.mean((lax.scan(day, first, length=len(cases))[1] - cases) ** 2)

    data = (abs(normal(150)) / 100,)
    yield Study(
        "epidemic over 150 days", epidemic, np.array([0.3, 0.1]), data, optax.adam, 300, 500
    )

    def power_law(p, sizes, losses):
        return optax.log_cosh(jnp.log(p[0] ** 2 + p[1] ** 2 * sizes ** -p[2]), losses).mean()

    data = np.geomspace(1, 1e4, 83), normal(83) / 10
    yield Study(
        "power law on 83 points", power_law, np.array([1, 1, 0.3]), data, optax.lion, 500, 700
    )

    def autoencoder(params, X):
        return jax.vmap(lambda x: jnp.sum((forward(params, x, jax.nn.elu) - x) ** 2))(X).mean()

    start = layers(26, 11, 3, 11, 26)
    yield Study(
        "autoencoder 26-11-3-11-26", autoencoder, start, (normal(415, 26),), optax.nadam, 17, 300
    )

    def hinge(w, X, y):
        return jnp.mean(jnp.maximum(0, 1 - y * (X @ w))) + 1e-3 * w @ w

    data = normal(300, 450), np.sign(normal(300))
    yield Study("hinge loss 300×450", hinge, np.zeros(450), data, optax.sgd, 70, 700)

    def stress(points, distances):
        apart = jnp.sqrt(jnp.sum((points[:, None] - points) ** 2, -1) + 1e-6)
        return jnp.mean((apart - distances) ** 2)

    yield Study(
        "scaling of 57 points", stress, normal(57, 2), (abs(normal(57, 57)),), optax.adam, 40, 400
    )

    def batch_normed(params, X, y):
        return cross_entropy(forward(params, X, lambda h: jax.nn.relu(jax.nn.standardize(h, 0))), y)

    title, data = "network 10-30-3 with batch norm, 16 seeds", labelled(2000, 10, 3)
    yield Study(title, batch_normed, layers(10, 30, 3), data, optax.sgd, 2, 500, 100, 16)


def contestants(study, dtype):
    """The sweep, and the same by hand, on the same batches."""

    def converted(x):
        return jnp.asarray(x, dtype if np.asarray(x).dtype.kind == "f" else None)

    start, data = jax.tree.map(converted, (study.start, study.data))
    rates, seeds = np.geomspace(1e-4, 3e-3, study.rates, dtype=dtype), np.arange(study.seeds)
    n, size = len(data[0]), study.batch_size
    options = {"optimizer": study.optimizer, "steps": study.steps, "batch_size": size}

    def one(rate, order, data):
        optimizer = study.optimizer(rate)

        def step(i, carry):
            rows = lax.dynamic_slice_in_dim(order, i * size, size) if size else slice(None)
            gradient = jax.grad(study.cost)(carry[0], *(x[rows] for x in data))
            updates, state = optimizer.update(gradient, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return lax.fori_loop(0, study.steps, step, (start, optimizer.init(start)))[0]

    def hand(rates, seeds, data):
        def order(seed):
            keys = jax.vmap(functools.partial(derived_key, seed, SHUFFLE))(
                jnp.arange(-(-study.steps * (size or 0) // n))
            )
            return jax.vmap(lambda key: jax.random.permutation(key, n))(keys).ravel()

        each = jax.vmap(jax.vmap(one, (None, 0, None)), (0, None, None))(
            rates, jax.vmap(order)(seeds), data
        )
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), each)

    options |= {"learning_rate": rates, "over": {"seed": seeds}}
    ours = functools.partial(jaxgd.sweep, study.cost, start, *data, **options)
    return ours, compiled(hand, rates, seeds, data)


def race(study, dtype):
    ours, hand = contestants(study, dtype)
    title = f"{study.title}, {study.rates * study.seeds} lanes, {study.steps:,} steps"
    return Race(title, lambda: ours().params, {"hand-written, vmapped": hand}, 2, 0.01)


@job("17", "cpu")
def unseen():
    return (race(study, np.float32) for study in studies())


@job("17b", "cpu")
def unseen_in_float64():
    with jax.enable_x64(True):
        yield from (race(study, np.float64) for study in studies())


@job("18", "cpu")
def further():
    return (race(study, np.float32) for study in further_studies())
