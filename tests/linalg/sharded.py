"""Fits on rows sharded over all devices, and compares with NumPy. Run by test_placement."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxgd.linalg import ridge, ridge_cv, ridge_path, summarize
from tests.linalg.references import table

X, y = map(np.float32, table(4000, 6))
y += 10 * np.cos(np.arange(4000), dtype=np.float32)
X[:, 0] = np.arange(4000) == 7  # its row has a leverage of one, and its folds a zero column
weights = np.float32(np.arange(4000) // 1000)  # the first shard has none
weights[7] = 1


def check(fit, *arrays):
    found, expected = fit(*arrays), fit(*map(np.asarray, arrays))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=1e-5)


def sharded(kind):
    mesh = jax.make_mesh((4,), ("rows",), (kind,))
    return jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))


def slope(X):
    return jax.grad(lambda lam: ridge(X, y, lam, intercept=True).coef.sum())(1.0)


rows = sharded(jax.sharding.AxisType.Explicit)
options = {"intercept": True, "weights": weights}
check(lambda X: ridge(X, y, 1.0, **options), rows)
check(lambda X: ridge_cv(X, y, [0, 1], **options), rows)
check(lambda X: ridge_cv(X, y, [0, 1], folds=3, **options), rows)
check(lambda X: summarize(X, y, weights=weights).ridge(1), rows)
below, above = ridge_path(X, y, [0.999, 1.001], intercept=True).coef.sum(1)
for rows in map(sharded, (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto)):
    assert_allclose(jax.jit(slope)(rows), (above - below) / 0.002, rtol=1e-4)
