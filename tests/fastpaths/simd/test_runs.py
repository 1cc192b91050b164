"""`minimize` and `sweep` on a SIMD kernel, beside XLA and the hand-derived rule."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit

import jaxgd
from benchmarks.jobs import unseen
from benchmarks.kills import identical
from jaxgd import Linear, Status, costs
from jaxgd.fastpaths import verification
from jaxgd.fastpaths.simd.codegen import maps, targets
from jaxgd.problem.data.minibatches import Minibatches
from jaxgd.problem.functions import SHUFFLE, derived_key
from tests.examples import rounding
from tests.fastpaths.cases import both, by_hand, log_cosh, ridged, table
from tests.fastpaths.simd.harness import SLOTS

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="SIMD kernels are for a CPU"),
    pytest.mark.filterwarnings("error:.*disagrees"),
]
START = Linear.zeros(5, intercept=True)
STUDIES = [*unseen.studies(), *unseen.further_studies()]


@pytest.mark.parametrize(("holds", "scale"), [*zip(SLOTS, [1.0, 300.0, 1e-3], strict=True)])
def test_a_sweep_takes_the_hand_derived_steps(holds, scale, dtype, tune):
    tune(simd_slots=holds)
    (X, y), rates = table(33_003, 5, scale), np.geomspace(1e-3, 0.1, 21) / max(1, scale)
    start, tolerance = Linear.zeros(5, intercept=True), rounding(dtype)
    runs = jaxgd.sweep(ridged, start, X.astype(dtype), y, learning_rate=rates, steps=2)
    assert runs.path == "simd"
    H, W = np.c_[X, np.ones(len(X))], np.zeros((21, 6))
    for _ in range(2):
        W -= rates[:, None] * ((expit(W @ H.T) - y) @ H + 3 * W * [1, 1, 1, 1, 1, 0]) / len(X)
    z = W @ H.T
    cost = (np.logaddexp(0, z) - y * z).mean(1) + 1.5 * (W[:, :5] ** 2).sum(1) / len(X)
    np.testing.assert_allclose(runs.cost, cost, rtol=tolerance)
    assert (abs(runs.params.coef - W[:, :5]).max(1) <= tolerance * abs(W).max(1)).all()
    np.testing.assert_allclose(runs.params.intercept, W[:, 5], rtol=tolerance)


@pytest.mark.parametrize("number", range(len(STUDIES)), ids=[study.title for study in STUDIES])
def test_what_researchers_write(number, tune):
    tune(simd_target=["avx2", "avx512"][number % 2])
    sweep, by_hand = unseen.contestants(STUDIES[number]._replace(steps=6), np.float32)
    runs = sweep()
    assert runs.path == "simd"
    for ours, theirs in zip(*map(jax.tree.leaves, (runs.params, by_hand())), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize(
    ("cost", "start", "options"),
    [
        (log_cosh, START, {"steps": 600, "optimizer": functools.partial(optax.sgd, momentum=0.9)}),
        (by_hand, {"w": jnp.zeros(5), "b": 0.0, "scale": 0.0}, {"steps": 600}),
        (ridged, START, {"learning_rate": 1, "tolerance": 3e-4}),
        (ridged, START, {"steps": 50, "batch_size": 9, "replace": True, "l1": 0.05}),
    ],
)
def test_one_run(cost, start, options):
    both("simd", jaxgd.minimize, cost, start, *table(1001, 5), **options)


def test_many_tiles_add_up_without_drift():
    fit = jaxgd.minimize(ridged, START, *table(400_000, 5), steps=0)
    assert (fit.path, float(fit.cost)) == ("simd", pytest.approx(np.log(2), rel=1e-6))


def test_a_swept_penalty_and_a_lane_that_fails():
    over = {"lam": [100.0, 300.0], "learning_rate": [0.5, 30]}
    runs, _ = both("simd", jaxgd.sweep, costs.logistic, START, *table(1001, 5), over=over, steps=99)
    assert runs.status[-1] == Status.DIVERGED


def test_bad_input_in_the_last_tile_is_seen():
    X, y = table(1001, 5)
    X[1000, 2] = np.nan
    with pytest.raises(jaxgd.ConvergenceError, match=r"X.*row 1,?000"):
        jaxgd.minimize(ridged, START, X, y, learning_rate=1)
    y[1000] = 2
    fit = jaxgd.minimize(
        lambda W, X, y: unseen.cross_entropy(X @ W, y),
        np.zeros((5, 2)),
        np.nan_to_num(X),
        y,
        steps=3,
        check=False,
    )
    assert (fit.path, fit.status) == ("simd", Status.NON_FINITE)


@pytest.mark.parametrize("history", [True, range(500, 700, 7)], ids=["usual", "chosen"])
def test_a_lane_depends_on_neither_a_failing_neighbour_nor_the_cores(history, tune):
    """The neighbour leaves the logarithm's domain in steps that skip the cost."""

    def run(rates, cores):
        tune(simd_slots="lanes", cores=cores, simd_thread_operations=0)
        cost = lambda w: 1e-6 * jnp.log(1 - w[0]) - w[0] + jnp.cosh(w[1] - 1)  # noqa: E731
        return jaxgd.sweep(cost, np.zeros(2), learning_rate=rates, steps=700, history=history)

    alone, beside = run([1e-3, 1e-4], 1), run([1e-3, *np.linspace(1 / 690.5, 1 / 530.5, 40)], 3)
    assert identical(alone[0].history, beside[0].history)
    assert identical(alone[0].params, beside[0].params)
    assert (beside.status[1:] == Status.NON_FINITE).all()
    assert beside.steps[[1, -1]].tolist() == [691, 531]


