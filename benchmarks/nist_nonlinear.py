"""NIST's 27 certified nonlinear problems, from both starts: who is right, and who says so?

Each is a plain sum of squares in float64, with at most 5,000 steps.
"""

import functools
import re
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.numpy import exp, pi

import jaxgd
from benchmarks.datasets import DATA

STEPS = 5000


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

    def digits(self, b):
        """Correct digits in the worst coefficient."""
        error = np.max(np.abs(np.asarray(b) / self.certified - 1))
        return float(np.clip(-np.log10(max(error, 1e-11)), 0, 11)) if np.isfinite(error) else 0.0


def load(name):
    text = (DATA / f"nist/nonlinear/{name}.dat").read_text()
    values = np.loadtxt(re.findall(r"^\s*b\d =(.*)$", text, re.MULTILINE))
    table = np.loadtxt(text.splitlines()[60:])
    y = np.log(table[:, 0]) if name == "Nelson" else table[:, 0]

    def cost(b, x, y):
        return jnp.sum((MODELS[name](b, x) - y) ** 2)

    return Problem(cost, (table[:, 1:].squeeze(), y), values[:, :2].T, values[:, 2])


def with_jaxgd(problem, start):
    fit = jaxgd.minimize(
        problem.cost, start, *problem.data, optimizer=optax.lbfgs(), max_steps=STEPS, check=False
    )
    return fit.params, fit.status is jaxgd.Status.CONVERGED, fit.status.name


def with_optimistix(problem, start):
    import optimistix

    solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
    cost = on_tuple(problem.cost)
    solution = optimistix.minimise(
        cost, solver, jnp.asarray(start), problem.data, max_steps=STEPS, throw=False
    )
    success = bool(solution.result == optimistix.RESULTS.successful)
    return solution.value, success, "success" if success else "failure"


@functools.cache
def on_tuple(cost):
    return lambda b, data: cost(b, *data)


def main(names):
    jax.config.update("jax_enable_x64", True)
    solvers = {"jaxgd, optax.lbfgs": with_jaxgd, "optimistix BFGS": with_optimistix}
    runs = {solver: [] for solver in solvers}
    print(f"{'correct digits':<16}" + "".join(f"{solver:<22}" for solver in solvers))
    for name in names:
        problem = load(name)
        for number, start in enumerate(problem.starts, 1):
            line = f"{name} {number}".ljust(16)
            for solver, solve in solvers.items():
                b, success, verdict = solve(problem, start)
                runs[solver].append((problem.digits(b), success))
                line += f"{problem.digits(b):4.1f} {verdict:<17}"
            print(line, flush=True)
    for solver, results in runs.items():
        right = sum(digits >= 4 and success for digits, success in results)
        false = sum(digits < 2 and success for digits, success in results)
        print(
            f"{solver}: of {len(results)} runs, {right} claim success with 4 digits or more, "
            f"and {false} with under 2"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or sorted(MODELS))
