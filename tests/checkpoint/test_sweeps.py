"""Sweeps that are saved and resumed."""

import functools
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from benchmarks import kills
from benchmarks.kills import identical
from jaxgd import Status
from tests.saving import STEPS, chunks_of, folders_left_by_kills, no_steps

pruned = functools.partial(kills.run_sweep, STEPS)


def test_a_pruned_sweep_resumes_bit_for_bit_from_any_save(tmp_path):
    expected = pruned()
    assert np.unique(expected.steps).tolist() == [38, 75, 150, 600]
    runs, folders = folders_left_by_kills(pruned, tmp_path, 230)
    assert identical(runs, expected)
    for folder in folders:
        assert identical(pruned(checkpoint=folder), expected), folder
    with no_steps():
        assert identical(pruned(checkpoint=tmp_path / "run"), expected)
    assert identical(jaxgd.load(tmp_path / "run"), expected)
    with pytest.raises(ValueError, match=r"in its grid\."):
        jaxgd.sweep(
            kills.cost,
            kills.start,
            kills.X,
            kills.y,
            over={"learning_rate": np.geomspace(1e-4, 0.2, 7), "seed": [0, 1]},
            prune=True,
            checkpoint=tmp_path / "run",
            steps=STEPS,
        )


@pytest.mark.parametrize("chunk", [7, 128])
def test_the_length_of_a_chunk_changes_no_bit(chunk):
    expected = pruned()
    with chunks_of(chunk):
        assert identical(pruned(), expected)


def bowl(w):
    """It is not finite beyond 3, which the highest rate reaches in steps that skip the cost."""
    return jnp.sum(jnp.cosh(w - 1) - 1e-3 * jnp.log(3 - w))


def converging(start=np.zeros(2, "f"), **options):  # noqa: B008
    over = {"optimizer": [optax.sgd, functools.partial(optax.sgd)]}
    axes = {"learning_rate": [2e-3, 0.02, 0.5, 9], "over": over}
    return jaxgd.sweep(bowl, start, **{} if isinstance(start, jaxgd.Sweep) else axes, **options)


def test_groups_and_pools_resume_with_their_verdicts(tmp_path, tune):
    tune(pool_bytes=20_000)
    run = functools.partial(converging, max_steps=1000)
    expected = run()
    assert set(expected.status) > {Status.CONVERGED, Status.MAX_STEPS}
    _, folders = folders_left_by_kills(run, tmp_path, 704)  # a GPU takes 16 steps at a time
    for folder in folders[::2]:
        runs = run(checkpoint=shutil.copytree(folder, tmp_path / "resumed" / folder.name))
        assert identical([*map(outcome, runs)], [*map(outcome, expected)])

    with pytest.warns(jaxgd.CheckpointWarning, match="not finished"):
        begun = jaxgd.load(folders[0])
    assert len(begun) == 2  # of eight: the other pools have not begun
    assert 0 < begun.steps[0] <= 704
    loaded = jaxgd.load(folders[-1])
    assert loaded.settings["optimizer"][0] == "sgd"
    assert len(set(loaded.settings["optimizer"])) == 2
    assert loaded.best.settings["learning_rate"] == expected.best.settings["learning_rate"]

    further = functools.partial(converging, expected)
    onward, folders = folders_left_by_kills(further, tmp_path / "further", 3000)
    assert (onward.status != Status.MAX_STEPS).all()
    for folder in folders[::2]:
        assert identical([*map(outcome, further(checkpoint=folder))], [*map(outcome, onward)])


def outcome(fit):
    return fit.params, fit.cost, fit.status, fit.steps, fit.history


def test_an_optimizer_may_keep_a_random_key(tmp_path):
    def noisy(**options):
        optimizer = functools.partial(optax.noisy_sgd, key=0)
        return jaxgd.sweep(
            jnp.cosh, 1.0, optimizer=optimizer, learning_rate=[0.1, 0.2], steps=20, **options
        )

    runs, folders = folders_left_by_kills(noisy, tmp_path, 15)
    assert identical(noisy(checkpoint=folders[0]), runs)
    optimizer, w = optax.noisy_sgd(0.1, key=0), jnp.ones(())
    state = optimizer.init(w)
    for _ in range(20):
        update, state = optimizer.update(jnp.sinh(w), state)
        w += update
    assert runs.params[0] == pytest.approx(float(w), rel=1e-4)