def test_a_sweep_compiles_nothing_as_its_lanes_end(monkeypatch):
    built, loaded = [], targets.loaded
    monkeypatch.setattr(targets, "loaded", lambda *args: built.append(args) or loaded(*args))
    options = {"steps": 64, "score": lambda w: jnp.sum(w**2), "optimizer": optax.adam}
    cost = lambda w: jnp.sum(jnp.cosh(w - 1.25))  # noqa: E731
    jaxgd.sweep(cost, np.zeros(7), learning_rate=np.geomspace(1e-4, 1e-3, 70), **options)
    before = len(built)
    runs = jaxgd.sweep(
        cost, np.zeros(7), learning_rate=np.geomspace(1e-4, 1e-3, 99), prune=True, **options
    )
    assert 0 < before == len(built)
    assert runs.healthy.sum() == 7


def test_a_kernel_that_is_wrong_is_not_used(monkeypatch):
    monkeypatch.setitem(maps.MAPS, "cos", lambda x: maps.COSTLY["cos"](x) * 1.01)
    with pytest.warns(RuntimeWarning, match="disagrees"):
        fit = jaxgd.minimize(lambda w: jnp.sin(w).sum(), np.zeros(11), steps=1)
    assert (fit.path, fit.params.tolist()) == ("loop", [np.float32(-0.01)] * 11)


@pytest.mark.parametrize(
    ("cost", "start", "limits"),
    [
        (lambda w: jnp.sort(w**2)[-1], np.arange(3.0), {}),
        (lambda w: jnp.sum(jnp.cos(w)), jnp.ones(3, jnp.bfloat16), {}),
        (lambda w: jnp.sum(jnp.cos(w)), np.ones(999), {"simd_bytes": 1000}),
        (lambda w: jnp.sum(jnp.cos(w)), np.ones(3), {"simd_equations": 1}),
    ],
    ids=["primitive", "dtype", "memory", "length"],
)
def test_the_rest_is_left_to_xla(cost, start, limits, tune):
    tune(**limits)
    ours, theirs = (jaxgd.minimize(cost, start, steps=3, fast=fast) for fast in (True, False))
    assert ours.path == "loop"
    assert identical(ours.params, theirs.params)


def test_a_score_that_does_not_compile_is_left_to_xla_alone():
    rates = np.linspace(0.01, 0.5, 70)
    runs = jaxgd.sweep(
        lambda w: w @ w, np.arange(3.0), learning_rate=rates, steps=1, score=jnp.median
    )
    assert runs.path == "simd"
    np.testing.assert_allclose(runs.score, 1 - 2 * rates, atol=1e-6)


def test_a_cost_that_prints_still_does(capsys):
    def talking(model, X, y):
        jax.debug.print("at {}", model.intercept)
        return costs.logistic(model, X, y)

    assert jaxgd.minimize(talking, START, *table(1001, 5), steps=1).path == "loop"
    jax.effects_barrier()
    assert "at 0.0" in capsys.readouterr().out


def test_old_kernels_are_freed(monkeypatch):
    alive, loaded = [], targets.loaded

    def noted(*args):
        alive.append(weakref.ref(function := loaded(*args)))
        return function

    monkeypatch.setattr(targets, "loaded", noted)
    jaxgd.minimize(lambda w: jnp.sum(jnp.tanh(w) ** 4), np.ones(13), steps=1)
    assert alive
    for key in range(verification.KEPT):
        verification.remembered(key)
    gc.collect()
    assert not any(function() for function in alive)


def test_shuffles_on_the_host_are_jaxs_permutations():
    seeds, rows = np.uint32([0, 7]), 2000  # which takes two sorts
    epochs = [[derived_key(seed, SHUFFLE, epoch) for epoch in (3, 4)] for seed in seeds]
    expected = [
        np.concatenate([jax.random.permutation(key, rows) for key in own]) for own in epochs
    ]
    data = Minibatches(None, seeds, rows, 10, False)
    order = data.cursor(np.int32(0), (np.int32(3), np.int32(0))).order
    assert isinstance(order, np.ndarray)
    np.testing.assert_array_equal(order, expected)


def test_a_lane_that_waits_for_its_certificate_takes_no_steps_meanwhile(tune):
    def run():
        X, y = np.array([[1.0, 1], [1, 2], [1, 3]]), np.array([1.0, 2, 2])
        rates, zeros = np.geomspace(0.05, 0.35, 32), Linear.zeros(2)
        return jaxgd.sweep(jaxgd.costs.least_squares, zeros, X, y, learning_rate=rates)

    tune(chunk_steps=(2**20, 2**20))
    whole = run()
    tune(chunk_steps=(37, 37))  # which end between checks
    chunked = run()
    np.testing.assert_array_equal(chunked.steps, whole.steps)
    np.testing.assert_array_equal(chunked.params.coef, whole.params.coef)
    np.testing.assert_array_equal(chunked.history.cost, whole.history.cost)
