import functools
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from benchmarks import kills
from benchmarks.kills import identical
from jaxgd import CheckpointWarning, Status
from tests.saving import (
    STEPS,
    after_each_chunk,
    after_each_save,
    chunks_of,
    folders_left_by_kills,
    no_steps,
)

run = functools.partial(kills.run_minimize, STEPS)


@pytest.fixture(scope="module")
def expected():
    return run()


@pytest.fixture(scope="module")
def saves(tmp_path_factory, expected):
    """Folders at steps 480, 960 and 1440 of 1800, or a few later on a GPU, and two at the end."""
    fit, folders = folders_left_by_kills(run, tmp_path_factory.mktemp("saves"), 480)
    assert identical(fit, expected)
    return folders


@pytest.fixture
def halfway(saves, tmp_path):
    return shutil.copytree(saves[1], tmp_path / "halfway")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def steps_saved(folder):
    with pytest.warns(CheckpointWarning, match="has not finished"):
        return jaxgd.load(folder).steps


@pytest.mark.parametrize("moment", range(5))
def test_a_run_resumes_bit_for_bit_from_any_save(saves, expected, tmp_path, moment):
    assert identical(run(checkpoint=shutil.copytree(saves[moment], tmp_path / "a")), expected)


def test_resuming_takes_only_the_steps_that_are_left(halfway):
    seen = []
    with chunks_of(512), after_each_save(lambda _: seen.append(names(halfway)[-2])):
        run(checkpoint=halfway, checkpoint_every=0)
    assert seen == [f"jaxgd-checkpoint-00000{n}" for n in (3, 4, 5)]  # 1472, 1800 and the end
    assert len(names(halfway)) == 3  # the lock, and the last two


def test_a_finished_run_takes_no_step_and_loads_without_its_cost(saves, expected):
    before = names(saves[-1])
    with no_steps():
        assert identical(run(checkpoint=saves[-1]), expected)
    assert identical(jaxgd.load(saves[-1]), expected)
    assert names(saves[-1]) == before


def test_a_run_killed_before_its_last_save_takes_no_step_either(saves, expected, tmp_path):
    folder = shutil.copytree(saves[-2], tmp_path / "a")
    with no_steps():
        assert all(identical(run(checkpoint=folder), expected) for _ in range(2))


def test_the_work_so_far_loads_and_can_be_continued(halfway, expected):
    with pytest.warns(CheckpointWarning, match="has not finished"):
        early = jaxgd.load(halfway)
    assert early.status is Status.MAX_STEPS
    assert 960 <= early.steps < 992
    assert np.isnan(early.cost)
    np.testing.assert_array_equal(early.history.cost[:512], expected.history.cost[:512])
    options = {"optimizer": optax.adam, "batch_size": 128, "steps": 3 * STEPS - early.steps}
    fit = jaxgd.minimize(kills.cost, early, kills.X, kills.y, **options)
    np.testing.assert_allclose(fit.params["out"], expected.params["out"], rtol=1e-4, atol=1e-6)


