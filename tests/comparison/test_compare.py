import functools

import jax
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd.analytic import problems
from jaxgd.comparison.tracking import tracked

METHODS = ["descent", "heavy_ball", "nesterov"]
KAPPA = 1000


@pytest.fixture(scope="module")
def problem():
    return problems.spectrum(np.geomspace(1 / KAPPA, 1, 20))


@pytest.fixture(scope="module")
def result(problem):
    return jaxgd.compare(problem, METHODS)


def errors_by_hand(problem, optimizer, steps):
    def step(carry, _):
        w, state = carry
        updates, state = optimizer.update(jax.grad(problem.cost)(w, *problem.data), state)
        return (w + updates, state), w

    path = jax.lax.scan(step, (problem.start, optimizer.init(problem.start)), length=steps)[1]
    return np.linalg.norm(path, axis=1) / np.linalg.norm(problem.start)


def test_it_recovers_the_textbook_contraction_factors(result):
    textbook = {
        "heavy_ball": (KAPPA**0.5 - 1) / (KAPPA**0.5 + 1),
        "nesterov": 1 - 2 / (3 * KAPPA + 1) ** 0.5,
        "descent": (KAPPA - 1) / (KAPPA + 1),
    }
    assert [standing.name for standing in result] == list(textbook)
    for standing in result:
        factor = textbook[standing.name]
        assert standing.best_contraction == pytest.approx(factor, rel=1e-5)
        for found in (standing.contraction, standing.predicted_contraction):
            assert found == pytest.approx(factor, rel=0.01)
            # Any factor near 1 passes the line above, so hold its distance from 1 as well.
            assert 1 - found == pytest.approx(1 - factor, rel=0.15)


def test_steps_are_those_of_a_loop_written_by_hand(problem, result):
    for standing in result:
        sgd = optax.sgd(**standing.settings, nesterov=standing.name == "nesterov")
        errors = errors_by_hand(problem, sgd, int(1.25 * standing.steps))
        assert standing.steps == pytest.approx(np.flatnonzero(errors > 1e-4)[-1] + 1, abs=1)
        assert standing.predicted_steps == pytest.approx(standing.steps, abs=1)
        assert standing.gradients == standing.steps
        assert standing.seconds > 0
        best = problem.exact.best_settings(standing.name)
        assert standing.steps <= problem.exact.steps_to(problem.start, 1e-4, **best)


@pytest.mark.parametrize("ends", [(1e-3, 1), (1e-14, 1e-12), (1e3, 1e5)], ids=str)
def test_a_grid_that_misses_the_best_rate_is_widened(problem, result, ends):
    again = jaxgd.compare(problem, ["heavy_ball"], learning_rate=np.geomspace(*ends, 13)).best
    assert again.steps == pytest.approx(result["heavy_ball"].steps, rel=0.03)
    assert again.steps < result["nesterov"].steps
    assert not again.edges


def test_a_target_that_is_not_reached_is_not_claimed(problem):
    short = jaxgd.compare(problem, ["descent", "heavy_ball"], max_steps=110)
    assert [standing.name for standing in short] == ["heavy_ball", "descent"]
    assert all(s.steps == np.inf and s.error > 1e-5 and np.isnan(s.seconds) for s in short)
    assert "ended at" in repr(short)
    with pytest.raises(ValueError, match="No optimizer reached"):
        _ = short.best


def test_gradients_count_those_of_a_line_search():
    calls = []

    @jax.custom_vjp
    def counted(w):
        return w

    counted.defvjp(lambda w: (w, None), lambda _, g: (jax.debug.callback(calls.append, 0) or g,))
    valley = problems.rosenbrock()
    lbfgs = tracked(optax.lbfgs, valley.error, 1e-4)()

    def cost(w):
        return valley.cost(counted(w))

    @jax.jit
    def step(w, state):
        value, grad = jax.value_and_grad(cost)(w)
        updates, state = lbfgs.update(grad, state, w, value=value, grad=grad, value_fn=cost)
        return w + updates, state

    w, state, steps = valley.start, jax.tree.map(np.asarray, lbfgs.init(valley.start)), 0
    while valley.error(w) > 1e-4:
        (w, state), steps = step(w, jax.device_put(state)), steps + 1
    jax.effects_barrier()
    assert state[1].needed == (steps, len(calls))
    assert len(calls) > 2 * steps


