"""A call with no options solves ordinary problems, in their raw units."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import curve_fit, nnls
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso, LogisticRegression

import jaxgd
from benchmarks import nist_nonlinear, problems
from benchmarks.datasets import breast_cancer, standardise
from jaxgd import Linear, Status, costs
from jaxgd.analytic import standard_errors
from tests.examples import assert_close

non_negative = optax.projections.projection_non_negative


@pytest.fixture
def solve(run, fast, request):
    """By itself, or in a lane."""

    def solved(*args, **options):
        if request.node.callspec.params["run"] == "minimize":
            return jaxgd.minimize(*args, fast=fast, check=False, **options)
        return jaxgd.sweep(*args, over={"seed": range(4)}, fast=fast, **options)[3]

    return solved


def digits(dtype):
    return 2e-3 if dtype == np.float32 else 1e-6


def zeros(X):
    return Linear.zeros(X.shape[1], intercept=True)


def flat(model):
    return np.r_[model.coef, model.intercept]


@pytest.mark.parametrize("name", problems.TABLES)
def test_least_squares_on_raw_columns_is_the_closed_form(data, solve, dtype, name):
    X, y = problems.TABLES[name]()
    fit = solve(costs.least_squares, zeros(X), X, y)
    assert (fit.status, fit.solver) == (Status.CONVERGED, "closed_form")
    assert_allclose(flat(fit.params), sm.OLS(y, problems.with_ones(X)).fit().params, digits(dtype))


def test_rosenbrock(solve):
    fit = solve(problems.rosenbrock, (-1.2, 1))
    assert (fit.status, fit.solver) == (Status.CONVERGED, "gauss_newton")
    assert_allclose(fit.params, (1, 1), 1e-6)


@pytest.mark.parametrize("name", problems.CURVES)
def test_curves_in_any_units_match_scipy(solve, dtype, name):
    curve = problems.CURVES[name]
    x, y, units = curve.x, curve.y(), np.array(curve.truth)

    def model(x, *p):  # in units of the truth, where SciPy's differences are accurate
        return curve.model(p * units, x, np)

    peer, covariance = curve_fit(model, x, y, units / units, xtol=1e-14, ftol=1e-14)
    fit = solve(curve.cost, np.array(curve.start, float), x, y)
    assert (fit.status, fit.solver) == (Status.CONVERGED, "gauss_newton")
    assert_allclose(fit.params, peer * units, digits(dtype) / 10 + 1e-6)
    errors = standard_errors(curve.cost, fit.params, x, y, of="squares")
    assert_allclose(errors, np.sqrt(covariance.diagonal()) * units, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", nist_nonlinear.MODELS)
def test_nist_has_six_digits_and_certified_errors(data, float64, name):
    problem = nist_nonlinear.load(name)
    for start in problem.starts:
        fit = jaxgd.minimize(problem.cost, start, *problem.data)
        assert problem.digits(fit.params) >= 6
        assert problem.error_digits(fit.params) >= (2 if name == "Lanczos1" else 4)


def statsmodels_fit(name, X, y):
    """Its estimates and errors, as the costs lay them out. It needs columns of about one."""
    units, tight = abs(X).mean(0), {"method": "newton", "tol": 1e-12, "maxiter": 200, "disp": 0}
    if name == "negative binomial":
        rough = sm.Poisson(y, X / units).fit(**tight).params
        peer = sm.NegativeBinomial(y, X / units).fit(np.r_[rough, 0.5], **tight)
        (*w, alpha), (*errors, error) = peer.params, peer.bse
        return np.r_[w / units, np.log(alpha)], np.r_[errors / units, error / alpha]
    kind = {"Poisson": sm.Poisson, "softmax": sm.MNLogit, "logistic": sm.Logit}[name]
    peer = kind(y, X / units).fit(**tight)
    return ((values.T / units).T.ravel() for values in (peer.params, peer.bse))


@pytest.mark.parametrize("name", ["Poisson", "negative binomial", "softmax", "logistic"])
def test_likelihoods_on_raw_columns_match_statsmodels(data, solve, dtype, name):
    cost, start, X, y = problems.likelihoods()[name]
    estimates, errors = statsmodels_fit(name, X, y)
    if name == "logistic":
        cost, start, X = costs.logistic, zeros(X[:, :-1]), X[:, :-1]
    fit, ravel = solve(cost, start, X, y), flat if name == "logistic" else np.ravel
    assert (fit.status, fit.solver) == (Status.CONVERGED, "newton")
    # With years for a column, float32 leaves a gradient's error of a few thousandths.
    assert_allclose(ravel(fit.params), estimates, 3 * digits(dtype))
    found = standard_errors(cost, fit.params, X, y, of="likelihood")
    assert_allclose(ravel(found), errors, digits(dtype))


@pytest.mark.parametrize("prepare", [np.asarray, standardise])
def test_ridge_logistic_matches_scikit_learn(data, solve, dtype, prepare):
    X, y = breast_cancer()
    fit = solve(functools.partial(costs.logistic, lam=1.0), zeros(X), prepare(X), y)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-13).fit(prepare(X), y)
    assert fit.status is Status.CONVERGED
    assert_allclose(flat(fit.params), np.r_[peer.coef_[0], peer.intercept_], digits(dtype))


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
@pytest.mark.parametrize("prepare", [np.asarray, pytest.param(standardise, marks=pytest.mark.slow)])
def test_a_logistic_lasso_path_matches_scikit_learn(data, dtype, prepare):
    (X, y), penalties = breast_cancer(), np.geomspace(1e-3, 0.3, 20)
    X, cost = prepare(X), functools.partial(costs.logistic, lam=1.0)
    runs = jaxgd.sweep(cost, zeros(X), X, y, over={"l1": penalties})
    assert (runs.status == Status.CONVERGED).all()
    assert runs.solver == "proximal_newton"
    for fit, l1 in zip(runs, penalties, strict=True):
        # On the right support, with the right signs, the minimum is that of a smooth cost.
        w, support = np.float64(flat(fit.params)), np.r_[fit.params.coef != 0, True]
        A, ridge = problems.with_ones(X), np.r_[np.ones(30), 0] / len(X)
        for _ in range(5):
            p = 1 / (1 + np.exp(-A @ w))
            gradient = A.T @ (p - y) / len(X) + ridge * (w + l1 * len(X) * np.sign(w))
            hessian = (A.T * p * (1 - p)) @ A / len(X) + np.diag(ridge)
            w[support] -= np.linalg.solve(hessian[support][:, support], gradient[support])
        assert (abs(gradient[~support]) <= l1).all()
        assert_close(fit.params, w, digits(dtype) / 10)
        if prepare is standardise:  # on raw columns, scikit-learn's solver does not converge
            total = 1 + l1 * len(X)
            own = {"C": 1 / total, "l1_ratio": 1 - 1 / total, "tol": 1e-8, "max_iter": 10**5}
            peer = LogisticRegression(solver="saga", random_state=0, **own).fit(X, y)
            assert_array_equal(support[:-1], peer.coef_[0] != 0)
            assert_close(fit.params, (peer.coef_, peer.intercept_), 1e-3)


@pytest.mark.parametrize("scaled", [True, False])
def test_the_lasso_matches_scikit_learn(solve, dtype, scaled):
    X, y = load_diabetes(return_X_y=True, scaled=scaled)
    fit = solve(costs.least_squares, zeros(X), X, y, l1=0.1)
    peer = Lasso(0.1, tol=1e-14, max_iter=10**6).fit(X, y)
    assert (fit.status, fit.solver) == (Status.CONVERGED, "proximal_newton")
    assert_allclose(flat(fit.params), np.r_[peer.coef_, peer.intercept_], digits(dtype))


@pytest.mark.parametrize("optimizer", [None, "lbfgs"])
@pytest.mark.parametrize("limit", [{"bounds": (0, jnp.inf)}, {"project": non_negative}])
def test_a_minimum_on_a_bound(solve, optimizer, limit):
    def cost(w):
        return (w[0] + 1) ** 2 + (w[0] + w[1] - 1) ** 2

    fit = solve(cost, (1, 3), optimizer=optimizer, **limit)
    assert (fit.status, fit.params[0]) == (Status.CONVERGED, 0)
    assert_allclose((fit.params[1], fit.cost), 1, 1e-5)


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("limit", [{"bounds": (0, jnp.inf)}, {"project": non_negative}])
def test_non_negative_least_squares_matches_scipy(solve, dtype, limit, scaled):
    X, y = load_diabetes(return_X_y=True, scaled=scaled)
    fit = solve(costs.least_squares, Linear.zeros(10), X, y, **limit)
    assert fit.status is Status.CONVERGED
    assert_allclose(fit.params.coef, nnls(X, y)[0], digits(dtype))


def test_a_cost_with_no_minimum_never_converges(solve):
    X = np.random.default_rng(0).normal(size=(50, 2)) * [1, 300] + [0, 1000]
    separable = solve(costs.logistic, zeros(X), X, (X[:, 0] > 0.1) * 1.0)
    assert separable.status > Status.COMPLETED
    assert solve(lambda w: w, 1.0).status > Status.COMPLETED
