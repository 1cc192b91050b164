"""Adaptive search beside Optuna, and minibatch theory beside simulation."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

import jaxgd
from benchmarks.datasets import housing, standardise
from benchmarks.harness import Race, job, seconds
from jaxgd.core.precision import accurate_products
from jaxgd.fastpaths import verification

SPACE = {"learning_rate": (1e-5, 1.0), "weight_decay": (1e-3, 10.0)}


def network(name):
    """A start, a loss, training data and a held-out score."""
    from sklearn import datasets

    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(X))
    X, y = np.float32((X - X.mean(0)) / (X.std(0) + (name == "digits")))[order], y[order]
    is_class, cut = y.dtype.kind == "i", 3 * len(X) // 4
    y = np.int32(y) if is_class else np.float32(standardise(y))
    shapes = (X.shape[1], 32), (32, y.max() + 1 if is_class else 1)
    start = [np.float32(np.random.default_rng(1).normal(size=s) / s[0] ** 0.5) for s in shapes]

    def loss(params, X, y):
        out = jax.nn.relu(X @ params[0]) @ params[1]
        if is_class:
            return optax.softmax_cross_entropy_with_integer_labels(out, y).mean()
        return jnp.mean((out[:, 0] - y) ** 2)

    return start, loss, (X[:cut], y[:cut]), lambda params: loss(params, X[cut:], y[cut:])


@accurate_products()
def by_optuna(start, loss, data, score, steps, seed):
    import optuna

    @jax.jit
    def trial(learning_rate, weight_decay):
        optimizer = optax.adamw(learning_rate, weight_decay=weight_decay)

        def step(_, carry):
            change, state = optimizer.update(jax.grad(loss)(carry[0], *data), carry[1], carry[0])
            return optax.apply_updates(carry[0], change), state

        return score(jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0])

    def objective(own):
        settings = {name: own.suggest_float(name, *ends, log=True) for name, ends in SPACE.items()}
        return np.nan_to_num(float(trial(**settings)), nan=np.inf)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=100)
    return study.best_value


@job("tune", "cpu", "gpu")
def tune():
    """Each call compiles anew, so it is timed once for each seed, and not raced."""
    space = {name: stats.loguniform(*ends) for name, ends in SPACE.items()}
    for name, steps in (("digits", 500), ("diabetes", 2000), ("breast_cancer", 1000)):
        start, loss, data, score = network(name)
        for seed in range(3):
            jax.clear_caches()
            verification.remembered.cache_clear()
            began = time.perf_counter()
            options = {"optimizer": optax.adamw, "steps": steps, "score": score, "seed": seed}
            ours = float(jaxgd.tune(loss, start, *data, over=space, **options).best.score)
            middle = time.perf_counter()
            theirs = by_optuna(start, loss, data, score, steps, seed)
            own, peer = middle - began, time.perf_counter() - middle
            print(
                f"job tune: {name}, seed {seed}: {seconds(own)} to {ours:.4f}; Optuna "
                f"{seconds(peer)} to {theirs:.4f}; ratio {peer / own:.2g}x, target 4x; score "
                f"{ours / theirs - 1:+.1%}, target +1%",
                flush=True,
            )
    yield from ()


@job("theory", "cpu")
def theory():
    X, y = housing()
    data, start = (np.float32(standardise(X)), np.float32(y)), jaxgd.Linear.zeros(8, intercept=True)
    cost = jaxgd.costs.least_squares
    own = {"learning_rate": np.geomspace(1e-4, 0.01, 64), "batch_size": 8, "steps": 10_000}

    def exact():
        return jaxgd.analytic.quadratic(cost, start, *data).expected_cost(start, **own)

    def simulated():
        options = {"over": {"seed": range(1000)}, "replace": True, "keep": "costs"}
        return jaxgd.sweep(cost, start, *data, **own, **options).cost.reshape(64, -1).mean(1)

    title = "expected cost on the housing table, 64 rates, 10,000 steps"
    yield Race(title, exact, {"1,000 simulated seeds": simulated}, 1, 0.01)
