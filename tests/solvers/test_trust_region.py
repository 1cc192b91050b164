"""Which solver runs, its subproblem, and that it is a solver like any other."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq

import jaxgd
from benchmarks import curve_fits
from benchmarks.problems import CURVES, rosenbrock
from jaxgd import Status
from jaxgd.linalg.operators.trust_region import exact_step, truncated_step
from tests.examples import MINIMUM, X, Y, assert_close, assert_equal, line
from tests.saving import folders_left_by_kills

DECAY, CURVE = curve_fits.COSTS[curve_fits.decay], CURVES["large decay"]
FIT = DECAY, np.array(CURVE.start, float), CURVE.x, CURVE.y()


@jax.jit
def both_steps(H, g, radius):
    exact = exact_step(H, lambda rows: rows @ H, g, radius, 0.0, 2e-16)
    return exact, truncated_step(lambda v: H @ v, g, radius)


@given(seed=st.integers(0, 10**6), shift=st.floats(-3, 3), hard=st.booleans())
def test_the_subproblem_meets_its_optimality_conditions(float64, seed, shift, hard):
    rng = np.random.default_rng(seed)
    values, vectors = np.sort(rng.normal(size=5)) + shift, np.linalg.qr(rng.normal(size=(5, 5)))[0]
    H, g = vectors * values @ vectors.T, vectors @ (rng.normal(size=5) * [not hard, 1, 1, 1, 1])
    radius = 10 ** rng.uniform(-2, 2)
    step, rough = map(np.asarray, both_steps(H, g, radius))
    multiplier, length = -step @ (H @ step + g) / (step @ step), np.linalg.norm(step)
    assert_allclose(H @ step + multiplier * step, -g, atol=1e-9 * (1 + length))
    assert multiplier >= max(0, -values[0]) - 1e-9
    assert multiplier < 1e-9 or length > 0.86 * radius
    assert length <= 1.01 * radius
    # Conjugate gradients do at least as well as the best step down the gradient.
    down = -g * min(radius / np.linalg.norm(g), g @ g / max(g @ H @ g, 1e-300))
    assert rough @ (g + H @ rough / 2) <= down @ (g + H @ down / 2) + 1e-9
    assert np.linalg.norm(rough) <= radius * (1 + 1e-9)


@pytest.mark.parametrize(
    ("options", "solver"),
    [
        ({}, "closed_form"),
        ({"tol": 1e-3, "max_steps": 9}, "closed_form"),
        ({"optimizer": "gauss_newton"}, "newton"),
        ({"l1": 0.01}, "proximal_newton"),
        ({"learning_rate": 0.01}, "sgd"),
        ({"steps": 1}, "sgd"),
        ({"epochs": 1, "batch_size": 2}, "sgd"),
        ({"optimizer": "nesterov"}, "nesterov"),
        ({"optimizer": optax.adam, "steps": 1}, "adam"),
        ({"optimizer": functools.partial(optax.adam, b1=0.5), "steps": 1}, "optax"),
    ],
)
def test_jaxgd_chooses_only_when_the_call_does_not(options, solver):
    assert jaxgd.minimize(line, (0, 0), X, Y, **options).solver == solver


def test_an_axis_counts_as_an_option():
    def solver(**over):
        return jaxgd.sweep(line, (0, 0), X, Y, over=over).solver

    assert solver(seed=[0, 1]) == "closed_form"
    assert solver(steps=[1, 2]) == solver(momentum=[0.1, 0.5]) == "sgd"
    assert solver(optimizer=["newton", "lbfgs"]) == "newton+lbfgs"


def test_gauss_newton_refuses_another_cost():
    with pytest.raises(ValueError, match="needs a sum of squares"):
        jaxgd.minimize(jnp.cosh, 1.0, optimizer="gauss_newton")


def test_a_newton_step_is_the_hand_derived_one():
    fit = jaxgd.minimize(lambda w: w - jnp.log(w), 0.75, optimizer="newton", steps=2)
    assert_allclose(fit.params, 1 - 0.25**4, 1e-6)  # 1 - w is squared at each step


@pytest.mark.parametrize("optimizer", [None, "newton", "lbfgs", "momentum"])
def test_a_run_that_is_continued_keeps_its_solver(optimizer):
    def run(start, steps, **options):
        return jaxgd.minimize(rosenbrock, start, max_steps=steps, check=False, **options)

    options = {"optimizer": optimizer, "learning_rate": 1e-4 if optimizer == "momentum" else None}
    halves, whole = run(run((-1.2, 1), 4, **options), 4), run((-1.2, 1), 8, **options)
    assert (halves.solver, halves.steps) == (optimizer or "gauss_newton", 8)
    assert_close(halves.params, whole.params, 1e-4 if optimizer in ("lbfgs", "momentum") else 0)


def test_descent_and_newton_take_up_each_others_runs():
    rough = jaxgd.minimize(line, (0, 0), X, Y, optimizer="adam", steps=10)
    polished = jaxgd.minimize(line, rough, X, Y, optimizer="newton")
    assert_close(polished.params, MINIMUM, 1e-5)
    assert jaxgd.minimize(line, polished, X, Y, learning_rate=0.1, steps=2).solver == "sgd"


def test_a_kill_resumes_to_the_identical_result(tmp_path):
    fit, folders = folders_left_by_kills(functools.partial(jaxgd.minimize, *FIT), tmp_path, 3)
    resumed = jaxgd.minimize(*FIT, checkpoint=folders[0])
    assert_equal((resumed.params, resumed.history.cost), (fit.params, fit.history.cost))
    assert jaxgd.load(folders[0]).solver == "gauss_newton"
    with pytest.raises(ValueError, match="in its bounds"):
        jaxgd.minimize(*FIT, checkpoint=folders[0], bounds=(-1e6, 1e6))


@pytest.mark.parametrize("options", [{}, {"optimizer": "newton", "steps": 20}])
def test_it_runs_under_jit_vmap_and_grad(float64, options):
    def root(c):
        return jaxgd.minimize(lambda w: (w**3 - c) ** 2, 1.0, **options).params

    c = np.array([2.0, 27.0])
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(root)))(c)
    assert_allclose((value, slope), (c ** (1 / 3), c ** (-2 / 3) / 3), 1e-7)


def test_steps_that_have_not_settled_have_no_derivative():
    def solved(c):
        return jaxgd.minimize(lambda w: jnp.cosh(w - c), 9.0, optimizer="newton", steps=1).params

    assert np.isnan(jax.grad(solved)(0.0))


def test_large_residuals_do_not_keep_gauss_newton_from_converging(dtype):
    t, y = np.array([1.0, 2, 3]), np.array([2.0, 4, -8])
    fit = jaxgd.minimize(lambda w, t, y: jnp.sum((jnp.exp(t * w) - y) ** 2), 1.0, t, y)
    root = brentq(lambda w: (np.exp(t * w) - y) @ (t * np.exp(t * w)), -2, 0)
    assert fit.solver == "gauss_newton"
    assert_allclose(fit.params, root, 1e-5)


def test_newton_leaves_a_saddle():
    fit = jaxgd.minimize(lambda w: w[0] ** 2 + jnp.cos(w[1]), np.zeros(2))
    assert_allclose(abs(fit.params), [0, np.pi], 1e-5)


def test_many_badly_scaled_parameters_need_no_matrix():
    def cost(w, curvature):
        return jnp.sum(curvature * jnp.logaddexp(w - 1, 1 - w))

    fit = jaxgd.minimize(cost, np.zeros(100_000), np.geomspace(1e-3, 1e3, 100_000))
    assert (fit.solver, fit.steps < 20) == ("newton_cg", True)
    assert_allclose(fit.params, 1, 1e-4)


def test_random_curve_fits_converge_only_at_minima(dtype):
    drawn = [curve_fits.draw(seed, dtype) for seed in range(5000, 5060)]
    fits = [problem.fit("auto") for problem in drawn]
    converged = [fit.status is Status.CONVERGED for fit in fits]
    assert_array_equal(
        converged, [p.is_minimum(f.params) for p, f in zip(drawn, fits, strict=True)]
    )
    assert sum(converged) >= 54


@pytest.mark.parametrize("power", [1, 2, 3])
def test_a_cost_that_falls_without_bound_is_told_so(dtype, power):
    with pytest.raises(jaxgd.ConvergenceError, match=r"diverged .* falls without bound"):
        jaxgd.minimize(lambda w: -(w**power), 1.0)


def test_a_sweep_that_is_continued_keeps_its_named_optimizer():
    def run(start, steps, **options):
        return jaxgd.sweep(line, start, X, Y, steps=steps, **options)

    options = {"optimizer": "adam", "learning_rate": 0.3, "over": {"seed": [0, 1]}}
    assert_close(run(run((0, 0), 5, **options), 5).params, run((0, 0), 10, **options).params, 1e-6)
