"""A first look, which needs no file and no extra."""

import numpy as np

import jaxgd
from jaxgd.cli.writing import text

_ROWS, _RATES, _MOST_STEPS = 10_000, 256, 5_000


def demo() -> str:
    random = np.random.default_rng(0)
    X = random.normal(size=(_ROWS, 3)) * [1.0, 2.0, 0.5]
    y = X @ [2.0, -1.0, 3.0] + 4.0 + random.normal(size=_ROWS)

    problem = jaxgd.costs.least_squares, jaxgd.Linear.zeros(3, intercept=True), X, y
    exact = jaxgd.analytic.quadratic(*problem)
    rates = np.geomspace(1e-3, 3, _RATES)
    runs = jaxgd.sweep(*problem, learning_rate=rates, max_steps=_MOST_STEPS)

    models = {"best run": runs.best.params, "closed form": exact.minimizer}
    parts = [
        f"Gradient descent on {_ROWS:,} rows of y = 2 x1 - x2 + 3 x3 + 4 + noise,\n"
        f"at {_RATES} learning rates at once, for at most {_MOST_STEPS:,} steps.",
        text.ladder(runs, exact.max_stable_rate),
        text.coefficients(["x1", "x2", "x3"], models),
    ]
    return "\n\n".join(parts)
