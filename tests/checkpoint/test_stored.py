"""Releases that wrote each format made these folders. They must never be written again.

`write` made format_1/fit and format_1/sweep, and the calls in stored_calls.py made the others.
"""

import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status
from jaxgd.checkpoint import format_1
from tests import saving
from tests.checkpoint import stored_calls

FOLDERS = Path(__file__).with_name("format_1")
heavy_ball = functools.partial(optax.sgd, momentum=0.5)


def bowl(params):
    return (params["w"][0] ** 2).sum() / 2


def line(model, label, lam):
    return (model.coef**2).sum() / 2 + lam


def write(root):
    options = {"learning_rate": 0.25, "steps": 3, "record": {"first": lambda p: p["w"][0][0]}}
    start = {"w": [np.array([1, 2], "f")]}
    jaxgd.minimize(bowl, start, optimizer=heavy_ball, seed=7, checkpoint=root / "fit", **options)
    over = {"learning_rate": [0.5, 1e30], "label": ["a", "b"]}
    options = {"over": over, "steps": 3, "score": lambda model: -model.coef[0]}
    start = jaxgd.Linear(np.ones(1, "f"), columns=("x",))
    jaxgd.sweep(functools.partial(line, lam=1.0), start, checkpoint=root / "sweep", **options)


def heavy_ball_by_hand(steps):
    w, velocity, path = np.array([1.0, 2.0]), 0.0, []
    for _ in range(steps):
        path.append(w)
        velocity = 0.5 * velocity + w
        w = w - 0.25 * velocity
    return np.array([*path, w]), velocity


def test_a_stored_fit_opens():
    fit, (path, velocity) = jaxgd.load(FOLDERS / "fit"), heavy_ball_by_hand(3)
    assert (fit.status, fit.steps, fit.seed, fit.path) == (Status.COMPLETED, 3, 7, "loop")
    assert fit.settings == {"learning_rate": 0.25}
    assert_array_equal(fit.params["w"][0], path[-1])
    assert_array_equal(fit.state[0].trace["w"][0], velocity)
    assert_array_equal(fit.history.step, range(4))
    assert_array_equal(fit.history["first"], path[:, 0])
    assert_allclose(fit.history.cost, (path**2).sum(1) / 2)
    assert fit.cost == pytest.approx(fit.history.cost[-1])


def test_a_stored_fit_goes_on_with_its_momentum():
    fit = jaxgd.minimize(bowl, jaxgd.load(FOLDERS / "fit"), optimizer=heavy_ball, steps=2)
    assert_allclose(fit.params["w"][0], heavy_ball_by_hand(5)[0][-1])


def test_a_stored_sweep_opens():
    runs = jaxgd.load(FOLDERS / "sweep")
    assert runs.shape == (2, 2)
    assert runs.settings["label"].tolist() == ["a", "b", "a", "b"]
    assert runs.status[:2].tolist() == [Status.COMPLETED] * 2
    assert runs.healthy.tolist() == [True, True, False, False]
    assert runs.params.columns == ("x",)
    assert_array_equal(runs.params.coef[:2], 1 / 8)
    assert_array_equal(runs.history.cost[0], 1 + 0.25 ** np.arange(4) / 2)
    assert (runs.best.score, runs.best.settings["learning_rate"]) == (-1 / 8, 0.5)


def copy_of(folder, tmp_path):
    """A folder can be resumed only where JAX and optax trace the same code in the same way."""
    (about,) = (FOLDERS.parent / folder).glob("*/_CHECKPOINT_METADATA")
    versions = json.loads(json.loads(about.read_text())["custom_metadata"]["record"])["versions"]
    here = {"jax": jax.__version__, "optax": optax.__version__}
    if versions != here or jax.default_backend() != "cpu":
        pytest.skip(f"it was written on a CPU, with {versions}")
    return shutil.copytree(FOLDERS.parent / folder, tmp_path / "copy")


UNFINISHED = {"converging": 200, "line_search": 3, "training": 25, "pruned": 70, "reduced": 128}


