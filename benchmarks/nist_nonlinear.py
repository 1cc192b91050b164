"""NIST's 27 certified nonlinear problems, from both starts: who is right, and who says so?

Each is a plain sum of squares in float64, with at most 5,000 steps. jaxgd gets no options. The
peers get the residuals, exact Jacobians and tolerances of 1e-10: SciPy's `least_squares`, and
optimistix's Levenberg-Marquardt.
"""

import functools
import re
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import exp, pi

import jaxgd
from benchmarks.datasets import DATA

STEPS, TOLERANCE = 5000, 1e-10


def rational(b, x):
    split = len(b) // 2 + 1
    return jnp.polyval(b[:split][::-1], x) / (1 + x * jnp.polyval(b[split:][::-1], x))


def wave(x, period, cosine, sine):
    return cosine * jnp.cos(2 * pi * x / period) + sine * jnp.sin(2 * pi * x / period)


def peak(x, height, place, width):
    return height * exp(-((x - place) ** 2) / width**2)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": lambda b, x: b[0] + wave(x, 12, *b[1:3]) + wave(x, *b[3:6]) + wave(x, *b[6:]),
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": lambda b, x: b[0] * exp(-b[1] * x) + peak(x, *b[2:5]) + peak(x, *b[5:]),
    "Hahn1 Kirby2 Thurber": rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
}
MODELS = {name: model for names, model in MODELS.items() for name in names.split()}


class Problem(NamedTuple):
    cost: object
    data: tuple
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray
    residuals: object

    def digits(self, b):
        return digits(b, self.certified)

    def error_digits(self, b):
        errors = jaxgd.analytic.standard_errors(self.cost, b, *self.data, of="squares")
        return digits(errors, self.deviations)


def digits(values, certified):
    """Correct digits in the worst entry."""
    error = np.max(np.abs(np.asarray(values) / certified - 1))
    return float(np.clip(-np.log10(max(error, 1e-11)), 0, 11)) if np.isfinite(error) else 0.0


def load(name):
    text = (DATA / f"nist/nonlinear/{name}.dat").read_text()
    values = np.loadtxt(re.findall(r"^\s*b\d =(.*)$", text, re.MULTILINE))
    table = np.loadtxt(text.splitlines()[60:])
    y = np.log(table[:, 0]) if name == "Nelson" else table[:, 0]

    def residuals(b, data):
        return MODELS[name](b, data[0]) - data[1]

    def cost(b, x, y):
        return jnp.sum(residuals(b, (x, y)) ** 2)

    return Problem(cost, (table[:, 1:].squeeze(), y), values[:, :2].T, *values.T[2:], residuals)


def with_jaxgd(problem, start, **options):
    fit = jaxgd.minimize(problem.cost, start, *problem.data, check=False, **options)
    return fit.params, fit.status is jaxgd.Status.CONVERGED


def with_scipy(problem, start):
    from scipy.optimize import least_squares

    functions = map(jax.jit, (problem.residuals, jax.jacfwd(problem.residuals)))
    residuals, jacobian = (functools.partial(f, data=problem.data) for f in functions)
    tight = dict.fromkeys(["ftol", "xtol", "gtol"], TOLERANCE)
    result = least_squares(residuals, start, jacobian, max_nfev=STEPS, **tight)
    return result.x, result.success


def with_optimistix(problem, start):
    import optimistix

    solver = optimistix.LevenbergMarquardt(rtol=TOLERANCE, atol=TOLERANCE)
    solution = optimistix.least_squares(
        problem.residuals, solver, jnp.asarray(start), problem.data, max_steps=STEPS, throw=False
    )
    return solution.value, bool(solution.result == optimistix.RESULTS.successful)


SOLVERS = {
    "jaxgd": with_jaxgd,
    "jaxgd, L-BFGS": functools.partial(with_jaxgd, optimizer="lbfgs", max_steps=STEPS),
    "SciPy": with_scipy,
    "optimistix": with_optimistix,
}


def main(names):
    jax.config.update("jax_enable_x64", True)
    runs, errors = {solver: [] for solver in SOLVERS}, {}
    print("".join(f"{title:<16}" for title in ("correct digits", *SOLVERS, "standard errors")))
    for name in names:
        problem = load(name)
        for number, start in enumerate(problem.starts, 1):
            line, results = f"{name} {number}".ljust(16), {}
            for solver, solve in SOLVERS.items():
                results[solver], success = solve(problem, start)
                runs[solver].append((problem.digits(results[solver]), success))
                line += f"{runs[solver][-1][0]:4.1f} {'success' if success else 'failure':<11}"
            errors[name, number] = problem.error_digits(results["jaxgd"])
            print(f"{line}{errors[name, number]:4.1f}", flush=True)
        jax.clear_caches()
    for solver, results in runs.items():
        claimed = np.array([digits for digits, success in results if success])
        print(
            f"{solver}: of {len(results)} runs, {sum(claimed >= 6)} claim success with 6 digits or "
            f"more, {sum(claimed >= 4)} with 4 or more, and {sum(claimed < 2)} with under 2"
        )
    print(f"standard errors with under 4 digits: {[run for run in errors if errors[run] < 4]}")


if __name__ == "__main__":
    main(sys.argv[1:] or sorted(MODELS))
