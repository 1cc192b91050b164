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
from benchmarks.problems import CURVES

RATES, REPEATS, TARGET = np.geomspace(0.01, 1, 64, dtype="f"), 3, 1.5
CALLS = {  # the cost, its rate or rates, and the steps, or None to converge
    "steps=2000": (logistic, 0.01, 2000),
    "to convergence": (logistic, 1.0, None),
    "a sweep of 64 rates, steps=500": (logistic, RATES, 500),
    "a sweep of 64 rates, to convergence": (logistic, RATES, None),
    "least squares, steps=2000": (squares, 0.01, 2000),
    "the default solver, beside BFGS": (logistic, None, None),
    "a curve fit, beside Levenberg-Marquardt": (None, None, None),
}


def with_no_options(cost, start, data, contestant):
    curve = CURVES["decay"]
    if cost is None:
        start, *data = jax.device_put((np.array(curve.start, "f"), curve.x, curve.y()))
    if contestant == "jaxgd":
        run = jaxgd.minimize
        return timed(lambda: run(cost or curve.cost, start, *data).params)[1]
    import optimistix

    function = curve.residuals if cost is None else lambda w, data: cost(w, *data)
    solve = optimistix.minimise if cost else optimistix.least_squares
    solver = (optimistix.BFGS if cost else optimistix.LevenbergMarquardt)(1e-4, 1e-4)
    return timed(lambda: solve(function, solver, start, tuple(data), throw=False).value)[1]


def first_call(name, contestant):
    """Imports come before the clock starts, apart from those that the call itself makes."""
    (cost, rate, steps), start = CALLS[name], jnp.zeros(16)
    data = jax.block_until_ready(classification(512, 16))
    if rate is None:
        return with_no_options(cost, start, data, contestant)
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
