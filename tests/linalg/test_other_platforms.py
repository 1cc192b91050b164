"""Where a device cannot solve, the host does."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxgd.linalg import ridge
from jaxgd.linalg.data.placement import can_solve


def test_a_transformed_ridge_calls_the_host_and_needs_neither_float64_nor_pivots(monkeypatch):
    monkeypatch.setattr("jaxgd.linalg.autodiff.transformations.can_solve", lambda _: False)
    x, y = 1.7e9 + np.array([[-1.0], [0], [1]]), np.array([1.0, 2, 5])

    def slope(lam):
        return ridge(x, y, lam, intercept=True).coef[0]  # 4 / (2 + lam)

    both = jax.jit(jax.vmap(jax.value_and_grad(slope)))
    values, slopes = both(lams := np.float32([0, 2, -1]))
    assert_allclose([values[:2], slopes[:2]], [[2, 1], [-1, -1 / 4]], rtol=1e-6)
    assert np.isnan(values[2])
    text = str(both.trace(lams).jaxpr)
    assert ("f64" in text, "geqp3" in text, "pure_callback" in text) == (False, False, True)
    assert [*map(can_solve, ["cpu", "gpu", "tpu", "METAL"])] == [True, True, False, False]
