"""Streams and callbacks, against hand-written loops."""

import functools
import itertools
import tracemalloc

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status
from jaxgd.core.tuning import tuned
from tests.saving import folders_left_by_kills

START = np.zeros(2, "f")


def batch_at(step):
    X = np.random.default_rng(step).normal([0, 1], size=(4, 2))
    return X, X @ [300, -2] + step % 3


def squares(w, X, y):
    return jnp.mean((X @ w - y) ** 2) / 2


def by_hand(rate, steps):
    """The parameters at each step, and each step's cost."""
    path, costs = [np.zeros(2)], []
    for X, y in map(batch_at, range(steps)):
        costs.append(np.mean((X @ path[-1] - y) ** 2) / 2)
        path.append(path[-1] - rate * X.T @ (X @ path[-1] - y) / 4)
    return np.array(path), np.array(costs)


def recent_cost(w, step):
    return np.mean([squares(w, *batch_at(s)) for s in range(max(0, step - 16), step)])


def train(source=batch_at, start=START, **options):
    return jaxgd.minimize(squares, start, jaxgd.stream(source), **options)


@given(st.integers(1, 600), st.booleans(), st.booleans(), st.booleans())
def test_a_lane_equals_a_hand_written_loop(steps, is_iterable, is_slow, fast):
    fetched = []

    def source(step):
        fetched.append(step)
        return batch_at(step)

    stream = jaxgd.stream(map(source, itertools.count()) if is_iterable else source)
    with tuned(window_seconds=0 if is_slow and steps < 99 else 9):
        runs = jaxgd.sweep(squares, START, stream, learning_rate=[9, 0.01], steps=steps, fast=fast)
    path, costs = by_hand(0.01, steps)
    assert fetched == list(range(steps))
    assert_allclose(runs[1].params, path[-1], rtol=1e-4, atol=1e-3)
    assert_allclose(runs.history.cost[1, : min(steps, 512)], costs[:512], rtol=1e-2)
    assert runs.cost[1] == pytest.approx(recent_cost(runs[1].params, steps), 1e-3)
    assert runs.status[1] == Status.COMPLETED
    assert steps < 5 or runs.status[0] == Status.DIVERGED


def test_groups_and_pools_share_one_pass_while_they_are_pruned(tune):
    tune(pool_bytes=1)
    over = {"learning_rate": [1e-4, 1e-3, 0.1], "optimizer": ["sgd", "momentum"]}
    stream = jaxgd.stream(map(batch_at, range(320)))
    runs = jaxgd.sweep(squares, START, stream, over=over, steps=320, prune=True)
    assert runs.best.settings == {"learning_rate": 0.1, "optimizer": "sgd"}
    assert_allclose(runs.best.params, by_hand(0.1, 320)[0][-1], rtol=1e-3)
    assert_allclose(runs[0].params, by_hand(1e-4, 20)[0][-1], rtol=1e-3)
    assert runs.cost[0] == pytest.approx(recent_cost(runs[0].params, 20), 1e-3)


def test_lanes_of_several_lengths_each_end_on_their_own_batches():
    over = {"steps": [40, 640], "learning_rate": [0.01, 0.02]}
    runs = jaxgd.sweep(squares, START, jaxgd.stream(batch_at), over=over)
    for fit in jaxgd.sweep(squares, runs, jaxgd.stream(batch_at)):
        assert_allclose(fit.params, by_hand(fit.settings["learning_rate"], fit.steps)[0][-1], 1e-3)
        assert fit.cost == pytest.approx(recent_cost(fit.params, fit.steps), 1e-3)
    with pytest.raises(ValueError, match="one pass over an iterable"):
        jaxgd.sweep(squares, runs, jaxgd.stream(map(batch_at, range(9))))


