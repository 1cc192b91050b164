import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxgd
from benchmarks import problems
from jaxgd import Linear, costs
from jaxgd.analytic import standard_errors

X, COUNTS, _, CLASSES, FLAGS = problems.survey(200)
WEIGHTS = np.arange(200) % 4 * 1.0


def test_a_regression_on_raw_columns_matches_statsmodels(dtype):
    peer = sm.OLS(COUNTS, X).fit()
    model = Linear(peer.params[:-1], peer.params[-1])
    errors = standard_errors(costs.least_squares, model, X[:, :-1], COUNTS, of="squares")
    assert_allclose(np.r_[errors.coef, errors.intercept], peer.bse, 1e-3)


def test_weights_are_relative_and_a_row_without_one_does_not_count(float64):
    def cost(w, X, y, weights):
        return jnp.mean(7 * weights * (X @ w - y) ** 2) + 1e3

    peer = sm.WLS(COUNTS[WEIGHTS > 0], X[WEIGHTS > 0], WEIGHTS[WEIGHTS > 0]).fit()
    assert_allclose(standard_errors(cost, peer.params, X, COUNTS, WEIGHTS, of="squares"), peer.bse)


@pytest.mark.parametrize(
    "total",
    [
        jnp.sum,
        jnp.mean,
        lambda losses: losses.sum() / len(losses),
        lambda losses: (1 / len(losses)) * losses.sum(),
        lambda losses: jnp.sum(losses / len(losses)),
        lambda losses: jnp.average(losses, weights=np.full(200, 1.0)),
        lambda losses: jnp.ones(200) @ losses,
    ],
)
def test_a_likelihood_may_be_a_sum_or_a_mean(float64, total):
    def cost(w, X, y):
        return total(optax.sigmoid_binary_cross_entropy(X @ w, y))

    peer = sm.Logit(FLAGS, X).fit(disp=0)
    errors = standard_errors(cost, peer.params, X, FLAGS * 1.0, of="likelihood")
    assert_allclose(errors, peer.bse, 1e-6)


def test_what_the_data_do_not_determine_gets_infinity(dtype):
    def cost(w, X, y):
        return jnp.sum((X @ w - y) ** 2)

    wide, peer = (
        np.c_[X[:, :2], 3 * X[:, 0], 0 * COUNTS, X[:, 3]],
        sm.OLS(COUNTS, X[:, [0, 1, 3]]).fit(),
    )
    fit = jaxgd.minimize(cost, np.zeros(5), wide, COUNTS)
    errors = standard_errors(cost, fit.params, wide, COUNTS, of="squares")
    assert_allclose(errors, [np.inf, peer.bse[1], np.inf, np.inf, peer.bse[2]], 1e-3)
    assert np.isinf(standard_errors(cost, np.ones(2), np.eye(2), np.ones(2), of="squares")).all()


def test_a_softmax_with_every_class_free_has_no_errors(dtype):
    def cost(w, X, y):
        return optax.softmax_cross_entropy_with_integer_labels(X @ w, y).mean()

    fit = jaxgd.minimize(cost, np.zeros((2, 3)), X[:, [0, 3]], CLASSES)
    assert np.isinf(standard_errors(cost, fit.params, X[:, [0, 3]], CLASSES, of="likelihood")).all()


@pytest.mark.parametrize(
    ("cost", "of", "words"),
    [
        (jnp.cosh, "variance", '"squares" or "likelihood"'),
        (jnp.cosh, "squares", "not proven a sum of squares"),
        (jnp.cos, "likelihood", "no minimum"),
        (jax.lax.rsqrt, "likelihood", "not finite"),
    ],
)
def test_bad_input_is_named(cost, of, words):
    with pytest.raises(ValueError, match=words):
        standard_errors(cost, 0.0, of=of)


def test_a_variance_that_equals_the_row_count_is_not_taken_for_a_mean():
    def errors(cost):
        return standard_errors(cost, 0.0, np.zeros(100), of="likelihood")

    with pytest.raises(ValueError, match="not clear whether it is a mean"):
        errors(lambda m, y: jnp.sum((y - m) ** 2) / (2 * 10.0**2))
    assert_allclose(errors(lambda m, y: jnp.sum(((y - m) / 10) ** 2) / 2), 1, 1e-5)
    assert_allclose(errors(lambda m, y: jnp.sum((y - m) ** 2) / (2 * len(y))), 0.1, 1e-5)
