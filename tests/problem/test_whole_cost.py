"""The cost on all the rows of a minibatch run, against one direct call of the cost."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd.core.tracing.graphs import UnsupportedError, count
from jaxgd.core.tracing.jaxprs import equations
from jaxgd.core.tracing.pieces import Pieces
from jaxgd.core.tracing.staging import stage
from jaxgd.core.vectors import take
from tests.saving import folders_left_by_kills

W = np.float32(np.random.default_rng(0).normal(size=(4, 4)))


def table(rows):
    rng = np.random.default_rng(rows)
    return np.float32(rng.normal([0, 3, 0, -1], size=(rows, 4))), np.int32(rng.choice(4, rows))


def attention(X, y):
    tokens = jnp.asarray(W)[jnp.stack([y, 3 - y], 1)] + X[:, None]
    mixed = jax.nn.dot_product_attention(*[tokens[:, :, None]] * 3, is_causal=True)
    return optax.softmax_cross_entropy_with_integer_labels(mixed.reshape(-1, 4), y.repeat(2)).mean()


def convolution(X, y):
    images = jax.lax.conv(X.reshape(-1, 1, 2, 2), W[None, None, :2, :2], (1, 1), "SAME")
    return jax.lax.reduce_window(
        images, -np.inf, jax.lax.max, (1, 1, 2, 2), (1,) * 4, "VALID"
    ).sum()


def layers(X, y):
    return jax.lax.scan(lambda h, w: (jax.nn.relu(h @ W + w), None), X, W)[0].mean()


PROVEN = {
    "mean": lambda X, y: jnp.mean((X @ W[0] - y) ** 2) + jnp.sum(W**2) / len(X),
    "root of a mean": lambda X, y: jnp.sqrt(jnp.mean(jax.nn.softplus(X @ W))),
    "weighted": lambda X, y: jnp.average(X[:, 0], weights=y + 1.0),
    "standardised": lambda X, y: jnp.mean(((X - X.mean(0)) / X.std(0)) ** 4),
    "largest": lambda X, y: jax.nn.logsumexp(X @ W[1]) - X.min(),
    "Gram matrix": lambda X, y: jnp.linalg.slogdet(X.T @ X + jnp.eye(4))[1],
    "own row": lambda X, y: -jax.nn.log_softmax(X)[jnp.arange(len(y)), y].mean(),
    "own row, in NumPy": lambda X, y: X[np.arange(len(y)), y].sum(),
    "row numbers": lambda X, y: jnp.mean(X[:, 0] * jnp.arange(len(X)) + np.linspace(0, 1, len(X))),
    "accuracy": lambda X, y: jnp.mean(X.argmax(1) == y),
    "mapped": lambda X, y: jax.lax.map(lambda x: jnp.sort(x) @ W[0], X).mean(),
    "attention": attention,
    "convolution": convolution,
    "layers": layers,
}
UNPROVEN = {
    "differences": lambda X, y: jnp.mean(jnp.diff(X[:, 0]) ** 2),
    "cumulative": lambda X, y: jnp.cumsum(X[:, 0]).mean(),
    "median": lambda X, y: jnp.median(X[:, 0]),
    "reversed": lambda X, y: jnp.mean(X[::-1] * X),
    "rolled": lambda X, y: jnp.mean(jnp.roll(X, 1, 0) * X),
    "first row": lambda X, y: jnp.mean(X - X[0]),
    "other rows": lambda X, y: X[y, y].mean(),
    "shifted rows": lambda X, y: X[jnp.arange(len(y)) - 1, y].mean(),
    "scrambled": lambda X, y: jnp.mean(X.reshape(4, -1)[0] * y),
    "stacked": lambda X, y: jnp.mean(jnp.concatenate([X, 2 * X]).reshape(len(y), -1).sum(1) * y),
    "recurrent": lambda X, y: jax.lax.scan(lambda h, x: (h / 2 + x, h), W[0], X)[1].mean(),
    "count inside a loop": lambda X, y: jax.lax.fori_loop(0, 2, lambda _, h: h / len(h), X).sum(),
    "pairs": lambda X, y: jnp.mean(X @ X.T),
}


def pieces_of(function, rows, size):
    data = table(rows)
    pieces = Pieces(stage(function, *data), stage(function, *take(data, slice(size))), (rows, size))
    return lambda *data: pieces(lambda own: take(data, own))


@pytest.mark.parametrize("name", PROVEN)
def test_pieces_give_the_value_and_the_gradient_of_the_whole(name):
    data, in_pieces = table(53), pieces_of(PROVEN[name], 53, 7)
    ours, theirs = (jax.jit(jax.value_and_grad(f))(*data) for f in (in_pieces, PROVEN[name]))
    assert_allclose(ours[0], theirs[0], rtol=2e-5)
    assert_allclose(ours[1], theirs[1], rtol=1e-3, atol=1e-5)
    made = [v for eqn in equations(jax.make_jaxpr(in_pieces)(*data).jaxpr) for v in eqn.outvars]
    assert not any(count(v) >= 53 * 4 and count(v) % 53 == 0 for v in made)


@given(st.integers(2, 40), st.integers(1, 200))
def test_any_piece_size_covers_each_row_once(size, more):
    def total(X, y):
        return jnp.sum(y * jnp.arange(len(y)))

    data = table(size + more)
    assert jax.jit(pieces_of(total, size + more, size))(*data) == data[1] @ np.arange(size + more)


@pytest.mark.parametrize("name", UNPROVEN)
def test_what_mixes_rows_is_not_cut_up(name):
    with pytest.raises(UnsupportedError):
        pieces_of(UNPROVEN[name], 53, 7)


def test_each_piece_draws_its_own_noise():
    def noise(X, y):
        return jax.random.normal(jax.random.key(0), y.shape).mean()

    assert abs(jax.jit(pieces_of(noise, 40_000, 2))(*table(40_000))) < 0.02


@pytest.mark.parametrize("name", ["standardised", "median"])
def test_a_large_cost_is_exact_with_or_without_a_proof(name, tune):
    def cost(w, X, y):
        return (PROVEN | UNPROVEN)[name](X * w + X**2, y), {"rows": X[:, 0], "most": X.max()}

    tune(whole_values=0, piece_values=500)
    data, options = table(203), {"batch_size": 8, "steps": 5, "has_aux": True}
    fit = jaxgd.sweep(cost, np.ones(4), *data, learning_rate=[0.01, 0.1], **options)[1]
    assert fit.cost == pytest.approx(float(cost(fit.params, *data)[0]), 1e-5)
    assert fit.history.final["most"] == data[0].max()
    assert fit.history["rows"].shape == (6, 8)


def test_a_contrastive_cost_is_the_mean_over_batches():
    def contrastive(w, X):
        logits = (X @ w) @ (X @ w).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(X))).mean()

    X = np.sort(table(200_000)[0], 0)  # n×n would take 160 GB, and neighbours are alike
    fit = jaxgd.minimize(contrastive, W / 4, X, batch_size=32, steps=1, learning_rate=1e-9)
    batches = X[np.random.default_rng(0).permutation(len(X))].reshape(-1, 32, 4)
    assert_allclose(fit.cost, jax.vmap(contrastive, (None, 0))(W / 4, batches).mean(), rtol=0.03)


@pytest.fixture
def files(tmp_path, tune):
    """Writes arrays, and maps them."""
    tune(mapped_bytes=0, block_bytes=2000, piece_values=2000)

    def mapped(*arrays):
        for i, array in enumerate(arrays):
            np.save(tmp_path / f"{i}.npy", array)
        return [np.load(tmp_path / f"{i}.npy", mmap_mode="r") for i in range(len(arrays))]

    return mapped


def classify(w, X, y):
    return optax.softmax_cross_entropy_with_integer_labels(X @ w, y).mean()


@pytest.mark.parametrize("replace", [False, True])
def test_a_memory_map_gives_the_run_of_its_array(files, replace, fast, monkeypatch):
    data = np.float64(table(301)[0]), np.int64(table(301)[1])
    over = {"learning_rate": [0.1, 1e3], "seed": [0, 1]}
    options = {"over": over, "batch_size": 7, "steps": 150, "replace": replace, "fast": fast}
    expected, mapped = jaxgd.sweep(classify, W, *data, **options), files(*data)
    sizes, read = [], jaxgd.problem.rows._read
    monkeypatch.setattr("jaxgd.problem.rows._read", lambda *a: sizes.append(a[2].size) or read(*a))
    runs = jaxgd.sweep(classify, W, *mapped, **options)
    assert_allclose(runs.params[:2], expected.params[:2], rtol=1e-4, atol=1e-5)
    assert_allclose(runs.cost[:2], expected.cost[:2], rtol=1e-5)
    assert_array_equal(runs.status, expected.status)
    assert 0 < max(sizes) < 301


def test_a_run_on_a_memory_map_resumes_and_knows_its_file(files, tmp_path):
    X, y = table(301)
    run = functools.partial(jaxgd.minimize, classify, W, batch_size=7, steps=60)
    whole, folders = folders_left_by_kills(functools.partial(run, *files(X), y), tmp_path, 25)
    assert_array_equal(run(*files(X), y, checkpoint=folders[0]).params, whole.params)
    X[300, 3] += 1
    with pytest.raises(ValueError, match=r"in its data\[0\]"):
        run(*files(X), y, checkpoint=folders[0])


def test_a_memory_map_gets_the_checks_of_an_array(files):
    X, y = table(301)
    run = functools.partial(jaxgd.minimize, classify, W, batch_size=7, steps=60)
    with pytest.raises(ValueError, match="float32 cannot tell"):
        run(*files(np.float64(X) + 1.7e9, y))
    with pytest.raises(ValueError, match="do not fit in int32"):
        run(*files(X, np.where(np.arange(301) == 124, 2**40, np.int64(y))))
    X[250, 2] = np.nan
    with pytest.raises(jaxgd.ConvergenceError, match="X is nan at row 250, column 2"):
        run(*files(X, y))
