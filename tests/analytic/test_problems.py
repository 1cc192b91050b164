import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import rosen, rosen_hess
from sklearn.linear_model import LogisticRegression, Ridge

import jaxgd
from jaxgd.analytic import problem, problems

random = np.random.default_rng(0)
X = random.normal(size=(40, 3)) * [1, 10, 0.1] + 1
y = X @ [1, 0.1, -2] + random.normal(size=40)


def test_a_chosen_spectrum():
    made = problems.spectrum([4, 0, 1])
    np.testing.assert_allclose(made.exact.eigenvalues, [0, 1, 4], rtol=1e-5)
    assert made.gap(made.start) == pytest.approx(2.5, rel=1e-5)
    assert made.error(made.start) == 1
    assert made.error(np.zeros(3)) < 1e-6  # any point of the flat valley will do


def test_the_worst_case_has_nesterovs_answer():
    made, i = problems.worst_case(9), np.arange(1, 10)
    np.testing.assert_allclose(made.minimizer, 1 - i / 10, rtol=1e-5)
    assert made.minimum == pytest.approx(-(1 - 1 / 10) / 8)
    np.testing.assert_allclose(made.exact.eigenvalues, np.sin(i * np.pi / 20) ** 2, rtol=1e-5)


def test_rosenbrock_matches_scipy():
    made = problems.rosenbrock(3)
    assert made.exact is None
    assert made.gap(made.start) == pytest.approx(rosen(np.asarray(made.start)), rel=1e-5)
    assert made.error((made.start + 1) / 2) == pytest.approx(0.5)
    expected = np.linalg.eigvalsh(rosen_hess(np.ones(3)))
    np.testing.assert_allclose(made.local.eigenvalues, expected, rtol=1e-4)


def test_ridge_matches_scikit_learn():
    found, peer = problems.ridge(X, y, 3.0, intercept=True).minimizer, Ridge(3.0).fit(X, y)
    np.testing.assert_allclose([*found.coef, found.intercept], [*peer.coef_, peer.intercept_], 1e-4)


@pytest.mark.filterwarnings("ignore:.C. was deprecated")
@pytest.mark.parametrize("lam", [0, 2])
def test_logistic_matches_scikit_learn(lam, dtype):
    found = problems.logistic(X, y > -1, lam, intercept=True).minimizer
    peer = LogisticRegression(C=1 / lam if lam else 1e300, solver="newton-cholesky", tol=1e-13)
    peer.fit(X, y > -1)
    rtol = 1e-6 if dtype is np.float32 else 1e-9
    np.testing.assert_allclose(
        [*found.coef, found.intercept], [*peer.coef_[0], *peer.intercept_], rtol
    )


def test_a_minimizer_at_a_kink_is_accepted():
    made = problem(lambda w: abs(w - 2) + 1, 0.0, minimizer=2, name="kink")
    assert (made.name, made.minimum, made.local) == ("kink", 1, None)


def bowl(w):
    return jnp.cosh(w - 1).sum()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: problem(bowl, np.zeros(2), minimizer=np.array([1, 1.01])), "is not one"),
        (lambda: problem(bowl, np.zeros(2), minimizer=np.ones(3)), "shaped like the start"),
        (lambda: problem(bowl, np.zeros(2), minimizer=np.full(2, np.nan)), "not finite"),
        (lambda: problem(bowl, np.ones(2), minimizer=np.ones(2)), "already at the minimum"),
        (lambda: problems.logistic(X, X[:, 0] > 1, intercept=True), "separates the classes"),
        (lambda: problems.logistic(X, y < np.inf, 1, intercept=True), "there is only one"),
        (lambda: problems.logistic(X[:, [0, 1, 1]], y > -1, intercept=True), "collinear"),
        (lambda: problems.logistic(X, np.sign(y), intercept=True), "labels must be 0 or 1"),
        (lambda: problems.ridge(X, y, -1.0), "lam must be"),
        (lambda: problems.ridge(X, y[1:]), "an entry for each row"),
        (lambda: problems.ridge(X, np.r_[np.nan, y[1:]]), "y is nan in row 0"),
        (lambda: problems.spectrum([1, -1]), "zero or more"),
        (lambda: problems.rosenbrock(1), "an integer from 2"),
    ],
)
def test_a_problem_with_no_sound_answer_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_minimizer_that_is_left_out_is_solved_for():
    known = problem(bowl, np.zeros(2))
    np.testing.assert_allclose((*known.minimizer, known.minimum), (1, 1, 2), 1e-6)
    with pytest.raises(jaxgd.ConvergenceError, match="no minimum"):
        problem(jnp.exp, 0.0)
