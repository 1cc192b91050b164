import numpy as np

from jaxgd.linalg.factorisations.spectrum import decompose


def test_small_units_are_not_mistaken_for_a_null_direction():
    units = np.array([1e8, 1e-8])
    spectrum = decompose(np.array([[2, 1], [1, 2]]) * np.outer(units, units), 1e-6)
    assert spectrum.rank == 2
    np.testing.assert_allclose(spectrum.solve(3 * units), 1 / units, rtol=1e-14)


def test_a_singular_matrix_gives_the_shortest_solution_and_its_null_space():
    a, b = np.random.default_rng(0).normal(size=(2, 10))
    X = np.c_[1e8 * a, 2e8 * a, 1e-8 * b]
    spectrum = decompose(X.T @ X, 1e-14)
    np.testing.assert_allclose(spectrum.solve(X.T @ (5 * a + b)), [1e-8, 2e-8, 1e8], rtol=1e-12)
    np.testing.assert_allclose(abs(spectrum.null_space.T), [np.array([2, 1, 0]) / 5**0.5])
    assert spectrum.flat_part(X.T @ a) < 1e-14
    assert spectrum.flat_part(spectrum.scale * [1, -1, 0]) > 1.4


def test_a_zero_matrix_is_all_null():
    spectrum = decompose(np.zeros((2, 2)), 1e-14)
    assert (spectrum.rank, spectrum.solve(np.ones(2)).tolist()) == (0, [0, 0])
