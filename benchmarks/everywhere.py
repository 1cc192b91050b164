"""What should hold for every call: small overheads, bounded memory, and time in step with size."""

import functools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.harness import measure, peak_memory, seconds, timed
from benchmarks.jobs.descent import (
    by_hand,
    classification,
    compiled,
    cross_entropy,
    logistic,
    regression,
    squares,
)


def warm(call):
    return measure(call, budget=1.0)[2]


def overheads():
    X, y = classification(512, 16)
    one = functools.partial(jaxgd.minimize, logistic, jnp.zeros(16), X, y, steps=1)
    print(f"a warm call of one step: {seconds(warm(one))} (target 5 ms)")
    print(f"the same inside jit: {seconds(warm(jax.jit(lambda: one().params)))}")
    script = (
        "import time, jax, optax; start = time.perf_counter();"
        "from jaxgd import minimize; print(time.perf_counter() - start)"
    )
    # With bytecode, as an installed package has: the first process writes it.
    with tempfile.TemporaryDirectory() as cache:
        settings = {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        run = functools.partial(subprocess.check_output, env=os.environ | settings)
        imports = [float(run([sys.executable, "-c", script])) for _ in range(4)][1:]
    print(f"importing minimize after jax and optax: {seconds(np.median(imports))} (target 150 ms)")


def growth():
    def sweep(rows=2000, lanes=64, steps=100):
        data, rates = classification(rows, 16), np.geomspace(1e-3, 1, lanes)
        start = jnp.zeros(16)
        return warm(lambda: jaxgd.sweep(logistic, start, *data, learning_rate=rates, steps=steps))

    base = sweep()
    for name, size in {"rows": 20_000, "lanes": 640, "steps": 1000}.items():
        print(f"ten times the {name}: {sweep(**{name: size}) / base:.1f} times as long")


def million_lanes():
    def tiny_network(w, x, y):
        return jnp.mean((jnp.tanh(x[:, None] * w[0]) @ w[1] - y) ** 2)

    over = {"learning_rate": np.geomspace(1e-2, 10, 1000), "momentum": np.linspace(0, 0.99, 1000)}
    x, start = np.linspace(-1, 1, 8), np.array([[1, -0.5], [0.3, 0.2]])
    options = {"over": over, "steps": 100, "keep": "costs"}
    call = functools.partial(jaxgd.sweep, tiny_network, start, x, np.sin(3 * x), **options)
    memory = peak_memory(call)
    print(f"a million lanes of a tiny network, 100 steps: {seconds(timed(call)[1])}, {memory}")


def judging():
    def bowl(w, curvature):
        return jnp.sum(curvature * jnp.logaddexp(w - 1, 1 - w))

    # In float32 a run to convergence also carries its rounding onward; float64 shows judging alone.
    for dtype in ("float32", "float64"):
        jax.config.update("jax_enable_x64", dtype == "float64")
        run = functools.partial(jaxgd.minimize, bowl, jnp.zeros(10**6), jnp.linspace(0.1, 1, 10**6))
        run(learning_rate=1), run(steps=1)
        fit, judged = timed(functools.partial(run, learning_rate=0.005))
        _, unjudged = timed(functools.partial(run, learning_rate=0.005, steps=fit.steps))
        print(
            f"a million parameters in {dtype}, {fit.steps:,} steps: {seconds(judged)} to "
            f"CONVERGED, {seconds(unjudged)} with steps= (target: 10% more)"
        )
    jax.config.update("jax_enable_x64", False)


def ctrl_c():
    X, y = classification(20_000, 64)
    run = functools.partial(jaxgd.minimize, logistic, jnp.zeros(64), X, y)
    run(steps=1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.perf_counter()
    try:
        run(steps=10**8)
    except jaxgd.Interrupted:
        print(f"Ctrl-C is answered in {seconds(time.perf_counter() - start - 1.5)} (target 1 s)")


def survey():
    """One run of many shapes and optimizers, beside a compiled hand-written loop."""
    cases = [
        (squares, 3, 2, optax.sgd(0.01), 1000),
        (squares, 300_000, 100, optax.adam(0.01), 200),
        (squares, 500, 3000, optax.sgd(0.01), 200),
        (logistic, 100, 5, optax.rmsprop(0.01), 10_000),
        (logistic, 5000, 300, optax.sgd(0.1, 0.9), 1000),
        (logistic, 2_000_000, 128, optax.adam(0.01), 10),
    ]
    for cost, n, d, optimizer, steps in cases:
        data, start = (regression if cost is squares else classification)(n, d), jnp.zeros(d)
        options = {"optimizer": optimizer, "steps": steps}
        fit, first, ours = measure(functools.partial(jaxgd.minimize, cost, start, *data, **options))
        hand = warm(compiled(functools.partial(by_hand, cost, steps, start, optimizer), *data))
        print(
            f"{cost.__name__} {n:,}×{d:,}, {steps:,} steps, {fit.path}: {seconds(ours)}, "
            f"first call {seconds(first)}; by hand {seconds(hand)}"
        )


def sweeps():
    """Sweeps with nothing to drop or reduce, beside a vmapped hand-written loop."""

    def network(rows, width):
        (X, y), rng = classification(rows, 20), np.random.default_rng(0)
        hidden = jnp.array(rng.normal(size=(20, width)) / 5, "f")
        start = {"hidden": hidden, "bias": jnp.zeros(width), "out": jnp.zeros((width, 2))}
        return f"network 20-{width}-2 on {rows:,} rows", cross_entropy, start, X, y.astype(int)

    def linear(n, d):
        return f"logistic {n:,}×{d}", logistic, jnp.zeros(d), *classification(n, d)

    cases = [
        (network(24, 6), 500, 2000),
        (network(1500, 200), 12, 100),
        (linear(3000, 12), 7, 5000),
        (linear(700, 25), 300, 3000),
        (linear(700, 25), 300, 300),
        (linear(150_000, 40), 50, 30),
        (linear(60_000, 8), 50, 2000),
    ]
    for (title, cost, start, *data), lanes, steps in cases:
        rates = np.geomspace(1e-4, 1e-2, lanes, dtype="f")

        def one(rate, *data, cost=cost, start=start, steps=steps):
            return by_hand(cost, steps, start, optax.adam(rate), *data)

        options = {"optimizer": optax.adam, "learning_rate": rates, "steps": steps}
        runs, first, ours = measure(functools.partial(jaxgd.sweep, cost, start, *data, **options))
        hand = warm(compiled(jax.vmap(one, (0, None, None)), rates, *data))
        print(
            f"{title}, {lanes} rates, {steps:,} steps, {runs.path}: {seconds(ours)}, "
            f"first call {seconds(first)}; by hand {seconds(hand)}",
            flush=True,
        )


def calls():
    """Each public call, from three rows to a gigabyte."""
    lams, rates = np.geomspace(1e-3, 1e3, 50), np.geomspace(1e-3, 1, 100)
    for n, d, dtype in [(3, 2, "float64"), (30_000, 40, "float64"), (2_500_000, 100, "float32")]:
        X, y = (np.asarray(array, dtype) for array in regression(n, d))
        problem = squares, np.zeros(d), X, y
        each = {
            "minimize": functools.partial(jaxgd.minimize, *problem, optimizer=optax.adam),
            "sweep": functools.partial(jaxgd.sweep, *problem, learning_rate=rates, steps=300),
            "ridge": functools.partial(jaxgd.linalg.ridge, X, y, 1.0),
            "ridge_path": functools.partial(jaxgd.linalg.ridge_path, X, y, lams),
            "ridge_cv": functools.partial(jaxgd.linalg.ridge_cv, X, y, lams),
            "quadratic": functools.partial(jaxgd.analytic.quadratic, *problem),
        }
        if n < 10**6:
            known = jaxgd.analytic.problem(*problem)
            each["compare"] = functools.partial(jaxgd.compare, known, ["descent", "nesterov"])
        for name, call in each.items():
            first, second = timed(call)[1], timed(call)[1]
            print(
                f"{name} {n:,}×{d} {dtype}: {seconds(second)}, first call {seconds(first)}, "
                f"{peak_memory(call)}",
                flush=True,
            )


if __name__ == "__main__":
    parts = overheads, growth, million_lanes, judging, ctrl_c, survey, sweeps, calls
    parts = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or parts:
        parts[name]()