def test_swinging_through_the_target_does_not_count():
    watcher = tracked(optax.identity(), abs, 0.1)
    state = watcher.init(np.float32(1))
    for error in np.array([1, *[0.01] * 9, 0.5, *[0.01] * 10, 0.5], "f"):
        _, state = watcher.update(0.0, state, error)
    assert state[1].reached()
    assert state[1].needed.steps == 11


def test_tables_plots_and_names(problem):
    name = "<b>$_x^$</b>"
    named = jaxgd.compare(problem, {name: optax.sgd})
    assert named.table("pandas")["optimizer"].tolist() == [name]
    assert "<td>&lt;b&gt;$_x^$&lt;/b&gt;</td>" in named._repr_html_()
    assert jax.tree.map(lambda leaf: leaf, named)[name].steps == named[0].steps
    ax = jaxgd.plot.comparison(named)
    ax.figure.canvas.draw()  # mathematics that cannot be parsed would raise here
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), named[0].history["error"])
    step, theory = ax.lines[1].get_data()
    np.testing.assert_allclose(theory, (999 / 1001) ** step, rtol=1e-2)


def test_a_sweep_reports_each_lanes_steps_to_a_target(problem):
    rates = [1e-3, 0.5, 1.9, 3]
    runs = jaxgd.sweep(
        problem.cost,
        problem.start,
        *problem.data,
        learning_rate=rates,
        steps=20_000,
        record={"error": problem.error},
    )
    for target in (0.3, 1e-3):  # before the history thins, and after
        exact = problem.exact.steps_to(problem.start, target, learning_rate=rates)
        np.testing.assert_allclose(runs.steps_to(target), [np.inf, *exact[1:]], atol=1)
    assert runs[2].history.steps_to(0.3) == runs.steps_to(0.3)[2] < 512
    with pytest.raises(ValueError, match="no scalar 'gap'"):
        runs.steps_to(1e-3, "gap")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"problem": sum}, "takes a problem with a known answer"),
        ({"optimizers": optax.adam}, "a list, or a dict"),
        ({"optimizers": ["adan"]}, "'adan' is not an optimizer"),
        ({"optimizers": [optax.adam(0.1)]}, "has no name"),
        (
            {"optimizers": [optax.sgd, functools.partial(optax.sgd, momentum=0.9)]},
            "name of its own",
        ),
        ({"optimizers": [(optax.adam, {"momentum": [0.9]})]}, "no setting 'momentum'"),
        ({"learning_rate": [-1, 1]}, "finite and positive"),
        ({"target": 2}, "between 0 and 1"),
        ({"max_steps": 1.5}, "must be an integer"),
    ],
)
def test_bad_input_is_named(problem, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgd.compare(**{"problem": problem} | options)


def test_a_flat_minimum_is_ranked_by_the_gap_in_cost():
    known = jaxgd.analytic.problem(lambda w: (w[0] * w[1] - 2) ** 2, np.array([0.5, 3.0]))
    result = jaxgd.compare(known, {"slow": optax.sgd(0.01), "quick": optax.sgd(0.05)})
    assert (result.measure, result.best.name) == ("gap", "quick")
    assert "gap in cost of 0.0001, because the minimum is flat" in repr(result)
    w, steps = np.array([0.5, 3.0]), 0
    while (w.prod() - 2) ** 2 > 1e-4 * 0.25:
        w, steps = w - 0.01 * 2 * (w.prod() - 2) * w[::-1], steps + 1
    assert result["slow"].steps == steps


def test_an_equal_minimum_elsewhere_counts_as_reached():
    def wells(w):
        return (w**2 - 1) ** 2

    field = {"descent": optax.sgd(0.05)}
    here, there = (jaxgd.analytic.problem(wells, 0.5, minimizer=end) for end in (1.0, -1.0))
    assert jaxgd.compare(here, field).measure == "distance"
    assert jaxgd.compare(here, field, max_steps=8).measure == "distance"
    result = jaxgd.compare(there, field, max_steps=200)
    assert (result.measure, result.best.reached) == ("gap", True)