def flip_a_bit(checkpoint):
    largest = max(checkpoint.glob("ocdbt*/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


def edit_a_number(checkpoint):
    path = checkpoint / "_CHECKPOINT_METADATA"
    path.write_text(path.read_text().replace(r"rung\": 0", r"rung\": 1"))


def empty_every_file(checkpoint):
    for path in checkpoint.rglob("*"):
        if path.is_file():
            path.write_bytes(b"")


@pytest.mark.parametrize("damage", [flip_a_bit, edit_a_number, empty_every_file])
def test_a_damaged_checkpoint_is_passed_over_and_kept(halfway, expected, damage):
    damage(halfway / "jaxgd-checkpoint-000002")
    with pytest.warns(CheckpointWarning, match="damaged.*goes on from jaxgd-checkpoint-000001"):
        assert identical(run(checkpoint=halfway), expected)
    assert "jaxgd-checkpoint-000002.damaged" in names(halfway)


def test_with_every_checkpoint_damaged_the_run_starts_afresh(halfway, expected):
    empty_every_file(halfway)
    with pytest.warns(CheckpointWarning, match="damaged"), pytest.raises(FileNotFoundError):
        jaxgd.load(halfway)
    with pytest.warns(CheckpointWarning, match="starts afresh"):
        assert identical(run(checkpoint=halfway), expected)


@pytest.mark.parametrize("room", [0, 2000])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # orbax's writers
def test_a_full_disk_keeps_the_last_checkpoint_and_the_run(halfway, expected, room):
    limits, saved = resource.getrlimit(resource.RLIMIT_FSIZE), steps_saved(halfway)
    run(checkpoint=shutil.copytree(halfway, halfway.with_name("compiled")))
    with pytest.warns(CheckpointWarning, match="could be saved.*since jaxgd-checkpoint-000002"):  # noqa: PT031
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            fit = run(checkpoint=halfway)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert identical(fit, expected)
    assert steps_saved(halfway) == saved


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    theirs = [tmp_path / name / "notes" for name in ("1", "jaxgd-checkpoint-old", "x.orbax-tmp")]
    for path in theirs:
        path.parent.mkdir()
        path.write_text("mine")
    with chunks_of(900):
        run(checkpoint=tmp_path, checkpoint_every=0)
    assert [path.read_text() for path in theirs] == ["mine"] * 3


def test_a_second_run_cannot_write_to_the_folder(tmp_path, expected):
    def intrude(_):
        with pytest.raises(RuntimeError, match="Another run is writing"):
            run(checkpoint=tmp_path)

    with after_each_save(intrude):
        run(checkpoint=tmp_path)
    assert identical(run(checkpoint=tmp_path), expected)


def signal_in_first_chunk(*numbers):
    pending = list(numbers)

    def send():
        while pending:
            signal.raise_signal(pending.pop())

    return after_each_chunk(send)


@pytest.fixture
def handler():
    """Sets a signal's handler until the test ends."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield signal.signal
    for number, old in before.items():
        signal.signal(number, old)


def test_ctrl_c_saves_before_it_stops(tmp_path, handler, expected):
    with (
        signal_in_first_chunk(signal.SIGINT),
        chunks_of(336),
        pytest.raises(jaxgd.Interrupted) as caught,
    ):
        run(checkpoint=tmp_path)
    assert caught.value.result.steps == steps_saved(tmp_path) == 336
    stopped = caught.value.result
    assert stopped.cost == pytest.approx(float(kills.cost(stopped.params, kills.X, kills.y)), 1e-5)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert identical(run(checkpoint=tmp_path), expected)


def test_a_second_ctrl_c_stops_at_once(tmp_path, handler):
    with signal_in_first_chunk(signal.SIGINT, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path)
    assert names(tmp_path) == ["jaxgd.lock"]


def test_sigterm_reaches_its_handler_after_a_save(tmp_path, handler, expected):
    seen = []
    handler(signal.SIGTERM, lambda *_: seen.append(steps_saved(tmp_path)))
    with signal_in_first_chunk(signal.SIGTERM), chunks_of(336):
        assert identical(run(checkpoint=tmp_path), expected)
    assert seen == [336]


def test_a_thread_can_save(tmp_path, expected):
    with ThreadPoolExecutor() as pool:
        pool.submit(run, checkpoint=os.fspath(tmp_path)).result()
    assert identical(jaxgd.load(tmp_path), expected)


@pytest.mark.parametrize(("saving", "saves"), [(0, 4), (2, 2)])
def test_by_default_a_slow_disk_is_used_less_often(tmp_path, monkeypatch, saving, saves):
    """Nine chunks take 20 s each, so a save is due in each of three minutes, and one at the end."""
    now, written = [0], []

    def pass_time(seconds):
        now[0] += seconds

    monkeypatch.setattr("jaxgd.runtime.watchers.checkpoints.monotonic", lambda: now[0])
    with (
        chunks_of(200),
        after_each_chunk(lambda: pass_time(20)),
        after_each_save(lambda n: (written.append(n), pass_time(saving))),
    ):
        run(checkpoint=tmp_path)
    assert len(written) == saves


def test_a_failed_run_raises_the_same_error_again(tmp_path):
    def diverge():
        with pytest.raises(jaxgd.ConvergenceError, match="diverged") as caught:
            jaxgd.minimize(lambda w: jnp.cosh(w), 2.0, learning_rate=3.0, checkpoint=tmp_path)
        return caught.value

    first = diverge()
    with no_steps():
        again = diverge()
    assert str(again) == str(first)
    assert identical(again.result, first.result)


def test_bad_options_are_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    for options, error, message in [
        ({"checkpoint_every": 5}, ValueError, "pass checkpoint="),
        ({"checkpoint": tmp_path, "checkpoint_every": -1}, ValueError, "number of seconds"),
        ({"checkpoint": tmp_path, "checkpoint_every": np.nan}, ValueError, "number of seconds"),
        ({"checkpoint": True}, TypeError, "path of a folder"),
        ({"checkpoint": ""}, TypeError, "path of a folder"),
        ({"checkpoint": "scheme://runs"}, ValueError, "is a URL"),
        ({"checkpoint": tmp_path / "file"}, FileExistsError, "file"),
    ]:
        with pytest.raises(error, match=message):
            run(**options)
    with pytest.raises(TypeError, match="cannot stop to save"):
        jax.jit(lambda: run(checkpoint=tmp_path))()
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        jaxgd.load(tmp_path / "nothing")
    assert names(tmp_path) == ["file"]
