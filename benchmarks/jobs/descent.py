"""Jobs 1 to 7: `minimize` and `sweep` on costs that the user writes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxgd
from benchmarks.harness import Race, job
from jaxgd.core.precision import accurate_products


def squares(w, X, y):
    return 0.5 * jnp.mean((X @ w - y) ** 2)


def logistic(w, X, y):
    logits = X @ w
    return jnp.mean(jax.nn.softplus(logits) - y * logits) + 5e-4 * w @ w


def regression(n, d):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)).astype("f")
    return jnp.array(X), jnp.array(X @ rng.normal(size=d) + rng.normal(size=n), "f")


def classification(n, d):
    X, y = regression(n, d)
    noise = np.random.default_rng(1).logistic(size=n)
    return X, jnp.array(2 * y / d**0.5 > noise, "f")


def compiled(function, *args):
    """A peer: compiled once, with products as accurate as jaxgd's."""
    function = jax.jit(accurate_products()(function))
    return lambda: function(*args)


def by_hand(cost, steps, start, optimizer, *data):
    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.grad(cost)(params, *data), state, params)
        return optax.apply_updates(params, updates), state

    return lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]


def by_optimistix(cost, steps, rate, shortest, X, y):
    import optimistix

    solver = optimistix.GradientDescent(rate, rtol=0.0, atol=shortest, norm=optimistix.two_norm)
    return optimistix.minimise(
        lambda w, data: cost(w, *data),
        solver,
        jnp.zeros(X.shape[1]),
        (X, y),
        max_steps=steps + 1,  # its first step only looks at the start
        throw=False,
    ).value


def many_rates(n, d, lanes, steps, target):
    X, y = regression(n, d)
    rates, start = np.geomspace(1e-4, 1, lanes, dtype="f"), jnp.zeros(d)

    def hand(rate, X, y):
        return by_hand(squares, steps, start, optax.sgd(rate), X, y)

    def peer(rate, X, y):
        return by_optimistix(squares, steps, rate, 0.0, X, y)

    return Race(
        f"least squares {n:,}×{d}, {lanes:,} rates, {steps:,} steps",
        lambda: jaxgd.sweep(squares, start, X, y, learning_rate=rates, steps=steps).params,
        {
            name: compiled(jax.vmap(one, (0, None, None)), rates, X, y)
            for name, one in {"hand-written, vmapped": hand, "optimistix, vmapped": peer}.items()
        },
        target,
    )


@job("1", "cpu")
def quadratic_on_a_cpu():
    yield many_rates(20_640, 9, 128, 200, target=40)
    yield many_rates(20_640, 9, 128, 2000, target=200)


@job("2", "gpu")
def quadratic_on_a_gpu():
    yield many_rates(262_144, 64, 1024, 50, target=50)
    yield many_rates(262_144, 64, 1024, 500, target=50)


@job("3", "cpu", "gpu")
def to_a_tolerance():
    X, y = classification(2048, 9)
    rates, start = np.geomspace(1e-2, 5, 128, dtype="f"), jnp.zeros(9)
    # optimistix stops on a short step. Told the true curvature, it stops as near as jaxgd does.
    best = jaxgd.minimize(logistic, start, X, y, learning_rate=1.0).params
    flattest = np.linalg.eigvalsh(jax.hessian(logistic)(best, X, y))[0]
    shortest = 1e-4 * np.linalg.norm(best) * flattest * rates
    peer = jax.vmap(functools.partial(by_optimistix, logistic, 100_000), (0, 0, None, None))
    yield Race(
        "logistic 2,048×9, 128 rates, each to a tolerance of 1e-4",
        lambda: jaxgd.sweep(logistic, start, X, y, learning_rate=rates).params,
        {"optimistix, vmapped": compiled(peer, rates, shortest, X, y)},
        target=20,
    )


def network(params, X):
    return jnp.tanh(X @ params["hidden"] + params["bias"]) @ params["out"]


def cross_entropy(params, X, y):
    return optax.softmax_cross_entropy_with_integer_labels(network(params, X), y).mean()


def network_study(width, rows, steps):
    """A network, its data, 256 settings of AdamW, and all of those trained by hand."""
    rng = np.random.default_rng(0)
    X = jnp.array(rng.normal(size=(rows + 1000, 32)), "f")
    y = jnp.argmax(X @ rng.normal(size=(32, 10)) / 2 + rng.gumbel(size=(rows + 1000, 10)), 1)
    start = {
        "hidden": jnp.array(rng.normal(size=(32, width)) / 32**0.5, "f"),
        "bias": jnp.zeros(width),
        "out": jnp.zeros((width, 10)),
    }
    grid = {
        "learning_rate": np.geomspace(1e-4, 3e-2, 32),
        "weight_decay": np.geomspace(0.01, 10, 8),
    }
    settings = [axis.ravel().astype("f") for axis in np.meshgrid(*grid.values(), indexing="ij")]
    train, validation = (X[:rows], y[:rows]), (X[rows:], y[rows:])

    def score(params):
        return cross_entropy(params, *validation)

    def hand(rate, decay):
        optimizer = optax.adamw(rate, weight_decay=decay)
        return score(by_hand(cross_entropy, steps, start, optimizer, *train))

    options = {"optimizer": optax.adamw, "steps": steps, "over": grid, "score": score}
    ours = functools.partial(jaxgd.sweep, cross_entropy, start, *train, **options)
    title = f"network 32-{width}-10 on {rows:,} rows, 256 settings of AdamW, {steps:,} steps"
    return title, ours, compiled(jax.vmap(hand), *settings)


def network_studies():
    """Two sizes: fixed costs weigh more in the first."""
    if jax.default_backend() == "cpu":
        return (network_study(32, 256, steps) for steps in (400, 1600))
    return network_study(128, 256, 4000), network_study(256, 1024, 2000)


@job("4", "cpu", "gpu")
def pruned():
    for title, ours, hand in network_studies():
        yield Race(
            f"best {title}",
            lambda ours=ours: ours(prune=True).best.score,
            {"hand-written, vmapped": lambda hand=hand: hand().min()},
            target=15 if jax.default_backend() == "cpu" else 4,
            tolerance=0.01,
        )


@job("5", "cpu", "gpu")
def unpruned():
    for title, ours, hand in network_studies():
        yield Race(title, lambda ours=ours: ours().score, {"hand-written, vmapped": hand}, 1, 0.01)


def one_small_run(steps, target, **options):
    X, y = classification(512, 16)
    start, peer = jnp.zeros(16), functools.partial(by_optimistix, logistic, steps, 0.01, 0.0)
    return Race(
        f"one run of logistic 512×16, {steps:,} steps {options or ''}",
        lambda: jaxgd.minimize(logistic, start, X, y, steps=steps, **options).params,
        {"optimistix": compiled(peer, X, y)},
        target,
    )


@job("6", "cpu")
def small_on_a_cpu():
    return one_small_run(2000, 1.5), one_small_run(20_000, 4)


@job("7", "gpu")
def small_on_a_gpu():
    yield from (one_small_run(steps, 4) for steps in (2000, 20_000))
    yield one_small_run(20_000, 4, fast=False)  # as for a cost that no kernel can take
