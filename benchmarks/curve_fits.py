"""Random decay and peak fits, from poor starts: is `CONVERGED` ever false?

A verdict is false if `scipy.optimize.least_squares`, started from the reported parameters, still
lowers the cost or moves one of them, or if the data do not determine them there. Neither curve
has a continuous symmetry, so that happens only on a plateau or on the way to infinity.
"""

import collections
import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

import jaxgd

POINTS, STEPS = 40, 2000


def decay(p, x, xp=jnp):
    return p[0] * xp.exp(-x / p[1]) + p[2]


def peak(p, x, xp=jnp):
    return p[0] * xp.exp(-(((x - p[1]) / p[2]) ** 2) / 2)


def sum_of_squares(curve):
    return lambda p, x, y: jnp.sum((curve(p, x) - y) ** 2)


COSTS = {curve: sum_of_squares(curve) for curve in (decay, peak)}


class Problem(NamedTuple):
    curve: Callable
    start: np.ndarray
    x: np.ndarray
    y: np.ndarray

    def fit(self, optimizer="lbfgs"):
        options = {"optimizer": optimizer, "max_steps": STEPS, "check": False}
        return jaxgd.minimize(COSTS[self.curve], *self[1:], **options)

    def is_minimum(self, params):
        p = np.asarray(params, float)

        def residuals(p):
            return self.curve(p, self.x, np) - self.y

        with np.errstate(all="ignore"):
            if not np.isfinite([*p, *residuals(p)]).all():
                return False
            tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-14)
            try:
                peer = least_squares(residuals, p, "cs", method="trf", x_scale="jac", **tight)
            except ValueError:  # the Jacobian is not finite
                return False
            lengths = np.linalg.norm(peer.jac, axis=0)
            if not lengths.all() or np.linalg.cond(peer.jac / lengths) > 1e6:
                return False
        # The change in each parameter is held against its own size, or its standard error.
        spread = np.sqrt(np.diag(np.linalg.inv((peer.jac / lengths).T @ (peer.jac / lengths))))
        allowed = 0.01 * np.maximum(abs(peer.x), spread / lengths * np.sqrt(peer.cost / POINTS))
        lowest = np.sum(residuals(p) ** 2) / 2 <= peer.cost * (1 + 1e-4)
        return bool(lowest and np.all(abs(p - peer.x) <= allowed))


def draw(seed, dtype=np.float64):
    """A decay if the seed is even, else a peak, in random units and with 1% to 10% of noise."""
    rng = np.random.default_rng(seed)
    span, height = 10 ** rng.uniform(0, 3, 2)
    x = np.linspace(0, span, POINTS)
    off = 5 ** rng.uniform(-1, 1, 3)
    if seed % 2 == 0:
        curve, truth = decay, np.array([height, span, height]) * rng.uniform(0.05, 0.5, 3)
        start = truth * off
    else:
        curve, truth = peak, np.array([height, *span * rng.uniform([0.3, 0.03], [0.7, 0.2])])
        start = truth * off
        start[1] = truth[1] + truth[2] * rng.uniform(-3, 3)
    y = curve(truth, x, np) + truth[0] * 10 ** rng.uniform(-2, -1) * rng.normal(size=POINTS)
    return Problem(curve, *(v.astype(dtype).astype(float) for v in (start, x, y)))


def main(count=1000, first=0):
    for optimizer, dtype in itertools.product(("auto", "lbfgs"), (np.float32, np.float64)):
        jax.config.update("jax_enable_x64", dtype is np.float64)
        counts = collections.Counter()
        for seed in range(first, first + count):
            problem = draw(seed, dtype)
            fit = problem.fit(optimizer)
            verdict = fit.status.name + " at a minimum" * problem.is_minimum(fit.params)
            if verdict == "CONVERGED":
                verdict = "CONVERGED falsely"
                print(f"seed {seed}: {fit.params} after {fit.steps} steps, from {problem.start}")
            counts[verdict] += 1
        print(optimizer, dtype.__name__, dict(counts.most_common()), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
