"""A recognised cost, summed row by row, must have the value and gradient that JAX gives it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgd.core.precision import accurate_products
from jaxgd.core.tracing.staging import stage
from jaxgd.fastpaths.analysis.linear_form import Sums
from jaxgd.fastpaths.analysis.linear_kernel import _form

rng = np.random.default_rng(0)
X, y = rng.normal(size=(6, 6)).astype("f"), rng.integers(2, size=6).astype("f")
PARAMS = {"w": rng.normal(size=6).astype("f"), "b": np.float32(0.3)}
softplus = jax.nn.softplus


@jax.custom_vjp
def clipped(z):
    return z


clipped.defvjp(lambda z: (z, None), lambda _, slope: (jnp.clip(slope, -0.1, 0.1),))


def staged(cost):
    arguments = PARAMS, (X, y), np.float32(0.7)
    cost = stage(lambda p, data, own: (cost(p["w"], p["b"], *data, own), {}), *arguments)
    return cost, _form(cost.program, cost.first_argument, 2, 2), arguments


LINEAR = {
    "product twice": lambda w, b, X, y, s: jnp.mean(softplus(X @ w + b) - y * (X @ w + b)),
    "optax": lambda w, b, X, y, s: optax.sigmoid_binary_cross_entropy(X @ w, y).sum() + s * w @ w,
    "swept delta": lambda w, b, X, y, s: optax.huber_loss(y - X @ w - b, delta=s).mean(),
    "learned scale": lambda w, b, X, y, s: jnp.mean(((X @ w - y) * jnp.exp(-b)) ** 2 + b),
    "columns": lambda w, b, X, y, s: jnp.mean(jnp.tanh(X @ w[:, None] + b - y[:, None]) ** 2),
    "root of the sum": lambda w, b, X, y, s: jnp.sqrt(jnp.sum((X @ jnp.exp(w) - y) ** 4)),
    "masked hinge": lambda w, b, X, y, s: jnp.where(y > 0, jax.nn.relu(1 - X @ w), 0).sum(),
    "closed over": lambda w, b, _, y, s: jnp.mean(jnp.exp(z := X @ w) - y * z),
}
OTHER = {
    "softmax": lambda w, b, X, y, s: -jnp.sum(y * jax.nn.log_softmax(X @ w)),
    "centred": lambda w, b, X, y, s: jnp.sum(abs(X @ w - jnp.mean(X @ w))),
    "running sum": lambda w, b, X, y, s: jnp.sum(softplus(jnp.cumsum(X @ w))),
    "reversed": lambda w, b, X, y, s: jnp.sum(softplus(X @ w)[::-1] * y),
    "a parameter for each row": lambda w, b, X, y, s: jnp.sum(softplus(X @ w + w)),
    "two layers": lambda w, b, X, y, s: jnp.sum(softplus(X @ jnp.tanh(X @ w))),
    "down the columns": lambda w, b, X, y, s: jnp.sum(softplus(w @ X)),
    "swept matrix": lambda w, b, X, y, s: jnp.sum(softplus((s * X) @ w)),
    "used again": lambda w, b, X, y, s: jnp.sum(softplus(X @ w)) + jnp.max(X @ w),
    "pairs": lambda w, b, X, y, s: jnp.sum(softplus((X @ w)[:, None] - y)),
    "own backward rule": lambda w, b, X, y, s: jnp.mean(softplus(clipped(X @ w))),
    "prints": lambda w, b, X, y, s: jax.debug.print("") or jnp.sum(softplus(X @ w)),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_model_is_recognised(name):
    cost, form, (params, *rest) = staged(LINEAR[name])

    def sums(w, columns, scalars):
        matrix = form.matrix(cost, params, *rest)
        slopes, *others = (jnp.broadcast_to(v, 6) for v in form.row(matrix @ w, columns, scalars))
        return Sums(slopes @ matrix, jnp.stack(others).sum(1))

    @jax.jit
    @accurate_products()
    def both(params):
        ways = lambda p: form(cost, sums, p, *rest)[0], lambda p: cost(p, *rest)[0]
        return [jnp.hstack(jax.tree.leaves(jax.value_and_grad(way)(params))) for way in ways]

    np.testing.assert_allclose(*both(params), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", OTHER)
def test_anything_else_is_refused(name):
    assert staged(OTHER[name])[1] is None