@pytest.mark.parametrize("is_iterable", [False, True])
def test_a_killed_run_resumes_exactly(tmp_path, is_iterable):
    fetched = []

    def run(**options):
        def source(step):
            fetched.append(step)
            return batch_at(step)

        own = map(source, itertools.count()) if is_iterable else source
        return train(own, optimizer="adam", learning_rate=1.0, steps=400, **options)

    whole, folders = folders_left_by_kills(run, tmp_path, 200)
    for folder in folders[0], folders[-2]:
        fetched.clear()
        resumed = run(checkpoint=folder)
        assert_array_equal(resumed.params, whole.params)
        assert_array_equal(resumed.history.cost, whole.history.cost)
        assert resumed.cost == whole.cost
    assert is_iterable or len(fetched) < 300
    with pytest.raises(ValueError, match="differs from this call in its stream"):
        train(lambda step: batch_at(step + 1), steps=400, checkpoint=folders[0])


def test_an_iterator_goes_on_where_the_last_run_left_it():
    batches = map(batch_at, itertools.count())
    fit = train(batches, train(batches, steps=30), steps=30)
    assert_allclose(fit.params, by_hand(0.01, 60)[0][-1], rtol=1e-4)


def test_a_source_may_use_its_arrays_again_and_give_lists():
    X, y = np.empty((4, 2)), np.empty(4)

    def source(step):
        X[:], y[:] = batch_at(step)
        return [X, y.tolist()]

    assert_allclose(train(source, steps=30).params, by_hand(0.01, 30)[0][-1], rtol=1e-4)


def test_a_target_that_moves_away_is_not_divergence():
    stream = jaxgd.stream(lambda step: np.float32([1.05**step, 1.06**step]))
    cost = lambda w, x: jnp.mean((w - x) ** 2) / 2  # noqa: E731
    assert jaxgd.minimize(cost, 0.0, stream, learning_rate=1, steps=400).status == Status.COMPLETED


def test_a_stream_ten_times_as_long_takes_no_more_memory():
    batch = np.ones((2**14, 2), "f"), np.ones(2**14, "f")

    def peak(steps):
        tracemalloc.start()
        train(lambda _: batch, steps=steps)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with tuned(window_seconds=60):
        peak(2)
        assert peak(7000) < 1.3 * peak(700)


def broken_at_20(how):
    return lambda step: how(*batch_at(step)) if step == 20 else batch_at(step)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([*map(batch_at, range(20))], "ended at step 20"),
        (broken_at_20(lambda X, y: 1 / 0), "at step 20, raised ZeroDivisionError"),
        (broken_at_20(lambda X, y: (X[:3], y[:3])), r"step 20 .* X has shape \(3, 2\)"),
        (broken_at_20(lambda X, y: (X,)), "step 20 does not fit"),
        (broken_at_20(lambda X, y: (X, ["a"] * 4)), "y must hold numbers"),
    ],
)
def test_a_stream_that_fails_leaves_the_work_so_far(source, message, tmp_path):
    with pytest.raises(jaxgd.RunError, match=message) as caught:
        train(source, steps=50, checkpoint=tmp_path)
    fit, path = caught.value.result, by_hand(0.01, 50)[0]
    assert (fit.steps, fit.status) == (20, Status.MAX_STEPS)
    assert fit.cost == pytest.approx(recent_cost(path[20], 20), 1e-4)
    for mended in train(start=fit, steps=30), train(steps=50, checkpoint=tmp_path):
        assert_allclose(mended.params, path[-1], rtol=1e-4)