@pytest.mark.filterwarnings("ignore:.*has not finished")
@pytest.mark.parametrize(
    ("version", "name"), [*((1, name) for name in UNFINISHED), (2, "training"), (2, "pruned")]
)
def test_an_unfinished_folder_goes_on_from_its_saved_step(tmp_path, version, name):
    call, folder = getattr(stored_calls, name), copy_of(f"format_{version}/{name}", tmp_path)
    assert np.max(jaxgd.load(folder).steps) == UNFINISHED[name]
    stop = saving.after_each_save(lambda _: saving.press_ctrl_c())
    with saving.chunks_of(2), stop, pytest.raises(KeyboardInterrupt):
        call(checkpoint=folder, checkpoint_every=0)
    assert 0 < np.max(jaxgd.load(folder).steps) - UNFINISHED[name] <= 16  # one block, on a GPU
    resumed, whole = call(checkpoint=folder), call()
    assert_array_equal((resumed.status, resumed.steps), (whole.status, whole.steps))
    assert_allclose(resumed.params, whole.params, rtol=1e-4, atol=1e-6)
    assert_allclose(resumed.history.cost, whole.history.cost, rtol=1e-5)


def test_a_finished_folder_answers_its_call_and_no_other(tmp_path):
    folder = copy_of("format_1/failing", tmp_path)
    with pytest.raises(jaxgd.ConvergenceError) as fresh:
        stored_calls.failing(optimizer="sgd")  # which was the default
    with saving.no_steps(), pytest.raises(jaxgd.ConvergenceError) as stored:
        stored_calls.failing(checkpoint=folder)
    assert str(stored.value) == str(fresh.value)
    assert_allclose(stored.value.result.params, fresh.value.result.params, rtol=1e-5)
    with pytest.raises(ValueError, match=r"in its optimizer\."):
        stored_calls.failing(checkpoint=folder, optimizer=heavy_ball)


def test_a_finished_sweep_answers_its_call(tmp_path):
    folder, fresh = copy_of("format_1/finished", tmp_path), stored_calls.pruned()
    with saving.no_steps():
        saving.assert_close(stored_calls.pruned(checkpoint=folder), fresh)


def test_a_save_without_the_excursions_gets_the_strictest():
    state = {".lanes.watch.origin": np.ones((1, 3))}
    pool = {"live": [{"state": state}], "parked": None}
    record = {"result": {"sweep": {"parts": []}}, "progress": {"rung": 0, "pieces": [pool]}}
    (batch,) = format_1.upgraded(record)["progress"]["pools"][0]["live"]
    assert_array_equal(batch["state"][".lanes.monitor.excursion"], np.zeros((1, 3)))


@pytest.mark.filterwarnings("ignore:.*has not finished")
def test_a_folder_keeps_the_solver_and_the_groups_that_it_began_with(tmp_path):
    folder = copy_of("format_2/folds", tmp_path)
    assert jaxgd.load(folder).steps.tolist() == [50]
    stop = saving.after_each_save(lambda _: saving.press_ctrl_c())
    with saving.chunks_of(2), stop, pytest.raises(KeyboardInterrupt):
        stored_calls.folds(checkpoint=folder, checkpoint_every=0)
    resumed = stored_calls.folds(checkpoint=folder)
    assert (resumed.solver, stored_calls.folds().solver) == ("sgd", "newton")
    saving.assert_close(resumed, stored_calls.folds(optimizer="sgd"))


@pytest.mark.filterwarnings("ignore:.*has not finished")
def test_an_unfinished_trust_region_sweep_goes_on(tmp_path):
    folder = copy_of("format_3/many_fits", tmp_path)
    stored = jaxgd.load(folder)
    assert (stored.solver, stored.steps.max(), stored.grid.each_axes) == (
        "gauss_newton",
        3,
        ("each",),
    )
    resumed, whole = stored_calls.many_fits(checkpoint=folder), stored_calls.many_fits()
    assert resumed.healthy.all()
    assert_array_equal(resumed.history.cost[:, :3], stored.history.cost[:, :3])
    assert_allclose(resumed.params, whole.params, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*has not finished")
def test_a_stored_model_state_opens_and_goes_on(tmp_path):
    stored = jaxgd.load(FOLDERS.parent / "format_4/stateful")[0].model_state
    key = functools.reduce(lambda key, _: jax.random.split(key)[0], range(12), jax.random.key(1))
    assert (stored["count"], stored["key"]) == (12, key)
    resumed = stored_calls.stateful(checkpoint=copy_of("format_4/stateful", tmp_path))
    saving.assert_close(resumed, stored_calls.stateful())
