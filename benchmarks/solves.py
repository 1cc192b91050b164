"""One solve to convergence with no options, inside `jit`, beside optimistix and SciPy.

Each peer runs at the loosest tolerance that brings it as near to the answer as `ACCURACY` asks.
SciPy gets compiled derivatives. Pass "float32" for that precision.
"""

import functools
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from scipy import optimize
from sklearn.datasets import load_diabetes

import jaxgd
from benchmarks import nist_nonlinear, problems
from benchmarks.harness import measure, seconds

ACCURACY, TOLERANCES, STEPS = {"float32": 3e-3, "float64": 1e-6}, 10.0 ** -np.arange(3, 16, 2), 5000


def linear(w, data):
    return data[0] @ w - data[1]


def cases():
    """A title, the cost or else the residuals, the start, the data and any lower bound."""
    for name, read in problems.TABLES.items():
        X, y = read()
        yield name, None, linear, np.zeros(X.shape[1] + 1), (problems.with_ones(X), y), None

    def valley(w, _):
        return jnp.stack([10 * (w[1] - w[0] ** 2), 1 - w[0]])

    yield "Rosenbrock", None, valley, np.array([-1.2, 1]), (), None
    for name, curve in problems.CURVES.items():
        yield name, None, curve.residuals, np.array(curve.start, float), (curve.x, curve.y()), None
    for name in ("Misra1a", "Chwirut2", "Gauss1", "Thurber") * jax.config.jax_enable_x64:
        nist = nist_nonlinear.load(name)
        yield f"NIST {name}", None, nist.residuals, nist.starts[0], nist.data, None
    for name, (cost, start, *data) in problems.likelihoods().items():
        yield name, cost, None, start, tuple(data), None
    yield "non-negative least squares", None, linear, np.ones(10), load_diabetes(return_X_y=True), 0


def peers(cost, residuals, start, data, low):
    """By name, a function from a tolerance to a call."""

    def compiled(function):
        function = jax.jit(function)
        return lambda w: jax.tree.map(np.float64, function(w.astype(start.dtype), data))

    def by_optimistix(solve, function, solver, tolerance):
        options = {"solver": solver(tolerance, 0.0), "max_steps": STEPS, "throw": False}
        run = jax.jit(lambda start, data: solve(function, y0=start, args=data, **options).value)
        return lambda: run(start, data)

    def by_least_squares(tolerance):
        options = dict.fromkeys(["ftol", "xtol", "gtol"], tolerance) | {"x_scale": "jac"}
        options |= {"method": "lm"} if low is None else {"bounds": (low, np.inf)}
        return lambda: optimize.least_squares(values, first, jacobian, **options).x

    def by_minimize(method, tolerance):
        options = {"hess": hessian} if method == "trust-exact" else {}
        return lambda: (
            optimize.minimize(both, first, method=method, jac=True, tol=tolerance, **options).x
        )

    def scalar(w, data):
        return cost(w, *data)

    first, partial = np.array(start, float), functools.partial
    if residuals is None:
        both, hessian = compiled(jax.value_and_grad(scalar)), compiled(jax.hessian(scalar))
        found = {f"SciPy {m}": partial(by_minimize, m) for m in ("trust-exact", "BFGS", "L-BFGS-B")}
        bfgs = partial(by_optimistix, optimistix.minimise, scalar, optimistix.BFGS)
        return found | {"optimistix BFGS": bfgs}
    values, jacobian = compiled(residuals), compiled(jax.jacfwd(residuals))
    solve = partial(by_optimistix, optimistix.least_squares, residuals)
    solvers = optimistix.LevenbergMarquardt, optimistix.GaussNewton
    own = {f"optimistix {solver.__name__}": partial(solve, solver) for solver in solvers}
    return {"SciPy least_squares": by_least_squares} | (own if low is None else {})


def race(cost, residuals, start, data, low, accuracy):
    """jaxgd's seconds, and those of each peer that reaches its answer."""
    start, data = jax.device_put((start, data))

    @jax.jit
    def ours(start, data):
        function = cost or (lambda w, *data: jnp.sum(residuals(w, data) ** 2))
        fit = jaxgd.minimize(function, start, *data, bounds=None if low is None else (low, None))
        return fit.params, fit.status

    (answer, status), _, warm = measure(lambda: ours(start, data), 0.5)
    assert status == jaxgd.Status.CONVERGED
    allowed, times = accuracy * np.where(answer == 0, abs(answer).max(), abs(answer)), {}
    for name, at in peers(cost, residuals, start, data, low).items():
        calls = map(at, TOLERANCES)
        if call := next((call for call in calls if (abs(call() - answer) <= allowed).all()), None):
            times[name] = measure(call, 0.5)[2]
    return warm, times


@np.errstate(all="ignore")
def main(dtype="float64"):
    jax.config.update("jax_enable_x64", dtype == "float64")
    ratios = []
    for title, *case in cases():
        ours, theirs = race(*case, ACCURACY[dtype])
        if peer := min(theirs, key=theirs.get, default=None):
            ratios.append(theirs[peer] / ours)
        outcome = f"{seconds(theirs[peer]):>9} {ratios[-1]:5.2f}x  {peer}" if peer else "no peer"
        print(f"{title:<30}{seconds(ours):>9} {outcome}", flush=True)
        jax.clear_caches()
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, target 2x")


if __name__ == "__main__":
    main(*sys.argv[1:])
