import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import nist_linear
from jaxgd.linalg import ridge, ridge_cv, ridge_path
from tests.linalg.references import exact, flat, table


def by_formula(X, y, lam, weights):
    """Coefficients, intercept and degrees of freedom, from the textbook."""
    design = jnp.c_[X, jnp.ones(len(X))]
    gram = design.T * weights @ design
    matrix = gram + lam * jnp.diag(jnp.ones(len(gram)).at[-1].set(0))
    solution = jnp.linalg.solve(matrix, design.T * weights @ y)
    return solution[:-1], solution[-1], jnp.linalg.solve(matrix, gram).trace()


def by_path(X, y, lam, weights):
    path = ridge_path(X, y, jnp.stack([2 * lam, lam]), intercept=True, weights=weights)
    return path.coef[1], path.intercept[1], path.degrees_of_freedom[1]


def assert_trees_close(found, expected, tolerance):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def shaped(kind):
    X, y = table(5, 7) if kind.startswith("wide") else table(6, 3)
    if kind == "repeated eigenvalues":
        X = np.r_[np.eye(3), -np.eye(3)]
    elif kind == "dependent columns":
        X[:, 0] = X[:, 1]
    elif kind == "wide with a repeated row":
        X[0] = X[1]
    return X, y, 0.7, np.ones(6) if "eigenvalues" in kind else np.linspace(1, 2, len(X))


@functools.partial(jax.jit, static_argnums=0)
def first_and_second_derivatives(fit, arguments):
    def score(arguments):
        coef, intercept, freedom = fit(*arguments)
        return jnp.sin(coef).sum() + intercept + freedom

    return jax.jvp(jax.grad(score), (arguments,), (jax.tree.map(jnp.cos, arguments),))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "kind",
    ["tall", "repeated eigenvalues", "dependent columns", "wide", "wide with a repeated row"],
)
def test_derivatives_in_every_argument_equal_the_textbook_formulas(kind):
    found, expected = (first_and_second_derivatives(f, shaped(kind)) for f in (by_path, by_formula))
    assert_trees_close(found, expected, 1e-9)


def test_forward_derivatives_in_float32():
    X, y, lam, weights = shaped("tall")
    found = jax.jacfwd(lambda *a: ridge(*a, intercept=True, weights=weights), (0, 1, 2))(X, y, lam)
    with jax.enable_x64(True):
        formula = jax.jacfwd(lambda *a: by_formula(*a, weights)[:2], (0, 1, 2))
        expected = jax.device_get(jax.jit(formula)(X.copy(), y.copy(), lam))
    assert_trees_close(found, expected, 2e-5)


def test_numpy_data_keep_their_digits_when_only_lam_is_traced():
    X, y = 1.7e12 + np.arange(5.0)[:, None], [1, 3, 5, 7, 9]
    slope = jax.jit(jax.value_and_grad(lambda lam: ridge(X, y, lam, intercept=True).coef[0]))
    assert_allclose(slope(10.0), [20 / (10 + 10), -20 / (10 + 10) ** 2], rtol=1e-6)


def collinear(seed):
    """Too ill-conditioned for normal equations in float32."""
    X, y = table(6, 3, seed)
    X[:, 0] = X[:, 1] + 1e-3 * X[:, 0]
    return np.float32(X), np.float32(y)


def test_float64_survives_any_order_of_jit_and_vmap():
    X, y = map(np.stack, zip(*map(collinear, range(3)), strict=True))
    X[2, :, 0] = X[2, :, 1]  # this lane alone needs pivoted QR
    lams = np.float32([0, 1e-7])
    expected = [[exact(*lane, float(lam)) for lane in zip(X, y, strict=True)] for lam in lams]
    fit = jax.jit(lambda X, y, lam: ridge(X, y, lam).coef)
    found = jax.jit(jax.vmap(jax.vmap(fit, (0, 0, None)), (None, None, 0)))(X, y, lams)
    assert found.dtype == np.float32
    assert_allclose(found, expected, rtol=2e-7)


def test_grad_of_jit_keeps_its_digits_and_bad_values_give_nan():
    X, y = collinear(0)
    fit = jax.jit(jax.value_and_grad(jax.jit(lambda y, X, lam: ridge(X, y, lam).coef[0])))
    value, slope = fit(y, X, 0.0)
    assert_allclose(value, exact(X, y, 0)[0], rtol=2e-7)
    assert_trees_close(slope, np.linalg.pinv(X.astype(float))[0], 1e-3)
    for bad in fit(y, X, -0.01), fit(y, X + np.float32([np.inf, 0, 0]), 0.0):
        assert np.isnan(bad[0])


@pytest.mark.parametrize("d", [2, 4])
def test_derivatives_of_the_shortest_solution_along_a_change_that_keeps_the_rank(d):
    def coef(t):
        X = (np.array([1, 2, 3]) + t)[:, None] * (1 + t * np.arange(d))
        return ridge(X, np.array([2, 4, 5]) - t, 0).coef

    assert_allclose(jax.jvp(coef, (0.0,), (1.0,))[1], (coef(1e-6) - coef(-1e-6)) / 2e-6, atol=1e-5)


@pytest.mark.usefixtures("float64", "data")
def test_compiled_ridge_reaches_the_last_digit():
    X, y, certified = nist_linear.load("Wampler5")
    model = jax.jit(lambda X, y: ridge(X[:, 1:], y, 0, intercept=True))(X, y)
    assert nist_linear.digits(np.roll(flat(model), 1), certified) > 14.5


def test_compiled_blocks_count_every_row_once(tune):
    tune(host_block_entries=16, device_block_entries=16)
    X, y = map(np.float32, table(37, 2))
    weights = np.arange(37) // 8
    model = jax.jit(ridge, static_argnames="intercept")(X, y, 1, intercept=True, weights=weights)
    assert_allclose(flat(model), exact(X, y, 1, True, weights), rtol=2e-7)


def test_ridge_cv_says_that_it_cannot_be_traced():
    with pytest.raises(ValueError, match="call it outside"):
        jax.jit(ridge_cv)(*table(6, 3))
