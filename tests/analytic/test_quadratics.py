import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from benchmarks import datasets
from jaxgd.analytic import quadratic, sharpness


def squares(w, X, y):
    return jnp.mean((X @ w - y) ** 2) / 2


LINE = np.array([[1.0, 1], [1, 2], [1, 3]]), np.array([1.0, 2, 2])


def housing(standardised):
    X, y = datasets.housing()
    X = datasets.standardise(X) if standardised else X
    return quadratic(jaxgd.costs.least_squares, jaxgd.Linear.zeros(8, intercept=True), X, y)


def test_the_line(dtype):
    exact = quadratic(squares, np.zeros(2), *LINE)
    np.testing.assert_allclose(exact.minimizer, [2 / 3, 1 / 2], rtol=1e-5)
    assert exact.minimum == pytest.approx(1 / 36, rel=1e-5)
    assert exact.max_stable_rate == pytest.approx(0.36059, rel=2e-5)
    assert exact.gap(np.zeros(2)) == pytest.approx(3 / 2 - 1 / 36, rel=1e-5)
    assert jax.jit(exact.gap)(jnp.zeros(2)) == pytest.approx(3 / 2 - 1 / 36, rel=1e-5)
    one_step = exact.descent(np.zeros(2), learning_rate=0.1, steps=1)
    np.testing.assert_allclose(one_step, [1 / 6, 11 / 30], rtol=1e-5)
    assert "<td>0.36059</td>" in exact._repr_html_()


def test_a_flat_valley_has_the_minimizer_nearest_the_start(dtype):
    exact = quadratic(squares, np.array([3.0, 0]), np.ones((3, 2)), np.ones(3))
    np.testing.assert_allclose(exact.minimizer, [2, -1], rtol=1e-5)
    np.testing.assert_allclose(exact.eigenvalues, [0, 2], rtol=1e-5)
    assert exact.condition_number == np.inf
    assert exact.optimal_rate == pytest.approx(0.5)
    np.testing.assert_allclose(exact.distance(np.array([[0, 1], [1, 1]])), [0, 0.5**0.5], atol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_a_singular_hessian_keeps_its_rank(seed, dtype):
    random, rank = np.random.default_rng(seed), 1 + seed % 3
    X = random.normal(size=(9, rank)) @ random.normal(size=(rank, 4))
    start, y = random.normal(size=4), random.normal(size=9)
    exact = quadratic(squares, start, X, y)
    assert np.count_nonzero(exact.eigenvalues) == rank
    nearest = start + np.linalg.lstsq(X, y - X @ start, rcond=1e-10)[0]
    np.testing.assert_allclose(exact.minimizer, nearest, atol=1e3 * np.finfo(dtype).eps)


def test_an_exact_fit_with_fewer_rows_than_columns_is_found(float64):
    for seed in range(40):
        random = np.random.default_rng(seed)
        X = random.normal(size=(3, 4)) * [[1], [1e-2], [1e-3]]
        exact = quadratic(squares, np.zeros(4), X, LINE[1])
        np.testing.assert_allclose(exact.minimizer, np.linalg.lstsq(X, LINE[1])[0], atol=1e-3)


def test_columns_in_very_different_units_keep_the_small_eigenvalue(float64):
    X = np.array([[1e-5, 1e5], [-1e-5, 2e5], [1e-5, 3e5]])
    exact = quadratic(squares, np.zeros(2), X, LINE[1])
    largest = 14e10 / 3
    np.testing.assert_allclose(exact.eigenvalues, [(14 / 3 - 4 / 9) / largest, largest], rtol=1e-5)


@pytest.mark.parametrize(
    ("signs", "slope", "message"),
    [([1, -1], 0, "no minimum: it curves downward"), ([1, 0], 1, "no minimum.*slopes")],
)
def test_a_quadratic_without_a_minimum_says_so(signs, slope, message):
    with pytest.raises(ValueError, match=message):
        quadratic(
            lambda w, s, b: s @ w**2 + b * w[1], np.ones(2), np.array(signs, "f"), 1.0 * slope
        )


def test_n_rows_is_filled_as_in_a_run():
    def cost(w, X, y, *, n_rows):
        return squares(w, X, y) + w @ w / (2 * n_rows)

    np.testing.assert_allclose(quadratic(cost, np.zeros(2), *LINE).minimizer, [3 / 8, 7 / 12], 1e-5)


def test_nan_in_the_data_is_refused():
    with pytest.raises(ValueError, match="Check the data for NaN"):
        quadratic(squares, np.zeros(2), LINE[0], np.array([1, np.nan, 2]))


def test_too_many_parameters_are_refused():
    with pytest.raises(ValueError, match="limited to 8,192"):
        quadratic(lambda w: w @ w, np.ones(10_000))


@pytest.mark.usefixtures("data")
def test_california_housing(dtype):
    exact, rounding = housing(standardised=True), 2e-4 * (dtype is np.float32)
    assert exact.condition_number == pytest.approx(263.36, abs=0.005, rel=rounding)
    assert exact.max_stable_rate == pytest.approx(0.511864, abs=1e-6, rel=rounding)
    assert exact.optimal_rate == pytest.approx(0.509928, abs=1e-6, rel=rounding)
    steps = exact.steps_to(exact.start, 1e-4, learning_rate=[0.01, exact.optimal_rate])
    np.testing.assert_allclose(steps, [47_257, 925], rtol=rounding)
    rates = np.geomspace(1e-4, 10, 128)
    steps = exact.steps_to(exact.start, 1e-4, learning_rate=rates)
    assert np.isinf(steps).sum() == 33
    assert rates[steps.argmin()] == pytest.approx(0.502097, abs=1e-6)

    raw = housing(standardised=False)
    assert raw.max_stable_rate == pytest.approx(1.2833e-7, rel=1e-4)
    assert raw.condition_number == pytest.approx(2.6e11, rel=0.02)


def test_sharpness_is_the_top_eigenvalue_of_a_network():
    def cost(params, x):
        return jnp.mean((jnp.tanh(x * params[:40]) @ params[40:] - jnp.sin(x[:, 0])) ** 2)

    x, params = np.linspace(-2, 2, 20, dtype="f")[:, None], np.cos(np.arange(80, dtype="f"))
    top = np.linalg.eigvalsh(jax.jit(jax.hessian(cost))(params, x))[-1]
    assert jax.jit(sharpness, static_argnums=0)(cost, params, x) == pytest.approx(top, rel=1e-4)


@jax.jit
def diagonal_sharpness(curvatures):
    return sharpness(lambda w, h: h @ w**2 / 2, jnp.ones_like(curvatures), curvatures)


@pytest.mark.parametrize(
    ("curvatures", "top"),
    [
        (np.linspace(0, 1, 20_000), 1),  # far too large for a dense Hessian
        (np.array([-9, -5, -2]), -2),
        (np.array([1e20, 1e20, 1e20]), 1e20),
        (np.zeros(3), 0),
    ],
)
def test_sharpness_of_a_diagonal_hessian(curvatures, top):
    found = diagonal_sharpness(curvatures.astype("f"))
    assert found == pytest.approx(top, rel=2e-3)


def test_sharpness_can_be_recorded():
    def cost(w):
        return w**4 / 4

    record = {"sharpness": lambda w: sharpness(cost, w), "w": lambda w: w}
    history = jaxgd.minimize(cost, 1.0, learning_rate=0.1, steps=5, record=record).history
    np.testing.assert_allclose(history["sharpness"], 3 * history["w"] ** 2, rtol=1e-5)
    assert history["sharpness"][-1] < 2