def test_numbers_that_32_bits_would_ruin_are_refused():
    with pytest.raises(ValueError, match="float32 cannot tell"):
        train(lambda step: (batch_at(step)[0] + 1.7e9, np.ones(4)), steps=9)
    with pytest.raises(jaxgd.RunError, match="do not fit in int32"):
        train(lambda step: (np.full((4, 2), 2 ** (8 * step)), np.ones(4)), steps=6)
    with pytest.raises(jaxgd.ConvergenceError, match="batch of step 20"):
        train(broken_at_20(lambda X, y: (X, y * np.nan)), steps=50)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train(), "pass steps="),
        (lambda: train(steps=5, batch_size=2), "neither epochs nor batch_size"),
        (lambda: train([], steps=5), "has no batches"),
        (lambda: train(5, steps=5), "a function of the step"),
        (lambda: train(steps=5, optimizer="newton"), "takes no stream"),
        (lambda: jaxgd.minimize(squares, START, jaxgd.stream(batch_at), 1), "all the data"),
        (lambda: jaxgd.minimize(squares, START, iter([]), steps=1), "wrap it in jaxgd.stream"),
        (lambda: train(steps=5, callback=print, history=False), "keeps none"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_penalty_needs_a_row_count():
    start, stream = jaxgd.Linear.zeros(2), jaxgd.stream(batch_at)
    fit = jaxgd.minimize(jaxgd.costs.least_squares, start, stream, steps=9)
    assert_allclose(fit.params.coef, by_hand(0.01, 9)[0][-1], rtol=1e-4)
    with pytest.raises(ValueError, match="no row count"):
        jaxgd.minimize(functools.partial(jaxgd.costs.least_squares, lam=1), start, stream, steps=9)


DATA = batch_at(0)


@pytest.mark.parametrize("options", [{"steps": 600}, {"learning_rate": 0.1}, {}], ids=str)
def test_a_callback_sees_the_history_and_changes_nothing(options, fast):
    reports, run = [], functools.partial(jaxgd.minimize, squares, START, *DATA, fast=fast)
    fit, alone = run(callback=reports.append, **options), run(**options)
    assert [report.step for report in reports] == alone.history.step.tolist()
    assert_array_equal([report.cost for report in reports], fit.history.cost)
    assert (fit.steps, fit.status) == (alone.steps, alone.status)
    assert reports[0].settings == pytest.approx(fit.settings)
    assert_allclose(fit.params, alone.params, rtol=1e-4, atol=1e-3)


def test_a_sweeps_reports_cover_the_lanes_that_are_left(fast):
    def start(key, width):
        return jnp.zeros((2, width))

    reports, over = [], {"learning_rate": [1e30, 0.01], "width": [1, 2]}
    runs = jaxgd.sweep(
        lambda w, X, y: squares(w.sum(1), X, y), start, jaxgd.stream(batch_at), over=over, steps=30,
        record={"first": lambda w: w[0]}, history=range(0, 31, 10), callback=reports.append,
        fast=fast,
    )  # fmt: skip
    assert [r.lanes.tolist() for r in reports] == [[0, 1, 2, 3], [2, 3], [2, 3], [2, 3]]
    assert reports[2].settings["width"].tolist() == [1, 2]
    assert_array_equal(reports[2].cost, runs.history.cost[2:, 2])
    assert_allclose(reports[2].metrics["first"][0], [by_hand(0.01, 20)[0][-1, 0], np.nan], 1e-4)


def test_a_callback_ends_the_run_at_its_step(tmp_path):
    def run(**options):
        return train(steps=300, learning_rate=0.02, checkpoint=tmp_path, **options)

    fit, path = run(callback=lambda report: report.step == 37), by_hand(0.02, 300)[0]
    assert (fit.steps, fit.status, fit.history.step[-1]) == (37, Status.COMPLETED, 37)
    assert_allclose(fit.params, path[37], rtol=1e-4)
    assert fit.cost == pytest.approx(recent_cost(path[37], 37), 1e-4)
    assert_allclose(run().history.cost[:300], by_hand(0.02, 300)[1], rtol=1e-2)


def test_a_run_that_is_ended_still_gets_its_verdict():
    options = {"optimizer": optax.sgd, "learning_rate": [0.5, 1.1], "steps": 999}
    runs = jaxgd.sweep(lambda w: w**2, 1.0, callback=lambda r: r.step == 6, **options)
    assert runs.status.tolist() == [Status.COMPLETED, Status.DIVERGED]
    assert jaxgd.minimize(lambda w: w**2, 1.0, steps=9, callback=lambda r: 1).steps == 9


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda r: 1 / (r.step - 5), "at step 5, raised ZeroDivisionError"),
        (lambda r: r.cost < 0 if r.step == 5 else None, r"2 truth values .* \.any\(\)"),
    ],
)
def test_a_callback_that_fails_leaves_the_work_so_far(callback, message):
    with pytest.raises(jaxgd.RunError, match=message) as caught:
        jaxgd.sweep(lambda w: w**2, 1.0, learning_rate=[0.25, 0.5], steps=9, callback=callback)
    assert_array_equal(caught.value.result.params, [0.5**5, 0])
