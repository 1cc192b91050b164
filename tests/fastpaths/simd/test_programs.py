"""Random programs on random shapes, and their gradients, beside XLA."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxgd.fastpaths.simd import reference
from jaxgd.fastpaths.simd.codegen.targets import TARGETS, assembly, on_this_machine
from tests.fastpaths.simd.harness import SLOTS, by_xla, compiled, source_of

PROGRAMS = int(os.environ.get("JAXGD_PROGRAMS", 24))
UNARY = [jnp.tanh, jnp.sin, jnp.cos, jax.nn.softplus, jax.nn.sigmoid, jax.nn.gelu, jax.nn.elu]
UNARY += [jnp.square, jnp.transpose, jax.nn.softmax, lambda x: (1 + x * x) ** 0.7]
UNARY += [lambda x: jax.nn.standardize(x, epsilon=0.1), lambda x: x - x.mean(0)]
UNARY += [lambda x: jnp.log1p(jnp.exp(-abs(x))), lambda x: x.reshape(x.shape[::-1])]


def fitted(x, shape):
    """Cut or padded to that shape."""
    x = x[: shape[0], : shape[1]]
    return jnp.pad(x, [(0, n - own) for n, own in zip(shape, x.shape, strict=True)])


def convolved(rng, x, weights):
    """Each row is a signal of two channels."""
    stride, spacing, dilation = ([int(k)] for k in rng.integers(1, 3, 3))
    signals, kernel, numbers = (
        jnp.stack([x, x * x / 4], -1),
        weights.reshape(3, 2, 2),
        ("NWC", "WIO", "NWC"),
    )
    return lax.conv_general_dilated(
        signals, kernel, stride, [(3, 2)], spacing, dilation, numbers
    ).mean(-1)


def operation(rng, x, y, labels, weights):
    """A matrix, from two others."""
    (n, d), mode = x.shape, rng.choice(["clip", "fill"])
    rows, axis = labels[:n] if n <= len(labels) else jnp.arange(n) % 5, int(rng.integers(2))
    choices = [
        *[lambda: UNARY[rng.integers(len(UNARY))](x)] * 4,
        *[lambda: jnp.tanh(x @ fitted(weights, (d, int(rng.integers(1, 14)))))] * 3,
        lambda: x * fitted(y, x.shape),
        lambda: x + fitted(y, (1, d)),
        lambda: x / (1 + fitted(y, (n, 1)) ** 2),
        lambda: x.T @ fitted(y, (n, y.shape[1])) / n,
        lambda: x - x.max(axis, keepdims=True),
        lambda: x.sum(axis, keepdims=True) / x.shape[axis],
        lambda: jnp.where(rows[:, None] > 1, x, 0.5),
        lambda: jnp.concatenate([x, fitted(y, (n, 2))], 1),
        lambda: x[::-1][:: int(rng.integers(1, 4))],
        lambda: weights.at[rows].get(mode=mode, fill_value=0.25) * x[:, :1],
        lambda: x.at[rows].get(mode=mode, fill_value=-1),
        lambda: jnp.take_along_axis(x, rows[:, None], 1, mode="clip"),
        lambda: fitted(y, (4, d)).at[rows].add(x / n, mode=mode),
        lambda: x.at[rows[0]].set(1.5, mode=mode),
        lambda: lax.dynamic_slice(x, (rows[0], rows[-1]), (max(1, n // 2), d)),
        lambda: lax.dynamic_update_slice(x, y[:1, :1], (rows[0], rows[-1])),
        lambda: jnp.einsum("ni,nj,ij->nj", x, x, fitted(weights, (d, d))) / d if d < 20 else x,
        lambda: lax.cond(y[0, 0] > 0, jnp.sin, lambda x: x * 2, x),
        lambda: lax.switch(labels[0], [jnp.cos, lambda x: x, jnp.negative], x),
        lambda: lax.scan(lambda c, r: (jnp.tanh(c / 2 + r), c), x[0], x, reverse=bool(axis))[1],
        lambda: lax.fori_loop(0, 3, lambda i, z: jnp.sin(z) + z.mean(0) / (i + 1), x),
        lambda: convolved(rng, x, fitted(weights, (3, 4))),
        lambda: lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 2), "SAME"),
        lambda: jnp.cumsum(x, 1) / d if d < 20 else x,
    ]
    return choices[rng.integers(len(choices))]()


def program(seed, dtype):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([1, 3, 16, 37, 64, 150, 333]))
    d, lanes = int(rng.choice([1, 2, 5, 8, 17])), int(rng.integers(1, 20))

    def normal(*shape):
        return rng.normal(size=shape).astype(dtype)

    def cost(params, X, labels):
        rng, (weights, gain) = np.random.default_rng([seed, 1]), params
        made = [X * gain, weights, X @ weights]
        for _ in range(rng.integers(2, 9)):
            x, y = (
                made[-1 if rng.random() < 0.7 else rng.integers(len(made))],
                made[rng.integers(len(made))],
            )
            made.append(operation(rng, x, y, labels, weights))
        return jnp.mean(made[-1] ** 2) + jnp.mean(made[-2]), made[-1] if seed % 3 == 0 else ()

    def function(shared, own):
        return jax.value_and_grad(cost, has_aux=True)(own[0], shared[0], shared[1] + own[1])

    def on_shared_labels(shared, own):
        return function(shared, (own[0], 0))

    shared = normal(n, d), rng.integers(-3, 9, n, np.int32)  # some are out of range
    params = normal(lanes, d, int(rng.integers(1, 7))) / 2, 1 + normal(lanes, d) / 4
    own = params, rng.integers(3, size=lanes, dtype=np.int32)
    return function if seed % 2 else on_shared_labels, shared, own


def assert_close(found, expected, dtype):
    scale = max(0.1, *(abs(x).max() for x in expected))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=3000 * np.finfo(dtype).eps * scale)


@pytest.mark.parametrize("number", range(PROGRAMS // 2))
def test_programs_equal_xla(number, dtype, tune):
    seed = number + 10**6 * (dtype is np.float64)
    tune(tile_rows=(8, 8) if number % 4 else (32, 128))  # so that small arrays are tiled
    arguments = program(seed, dtype)
    expected = by_xla(*arguments)
    for i, holds in enumerate(SLOTS):
        target = on_this_machine([*TARGETS][(number + i) % 3])
        assert_close(compiled(*arguments, holds, target, threads=2), expected, dtype)
    function, shared, own = arguments
    inputs = shared, jax.tree.map(lambda x: x[0], own)
    by_numpy = reference.evaluate(jax.make_jaxpr(function)(*inputs), jax.tree.leaves(inputs))
    assert_close(by_numpy, [x[0] for x in expected], dtype)


@pytest.mark.parametrize(
    ("name", "register"), [("avx512", "zmm"), ("avx2", "ymm"), ("neon", ".4s")]
)
def test_it_builds_for_each_instruction_set(name, register):
    X, W = np.ones((300, 32), "f"), np.ones((1, 32, 32), "f")
    gradient = jax.grad(lambda X, W: jnp.sin(jax.nn.gelu(X @ W))[:, ::-1].mean(), 1)
    for holds in SLOTS:
        source = source_of(gradient, X, W, holds, TARGETS[name])
        assembly(
            source_of(*program(len(holds), np.float32), holds, TARGETS[name]).text, TARGETS[name]
        )
        assert register in assembly(source.text, TARGETS[name])


@pytest.mark.parametrize("holds", SLOTS)
def test_a_lane_depends_on_neither_its_neighbours_nor_the_threads(holds):
    function, shared, own = program(7, np.float32)
    many = jax.tree.map(lambda x: np.concatenate([x] * 5), own)
    many[0][0][1::2] = np.nan
    alone = compiled(function, shared, jax.tree.map(lambda x: x[2:3], many), holds)
    together = compiled(function, shared, many, holds, threads=3)
    np.testing.assert_equal([x[2:3] for x in together], alone)


@pytest.mark.parametrize("holds", SLOTS)
@pytest.mark.parametrize("label", [3, -4, 2**31 - 1, -(2**31)])
def test_a_bad_label_gives_nan_and_touches_nothing(holds, label):
    labels, logits = np.int32([0, 1, 2, label] * 10), np.ones((2, 40, 3), "f")

    def function(labels, z):
        picked, back = jax.vjp(lambda z: jnp.take_along_axis(z, labels[:, None], 1), z)
        return picked[:4, 0], back(jnp.ones((40, 1)))[0].sum(0), z[0][labels].sum()

    picked, counts, clipped = compiled(function, labels, logits, holds)
    np.testing.assert_equal(picked[0], [1, 1, 1, np.nan])
    assert (counts.tolist(), clipped.tolist()) == ([[10] * 3] * 2, [40] * 2)


@pytest.mark.parametrize("holds", SLOTS)
def test_long_sums_keep_their_accuracy(holds):
    x, w = np.full(1_000_003, 0.1, "f"), np.float32([[1, 3], [5, 7]])

    def function(x, w):
        return (x * w[0]).sum(), x @ (x[:, None] * w), x.sum()

    found = compiled(function, x, w, holds)
    total = x.sum(dtype=float)
    for ours, exact in zip(found, (total * w[:, 0], total * float(x[0]) * w, total), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=2e-6)


@pytest.mark.parametrize("holds", SLOTS)
def test_loops_that_end_apart_and_random_bits(holds):
    def function(_, seed):
        key, other = jax.random.split(jax.random.fold_in(jax.random.key(seed), 7))
        draws = jax.random.randint(key, (5,), 0, 1000), jax.random.bernoulli(other, 0.3, (3, 11))
        collatz = lax.while_loop(
            lambda c: c[0] > 1,
            lambda c: (jnp.where(c[0] % 2, 3 * c[0] + 1, c[0] // 2), c[1] + 1),
            (draws[0][0], 0),
        )
        return draws, collatz[1], draws[0].argmax(), draws[1].argmin(1)

    arguments = function, (), np.uint32([0, 1, 2, 99, 2**32 - 1])
    expected = by_xla(*arguments)
    np.testing.assert_equal(compiled(*arguments, holds), expected)
    by_numpy = reference.evaluate(jax.make_jaxpr(function)((), np.uint32(0)), [np.uint32(99)])
    np.testing.assert_equal(by_numpy, [x[3] for x in expected])


@pytest.mark.parametrize(
    ("size", "holds"), [(1, "lanes"), (3, "lanes"), (7, "rows"), (40, "lanes")]
)
def test_eigenvalues_match_lapack(dtype, size, holds):
    rng = np.random.default_rng(size)
    roots = rng.normal(size=(11, size, size)) * 10.0 ** rng.uniform(-3, 0, (11, 1, size))
    matrices = (roots + roots.mT) * 10.0 ** rng.uniform(-15, 15, (11, 1, 1))
    matrices[:3] = np.zeros((size, size)), np.eye(size), np.ones((size, size))
    matrices, eps = matrices.astype(dtype), 4 * size * np.finfo(dtype).eps
    values, vectors = compiled(lambda _, a: jnp.linalg.eigh(a), (), matrices, holds)
    for matrix, own, basis in zip(matrices, values, vectors, strict=True):
        error = eps * np.linalg.norm(matrix.astype(float), 2)
        np.testing.assert_allclose(own, np.linalg.eigvalsh(matrix.astype(float)), atol=error)
        np.testing.assert_allclose(basis * own @ basis.T, matrix, atol=error)
        np.testing.assert_allclose(basis.T @ basis, np.eye(size), atol=eps)


def test_polynomials_and_diagonals_match_xla(dtype):
    def program(coefficients, x):
        return jnp.polyval(coefficients, x), x.diagonal()

    given = program, np.array([2, -3, 0.5], dtype), np.arange(36, dtype=dtype).reshape(4, 3, 3)
    for ours, theirs in zip(compiled(*given), by_xla(*given), strict=True):
        np.testing.assert_array_equal(ours, theirs)
