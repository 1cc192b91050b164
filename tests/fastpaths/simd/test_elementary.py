"""Elementary functions over their whole range, beside wider arithmetic and beside XLA."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from tests.fastpaths.simd.harness import by_xla, compiled

FUNCTIONS = {  # each with its value in wider arithmetic
    **{name: (getattr(lax, name), getattr(np, name)) for name in ("exp", "expm1", "exp2", "log")},
    **{name: (getattr(lax, name), getattr(np, name)) for name in ("log1p", "tanh", "sin", "cos")},
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(x, 0)),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "erf": (lax.erf, lambda x: np.vectorize(math.erf)(x.astype(float))),
    "erfc": (lax.erfc, lambda x: np.vectorize(math.erfc)(x.astype(float))),
    "atan": (lax.atan, np.arctan),
}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e30, -1e30]


def everywhere(dtype, count=2**15):
    """Random bits, the usual range, where `exp` ends, and the zeros of the sine and the cosine."""
    rng, kind = np.random.default_rng(0), np.finfo(dtype)
    ends = np.log([kind.max, kind.tiny]).astype(dtype)[:, None]
    x = [rng.integers(256, size=count * kind.bits // 8, dtype=np.uint8).view(dtype)]
    x += [rng.normal(size=count) * 10 ** rng.uniform(-2, 2.5, count), np.arange(4096) * np.pi / 2]
    x += [(ends + np.spacing(ends) * np.arange(-64, 64)).ravel(), 1 + rng.normal(size=256) / 1e4]
    with np.errstate(invalid="ignore"):
        x = np.concatenate([part.astype(dtype) for part in x])
    return np.where(abs(x) >= kind.tiny, x, 1).reshape(-1, 16)


def errors(found, exact):
    """In units in the last place. What is nearly too small to be normal may be zero."""
    kind, rounded = np.finfo(found.dtype), exact.astype(found.dtype)
    same = (found == rounded) | (np.isnan(found) & np.isnan(exact))
    same |= (abs(exact) < kind.tiny * 1.001) & (abs(found) < kind.tiny * 1.001)
    return np.where(same, 0, abs(found - exact) / np.spacing(abs(rounded)))


@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_a_few_units_in_the_last_place(name, dtype):
    (function, exact), x = FUNCTIONS[name], everywhere(dtype)
    (found,) = compiled(lambda _, x: function(x), (), x)
    assert errors(found, exact(x.astype(np.longdouble))).max() <= 4 + (name == "erfc")


@np.errstate(all="ignore")
def test_powers(dtype):
    x, rng = everywhere(dtype), np.random.default_rng(1)
    y = (rng.uniform(-90, 90, x.shape) / np.log(abs(x))).clip(-1e9, 1e9).astype(dtype)
    y[:, :4] = y[:, :4].round()
    (found,) = compiled(lambda _, own: lax.pow(*own), (), (x, y))
    assert errors(found, x.astype(np.longdouble) ** y).max() <= 1


def assert_same_kind(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=0)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_special_values_are_xlas(dtype):
    others = [lax.sqrt, lax.sign, lax.abs, lax.neg, lax.floor, lax.ceil, lax.round, jnp.round]
    others += [lax.is_finite, jax.nn.relu, lambda x: x.astype(jnp.int32), lambda x: x**-3]
    functions = [function for function, _ in FUNCTIONS.values()] + others
    x = np.array([SPECIAL] * 2, dtype).T

    def each(_, x):
        return [function(x) for function in functions]

    for found, expected in zip(compiled(each, (), x), by_xla(each, (), x), strict=True):
        assert_same_kind(found, expected)


@pytest.mark.parametrize("name", ["pow", "max", "min", "div", "rem", "atan2", "ne", "le"])
def test_special_pairs_are_xlas(name, dtype):
    pairs = tuple(np.meshgrid(*[np.array(SPECIAL, dtype)] * 2))
    arguments = lambda _, own: getattr(lax, name)(*own), (), pairs
    assert_same_kind(*compiled(*arguments), *by_xla(*arguments))


def test_subnormal_numbers_are_zero_as_in_xla_and_only_in_the_kernel(dtype):
    tiny = np.full((3, 2), np.finfo(dtype).tiny / 4, dtype)
    arguments = lambda _, x: (lax.log(x), x * 3, x > 0), (), tiny
    np.testing.assert_equal(compiled(*arguments), by_xla(*arguments))
    assert (tiny * 3 > 0).all()


@pytest.mark.parametrize("kind", [np.int32, np.uint32, np.int8])
def test_integers_where_a_cpu_would_trap(kind):
    ends = np.iinfo(kind)
    values = np.array([0, 1, -1, 7, -7, 31, 32, 33, ends.min, ends.max]).astype(kind)
    functions = lax.div, lax.rem, lax.shift_left, lax.shift_right_logical, lax.max, jnp.floor_divide
    functions += (lax.shift_right_arithmetic,)
    arguments = lambda _, own: [f(*own) for f in functions], (), tuple(np.meshgrid(values, values))
    np.testing.assert_equal(compiled(*arguments), by_xla(*arguments))


def test_shared_terms_keep_their_special_values(dtype):
    def losses(_, z):
        both = jax.vmap(jax.value_and_grad(jax.nn.logsumexp))(z)
        return both, jax.nn.log_sigmoid(z), jax.nn.sigmoid(-z), jnp.maximum(-jnp.inf, -(-z))  # noqa: B002

    arguments = losses, (), np.stack(np.meshgrid(*[np.array(SPECIAL, dtype)] * 2), -1)
    for found, expected in zip(compiled(*arguments), by_xla(*arguments), strict=True):
        assert_same_kind(found, expected)


def test_the_inverse_error_function_matches_scipy(dtype):
    eps = np.finfo(dtype).eps
    x = np.r_[
        np.linspace(0, 1, 501), 1 - np.geomspace(eps, 0.1, 200), np.geomspace(1e-30, 0.1, 200)
    ]
    x = np.r_[x, -x, 2, np.nan].astype(dtype)[None]
    (ours,) = compiled(lambda _, x: jax.lax.erf_inv(x), (), x, "entries")
    np.testing.assert_allclose(ours, special.erfinv(np.float64(x)), 6 * eps)
