"""The kernels' sums over the rows, beside the logistic loss's hand-derived ones in float64."""

import jax
import numpy as np
import pytest
from scipy.special import expit

from jaxgd import Linear, costs
from jaxgd.core.tracing.staging import stage
from jaxgd.fastpaths.analysis.linear_kernel import _form
from jaxgd.fastpaths.gpu.paths import ManyLanes, OnePass
from jaxgd.problem.objective import BoundCost

pytestmark = pytest.mark.usefixtures("interpreted")


def on_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("n", "d", "lanes", "logits"),
    [
        (75, 38, 1, 300.0),
        (70, 5, 3, 300.0),
        on_gpu(1025, 2, 1, 1.0),
        on_gpu(100_003, 256, 1, 1.0),
        on_gpu(5003, 2047, 1, 1e10),
        on_gpu(1025, 1, 2, 1.0),
        on_gpu(100_003, 33, 65, 1.0),
        on_gpu(4096, 128, 64, 1e10),
    ],
)
def test_value_and_gradient(n, d, lanes, logits):
    from jaxgd.fastpaths.gpu.many_lanes import halve

    if lanes > 1 and jax.default_backend() == "cpu" and jax.__version_info__ < (0, 12):
        pytest.skip("this interpreter has no tensor-core product from registers")

    rng, units = np.random.default_rng(0), np.geomspace(1e-6, 1e6, d)
    X, y = (rng.normal(size=(n, d)) * units).astype("f"), rng.integers(2, size=n).astype("f")
    W, b = (
        (rng.normal(size=(lanes, d)) / units * logits / d**0.5).astype("f"),
        rng.random(lanes, "f"),
    )
    cost = stage(
        lambda model, data, *_: (costs.logistic(model, *data), {}),
        Linear(W[0], b[0]),
        (X, y),
        {},
        0,
    )
    form = _form(cost.program, cost.first_argument, 2, 2)
    kernel = OnePass(form) if lanes == 1 else ManyLanes(form, halve(X))

    @jax.jit
    def evaluate(kernel, data, models):
        one = BoundCost({}, cost, data, None, None, 0, kernel.fused(cost, True)).evaluate
        return jax.vmap(one)(models) if lanes > 1 else one(jax.tree.map(lambda a: a[0], models))

    value, gradient, _ = evaluate(kernel, (X, y), Linear(W, b))
    z = W.astype(float) @ X.T + b[:, None]
    slopes = expit(z) - y
    np.testing.assert_allclose(value, (np.logaddexp(0, z) - y * z).mean(1), rtol=1e-6)
    np.testing.assert_allclose(gradient.intercept, slopes.mean(1), atol=1e-6)
    np.testing.assert_allclose(
        np.atleast_2d(gradient.coef) / units, slopes @ X / n / units, atol=1e-6
    )
