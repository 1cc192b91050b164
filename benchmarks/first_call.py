"""Times a first call beside optimistix's, each in a fresh process with no cache."""

import functools
import os
import statistics
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks.harness import timed
from benchmarks.jobs.descent import by_optimistix, classification, compiled, logistic, squares

RATES, REPEATS, TARGET = np.geomspace(0.01, 1, 64, dtype="f"), 3, 1.5
CALLS = {  # the cost, its rate or rates, and the steps, or None to converge
    "steps=2000": (logistic, 0.01, 2000),
    "to convergence": (logistic, 1.0, None),
    "a sweep of 64 rates, steps=500": (logistic, RATES, 500),
    "a sweep of 64 rates, to convergence": (logistic, RATES, None),
    "least squares, steps=2000": (squares, 0.01, 2000),
}


def first_call(name, contestant):
    """Imports come before the clock starts, apart from those that the call itself makes."""
    (cost, rate, steps), start = CALLS[name], jnp.zeros(16)
    data = jax.block_until_ready(classification(512, 16))
    if contestant == "jaxgd":
        run = jaxgd.sweep if np.ndim(rate) else jaxgd.minimize
        return timed(lambda: run(cost, start, *data, learning_rate=rate, steps=steps).params)[1]
    import optimistix  # noqa: F401

    def solve(rate, *data):
        return by_optimistix(cost, steps or 100_000, rate, 0.0 if steps else 1e-5 * rate, *data)

    return timed(
        compiled(jax.vmap(solve, (0, None, None)) if np.ndim(rate) else solve, rate, *data)
    )[1]


def in_a_fresh_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.first_call", *arguments]
    uncached = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    return float(subprocess.check_output(command, env=uncached))


def main():
    for name in CALLS:
        run = functools.partial(in_a_fresh_process, name)
        pairs = [(run("jaxgd"), run("optimistix")) for _ in range(REPEATS)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        outcome = "met" if ours <= TARGET * theirs else "MISSED"
        print(f"{name}: {ours:.2f} s against {theirs:.2f} s, {ours / theirs:.2f} times: {outcome}")


if __name__ == "__main__":
    print(first_call(*sys.argv[1:])) if sys.argv[1:] else main()
