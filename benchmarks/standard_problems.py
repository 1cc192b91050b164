"""Standard test functions from their usual starts, with no options, beside SciPy's default.

The sums of squares are from Moré, Garbow and Hillstrom (1981). A run counts if it claims success
at the cost of a known local minimum, to five digits, or three in float32.
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import cos, exp, pi, sin
from scipy import optimize

import jaxgd


def squares(residuals):
    return lambda w: jnp.sum(jnp.hstack(residuals(w)) ** 2)


def freudenstein_roth(w):
    x, y = w
    return [x - 13 + ((5 - y) * y - 2) * y, x - 29 + ((y + 1) * y - 14) * y]


def helical_valley(w):
    x, y, z = w
    turns = jnp.arctan(y / x) / (2 * pi) + (x < 0) / 2
    return [10 * (z - 10 * turns), 10 * (jnp.hypot(x, y) - 1), z]


def box(w):
    t = np.arange(1, 11) / 10
    return [exp(-t * w[0]) - exp(-t * w[1]) - w[2] * (np.exp(-t) - np.exp(-10 * t))]


def powell_singular(w):
    a, b, c, d = w
    return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]


def wood(w):
    a, b, c, d = w
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return [*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5]


def biggs(w):
    t = np.arange(1, 14) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return [w[2] * exp(-t * w[0]) - w[3] * exp(-t * w[1]) + w[5] * exp(-t * w[4]) - y]


def watson(w):
    powers = np.vander(np.arange(1, 30) / 29, len(w), increasing=True)
    slope = powers[:, :-1] @ (np.arange(1, len(w)) * w[1:])
    return [slope - (powers @ w) ** 2 - 1, w[0], w[1] - w[0] ** 2 - 1]


def variably_dimensioned(w):
    total = np.arange(1, len(w) + 1) @ (w - 1)
    return [w - 1, total, total**2]


def broyden_tridiagonal(w):
    padded = jnp.pad(w, 1)
    return [(3 - 2 * w) * w - padded[:-2] - 2 * padded[2:] + 1]


def camel(w):
    x, y = w
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + 4 * (y**2 - 1) * y**2


def lennard_jones(w):
    first, second = np.triu_indices(len(w) // 3, 1)
    places = w.reshape(-1, 3)
    inverse = jnp.sum((places[first] - places[second]) ** 2, 1) ** -3
    return 4 * jnp.sum(inverse**2 - inverse)


N, TEN = np.arange(1, 4), np.arange(1, 11)
PROBLEMS = {  # the cost, the start, and the cost at each local minimum
    "Freudenstein and Roth": (squares(freudenstein_roth), [0.5, -2], [0, 48.98425368]),
    "Powell, badly scaled": (
        squares(lambda w: [1e4 * w[0] * w[1] - 1, exp(-w).sum() - 1.0001]),
        [0, 1],
        [0],
    ),
    "Brown, badly scaled": (
        squares(lambda w: [w[0] - 1e6, w[1] - 2e-6, w[0] * w[1] - 2]),
        [1, 1],
        [0],
    ),
    "Beale": (
        squares(lambda w: [np.array([1.5, 2.25, 2.625]) - w[0] * (1 - w[1] ** N)]),
        [1, 1],
        [0],
    ),
    "Jennrich and Sampson": (
        squares(lambda w: [2 + 2 * TEN - exp(TEN * w[0]) - exp(TEN * w[1])]),
        [0.3, 0.4],
        [124.3621824],
    ),
    "Helical valley": (squares(helical_valley), [-1, 0, 0], [0]),
    "Box": (squares(box), [0, 10, 20], [0]),
    "Powell, singular": (squares(powell_singular), [3, -1, 0, 1], [0]),
    "Wood": (squares(wood), [-3, -1, -3, -1], [0]),
    "Biggs": (squares(biggs), [1, 2, 1, 1, 1, 1], [0, 5.65565e-3]),
    "Watson, 9": (squares(watson), np.zeros(9), [1.39976e-6]),
    "Penalty I, 10": (squares(lambda w: [1e-5**0.5 * (w - 1), w @ w - 0.25]), TEN, [7.08765e-5]),
    "Variably dimensioned, 10": (squares(variably_dimensioned), 1 - TEN / 10, [0]),
    "Trigonometric, 10": (
        squares(lambda w: [10 - cos(w).sum() + TEN * (1 - cos(w)) - sin(w)]),
        np.full(10, 0.1),
        [0, 2.79506e-5],
    ),
    "Broyden tridiagonal, 1,000": (squares(broyden_tridiagonal), -np.ones(1000), [0]),
    "Six-hump camel": (camel, [0.5, -0.5], [-1.0316285]),
    "McCormick": (
        lambda w: sin(w.sum()) + (w[0] - w[1]) ** 2 - 1.5 * w[0] + 2.5 * w[1] + 1,
        [0, 0],
        [-1.9132230],
    ),
    "Lennard-Jones, 5 atoms": (
        lennard_jones,
        np.random.default_rng(0).normal(size=15),
        [-9.103852],
    ),
}


def outcomes(cost, start):
    """For each solver, its final cost and whether it claims success."""
    fit = jaxgd.minimize(cost, start, check=False)
    both = jax.jit(jax.value_and_grad(cost))
    peer = optimize.minimize(lambda w: jax.tree.map(np.float64, both(w)), start, jac=True)
    converged = fit.status is jaxgd.Status.CONVERGED
    return {"jaxgd": (float(fit.cost), converged), "SciPy's BFGS": (peer.fun, peer.success)}


def main():
    for dtype, accuracy in (("float64", 1e-6), ("float32", 1e-4)):
        jax.config.update("jax_enable_x64", dtype == "float64")
        counts = collections.Counter()
        for name, (cost, start, minima) in PROBLEMS.items():
            line = f"{name:<28}"
            for solver, (value, success) in outcomes(cost, np.array(start, float)).items():
                right = np.isclose(value, minima, 5 * accuracy, 1e-8).any()
                verdict = ("solved" if right else "stopped short") if success else "failure"
                counts[solver, verdict] += 1
                line += f"{value:>14.7g} {verdict:<14}"
            print(line, flush=True)
        print(dtype, dict(sorted(counts.items())))


if __name__ == "__main__":
    main()
