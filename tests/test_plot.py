"""What each plot draws is read back from its axes, and held against the numbers."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import jaxgd
from jaxgd import Status, plot

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
DATA, START = ([1.0, 2, 3], [1.0, 2, 2]), np.zeros(2)
RATES = np.geomspace(1e-2, 10, 1000)
AWKWARD = "_US$ per ^{ or $<i>"


def line(theta, x, y):
    return jnp.mean((theta[0] + theta[1] * x - y) ** 2) / 2


def swept(rates, **options):
    record = {"params": lambda params: params, AWKWARD: jnp.sum}
    return jaxgd.sweep(line, START, *DATA, learning_rate=rates, steps=60, record=record, **options)


@pytest.fixture(scope="module")
def exact():
    return jaxgd.analytic.quadratic(line, START, *DATA)


@pytest.fixture(scope="module")
def runs():
    return swept(RATES)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def legend(ax):
    """Renders the plot, which raises if a label is taken for mathematics."""
    ax.figure.canvas.draw()
    texts = ax.get_legend().get_texts() if ax.get_legend() else []
    return [text.get_text().replace(r"\$", "$").strip() for text in texts]


def test_matplotlib_is_imported_only_to_draw():
    code = "import sys, jaxgd; jaxgd.plot.cost; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_cost_draws_the_gap_on_the_exact_curve(runs, exact):
    _, given = pyplot.subplots()
    ax = plot.cost({AWKWARD: runs[300], "fast": runs[-1]}, exact, ax=given)
    assert ax is given
    assert legend(ax) == [AWKWARD, "fast (diverged)", "exact descent"]
    run, _, theory, _ = ax.lines
    np.testing.assert_allclose(run.get_ydata(), runs[300].history.cost - 1 / 36, rtol=1e-4)
    np.testing.assert_allclose(theory.get_xydata(), run.get_xydata(), rtol=1e-3)


def test_the_exact_curve_can_be_left_out(runs, exact):
    assert len(plot.cost(runs[0], exact, theory=False).lines) == 1


def test_cost_stays_readable_with_a_thousand_lanes(runs, exact):
    ax, diverged = plot.cost(runs, exact), (runs.status == Status.DIVERGED).sum()
    assert legend(ax) == [f"{diverged} diverged or non-finite", "exact descent"]
    assert [len(c.get_paths()) for c in ax.collections] == [diverged, 1000 - diverged]
    assert 1.5 < ax.get_ylim()[1] < 1e4


def test_a_metric_is_drawn_under_its_own_name(runs):
    ax = plot.cost(runs[0], metric=AWKWARD)
    assert legend(ax) == []
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), runs[0].history[AWKWARD])


def test_rates_marks_verdicts_and_the_predicted_rates(runs, exact):
    ax, healthy = plot.rates(runs, exact), runs.healthy
    counts = [f"completed ({healthy.sum()})", f"diverged ({(~healthy).sum()})"]
    assert legend(ax) == [*counts, "predicted limit, 0.36059", "predicted best, 0.35294"]
    completed, _, _, strip = (points.get_offsets() for points in ax.collections)
    np.testing.assert_array_equal(completed, np.c_[RATES, runs.cost][healthy])
    np.testing.assert_array_equal(strip[:, 0], RATES[~healthy])
    assert ax.get_xlim()[1] > 10
    with_momentum = plot.rates(runs, exact, momentum=0.5)
    assert with_momentum.lines[0].get_xdata()[0] == pytest.approx(1.5 * 0.36059, rel=1e-4)


def test_plots_survive_when_every_lane_diverges(exact):
    lost = swept(RATES * 1e30)
    assert not lost.healthy.any()
    assert legend(plot.rates(lost, exact))[0] == "diverged (1,000)"
    assert legend(plot.cost(lost, exact)) == ["1,000 diverged or non-finite"]
    assert legend(plot.paths(line, lost[0], *DATA)) == ["diverged", "start"]


def test_grid_shows_the_mean_over_seeds_and_hatches_failures():
    rates, momenta = np.geomspace(0.01, 1, 10), [0.0, 0.9]
    runs = jaxgd.sweep(
        line,
        START,
        *DATA,
        learning_rate=rates,
        over={"seed": [0, 1], "momentum": momenta},
        steps=60,
    )
    outcome = runs.cost + runs.settings["seed"]
    ax = plot.grid(runs, outcome=outcome, label=AWKWARD)
    assert legend(ax) == ["diverged", "lowest"]
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_xscale()) == (
        "learning rate",
        "momentum",
        "log",
    )
    expected = runs.to_grid(np.where(runs.healthy, outcome, np.nan)).mean(1).T
    np.testing.assert_allclose(ax.collections[0].get_array().filled(np.nan), expected)


def test_paths_follow_the_parameters_and_frame_the_healthy_ones(runs):
    ax = plot.paths(line, {"slow": runs[100], "fast": runs[-1]}, *DATA)
    assert legend(ax) == ["slow", "fast (diverged)", "start"]
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), runs[100].history["params"])
    assert -1 < ax.get_xlim()[0] < 0 < ax.get_xlim()[1] < 1
    contour = ax.collections[0]
    on_it = contour.get_paths()[5].vertices[0]
    assert line(on_it, *map(np.array, DATA)) == pytest.approx(contour.levels[5], rel=1e-2)
    assert plot.paths(line, runs, *DATA).get_legend().get_title().get_text() == "24 of 1,000 lanes"


def test_ridge_plots_name_the_columns_and_the_best_lam():
    X = pd.DataFrame({AWKWARD: [1.0, 2, 3, 4], "b": [0.1, 0, 0.1, 0.3]})
    y, lams = [1.0, 2, 2, 5], [10, 0, 0.1]
    path, cv = jaxgd.linalg.ridge_path(X, y, lams), jaxgd.linalg.ridge_cv(X, y, lams)
    ax = plot.ridge_path(path)
    curves = dict(zip(legend(ax), ax.lines, strict=True))
    np.testing.assert_array_equal(
        curves[AWKWARD].get_xydata(), np.c_[lams, path.coef[:, 0]][[1, 2, 0]]
    )
    ax = plot.ridge_cv(cv)
    assert legend(ax) == [f"best λ = {cv.lam:g}"]
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), [[cv.lam, cv.errors.min()]])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda runs: plot.cost(runs.cost), "Pass a Fit, a Sweep"),
        (lambda runs: plot.cost(runs[0], metric="params"), "no scalar 'params'"),
        (
            lambda runs: plot.cost(runs[0], jaxgd.analytic.quadratic(line, START + 5, *DATA)),
            "own cost",
        ),
        (lambda runs: plot.rates(runs[0]), "result of jaxgd.sweep"),
        (lambda runs: plot.rates(runs, outcome="score"), "outcome is one of"),
        (lambda runs: plot.grid(runs), "needs two axes"),
        (lambda runs: plot.grid(runs, "learning_rate", "decay"), "no axis 'decay'"),
    ],
)
def test_bad_input_is_named(runs, draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(runs)


def test_results_show_as_short_tables_with_names_as_text(runs):
    table = runs._repr_html_()
    assert table.count("<tr>") == 22
    assert "<td>999</td><td>10</td><td>DIVERGED</td>" in table
    assert "Fit: COMPLETED" in runs[0]._repr_html_()
    history = runs[0].history._repr_html_()
    assert "<th>_US$ per ^{ or $&lt;i&gt;</th>" in history
    assert "<i>" not in history


def test_a_run_that_starts_at_the_minimum_can_be_drawn():
    problem = line, np.array([2 / 3, 1 / 2]), *DATA
    ax = plot.cost(jaxgd.minimize(*problem, steps=3), jaxgd.analytic.quadratic(*problem))
    assert ax.get_ylabel() == "cost above the minimum"


def test_ridge_results_show_as_tables():
    problem = np.c_[np.ones(3), DATA[0]], DATA[1], [1.0, 2.0]
    assert "<td>[0.375, 0.583333]</td>" in jaxgd.linalg.ridge_path(*problem)._repr_html_()
    assert "<th>error</th>" in jaxgd.linalg.ridge_cv(*problem)._repr_html_()


def grouped_runs(**options):
    def cost(w, x):
        return jnp.mean((w - x) ** 2) / 2

    x, over = np.arange(4.0), {"batch_size": [1, 2], "seed": range(3)}
    options |= {"learning_rate": [0.01, 0.1, 1.9, 9], "over": over, "steps": 50}
    return jaxgd.sweep(cost, 5.0, x, **options), jaxgd.analytic.quadratic(cost, 5.0, x)


def test_rates_by_group_are_means_over_seeds_beside_the_theory():
    runs, exact = grouped_runs(replace=True)
    ax = jaxgd.plot.rates(runs, exact, by="batch_size")
    lines = {line.get_label(): line for line in ax.lines}
    means = runs.to_grid(runs.cost).mean(-1)
    np.testing.assert_allclose(lines["2"].get_ydata()[:3], means[:3, 1], rtol=1e-6)
    assert np.isnan(lines["2"].get_ydata()[3])
    stars = [line.get_xydata().tolist() for line in ax.lines if line.get_marker() == "*"]
    assert [star[0][0] for star in stars[:2]] == [0.1, 0.1]
    rate, mean = next(line for line in ax.lines if line.get_linestyle() == ":").get_data()
    left = (1 - rate[0]) ** 100  # of the squared error; the rows' variance is 1.25
    by_hand = 3.5**2 * left + 1.25 * (1 + rate[0] / (2 - rate[0]) * (1 - left))
    assert mean[0] == pytest.approx(by_hand / 2, 1e-5)


def test_cost_by_group_draws_each_best_setting():
    runs, _ = grouped_runs()
    ax = jaxgd.plot.cost(runs, by="batch_size")
    assert ax.lines[1].get_label() == "2, learning rate 0.1"
    expected = runs.where(batch_size=2, learning_rate=0.1).history.cost.mean(0)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), expected, rtol=1e-5)


def test_a_spike_does_not_flatten_the_lines():
    over = {"learning_rate": [0.1, 0.2, 0.3, 0.4, 0.5], "seed": [0, 1]}
    runs = jaxgd.sweep(lambda w, step: w**2 + 1 + 1e9 * (step == 9), 1.0, over=over, steps=40)
    assert jaxgd.plot.cost(runs, by="learning_rate").get_ylim()[1] < 4
    outcome = np.array([3, 2, 1, 2, 1e9]).repeat(2)
    assert jaxgd.plot.rates(runs, by="seed", outcome=outcome).get_ylim()[1] < 10


def test_a_map_colours_the_time_to_escape():
    over = {"learning_rate": [0.5, 3, 11], "seed": [0]}
    runs = jaxgd.sweep(lambda w: w**2 / 2, 1.0, over=over, steps=50)
    times = jaxgd.plot.grid(runs, escape=True).collections[1].get_array()
    assert times.ravel().tolist() == [None, 5, 2]  # the cost grows 4 and 100 times in a step
