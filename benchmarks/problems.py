"""Ordinary problems in their raw units, for the default solver."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import gammaln

from benchmarks.curve_fits import decay, peak
from benchmarks.datasets import breast_cancer, housing, king_county


class Curve(NamedTuple):
    model: Callable
    truth: tuple
    x: np.ndarray
    start: tuple

    def y(self):
        clean = self.model(self.truth, self.x, np)
        return clean + 0.02 * np.ptp(clean) * np.random.default_rng(0).normal(size=len(clean))

    def residuals(self, p, data):
        return self.model(p, data[0]) - data[1]

    def cost(self, p, x, y):
        return jnp.sum(self.residuals(p, (x, y)) ** 2)


def saturation(p, x, xp=jnp):
    return p[0] * x / (p[1] + x)


CURVES = {
    "decay": Curve(decay, (2.5, 0.8, 0.5), np.linspace(0, 4, 40), (1, 1, 0)),
    "large decay": Curve(decay, (5000, 80, 100), np.linspace(0, 500, 40), (2000, 200, 0)),
    "lifetime": Curve(decay, (1000, 4e-9, 20), np.linspace(0, 2e-8, 40), (500, 1e-8, 0)),
    "spectral line": Curve(peak, (80, 656.3, 1.5), np.linspace(650, 662, 40), (50, 655, 1)),
    "enzyme": Curve(saturation, (212, 0.064), np.geomspace(0.02, 1.1, 40), (100, 0.5)),
    "dilute enzyme": Curve(saturation, (3e-7, 5e-5), np.geomspace(1e-6, 1e-3, 40), (1e-7, 1e-4)),
}
SEVEN = "bedrooms", "bathrooms", "sqft_living", "grade", "yr_built", "lat", "long"
TABLES = {
    "housing": housing,
    "King County, one column": lambda: king_county("sqft_living"),
    "King County, seven columns": lambda: king_county(*SEVEN),
}


def with_ones(X):
    return np.column_stack([X, np.ones(len(X))])


def rosenbrock(w):
    return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2


def poisson(w, X, y):
    return jnp.mean(jnp.exp(X @ w) - y * (X @ w))


def negative_binomial(w, X, y):
    """The last parameter is the logarithm of the dispersion."""
    size, log_mean = jnp.exp(-w[-1]), X @ w[:-1]
    log_total = jnp.logaddexp(-w[-1], log_mean)
    counted = gammaln(y + size) - gammaln(size) + y * (log_mean - log_total)
    return -jnp.sum(counted - size * (w[-1] + log_total))


def softmax(w, X, y):
    """The first class has a logit of zero."""
    logits = jnp.pad(X @ w.reshape(X.shape[1], -1), ((0, 0), (1, 0)))
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def logistic(w, X, y, lam=0.0):
    return jnp.mean(jax.nn.softplus(X @ w) - y * (X @ w)) + lam * w[:-1] @ w[:-1] / (2 * len(X))


def survey(rows=800):
    """Age, income and a year, with ones; and counts, overdispersed counts, classes and flags."""
    rng = np.random.default_rng(0)
    age, income = rng.uniform(18, 80, rows), rng.lognormal(10.5, 0.5, rows)
    year = rng.integers(1990, 2021, rows)
    effect = 0.02 * (age - 50) + 1e-5 * (income - 4e4) - 0.03 * (year - 2005)
    mean = np.exp(1 + effect)
    classes = (effect[:, None] * [0, 1, -2] + rng.gumbel(size=(rows, 3))).argmax(1)
    targets = rng.poisson(mean), rng.poisson(mean * rng.gamma(2, 0.5, rows)), classes, classes == 1
    return with_ones(np.column_stack([age, income.round(), year])), *targets


def likelihoods():
    """By name: a cost, its start and its data."""
    X, counts, dispersed, classes, flags = survey()
    cells, benign = breast_cancer()
    scaled = (cells - cells.mean(0)) / cells.std(0)

    def penalised(w, X, y):
        return logistic(w, X, y, lam=1.0)

    return {
        "Poisson": (poisson, np.zeros(4), X, counts * 1.0),
        "negative binomial": (negative_binomial, np.zeros(5), X, dispersed * 1.0),
        "softmax": (softmax, np.zeros(8), X, classes),
        "logistic": (logistic, np.zeros(4), X, flags * 1.0),
        "breast cancer, raw": (penalised, np.zeros(31), with_ones(cells), benign),
        "breast cancer, standardised": (penalised, np.zeros(31), with_ones(scaled), benign),
    }
