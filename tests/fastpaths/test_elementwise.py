"""The functions that kernels build from series, beside NumPy's in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jaxgd.core.tracing.graphs import inlined
from jaxgd.core.tracing.jaxprs import CALLS
from jaxgd.fastpaths.analysis.elementwise import evaluate

SIZES = np.r_[np.geomspace(1e-30, 1e-2, 100), np.linspace(0.01, 2, 300), np.geomspace(2, 80, 108)]
x = np.r_[SIZES, -SIZES, 0, 1, -1, -2, 1e30, np.inf, -np.inf, np.nan].astype("f")
FUNCTIONS = {
    "log": (jnp.log, np.log),
    "log1p": (jnp.log1p, np.log1p),
    "expm1": (jnp.expm1, np.expm1),
    "tanh": (jnp.tanh, np.tanh),
    "logistic": (jax.nn.sigmoid, expit),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(0, x)),
    "decay": (lambda x: 0.75**x, lambda x: 0.75**x),
    "negative base": (lambda x: (-2.0) ** x, lambda x: np.where(np.isinf(x), 2.0, -2.0) ** x),
    "root": (lambda x: abs(x) ** 0.25, lambda x: abs(x) ** 0.25),
    "inverse cube": (lambda x: (x + 100) ** -3, lambda x: (x + 100) ** -3.0),
}


def on_xla(function):
    return jax.jit(function)(x)


def in_a_kernel(function):
    from jaxgd.fastpaths.gpu import mosaic, vectors

    def body(x_ref, out_ref):
        out_ref[...] = function(mosaic.load(x_ref, vectors.LAYOUT))

    return jax.jit(mosaic.launch(body, jax.ShapeDtypeStruct(x.shape, x.dtype), block=1))(x)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("run", [on_xla, pytest.param(in_a_kernel, marks=pytest.mark.gpu)])
def test_relative_accuracy(name, run, request):
    if run is in_a_kernel:
        request.getfixturevalue("hopper")
    function, reference = FUNCTIONS[name]
    jaxpr = inlined(jax.make_jaxpr(function)(x).jaxpr, CALLS)
    ours = np.asarray(run(lambda x: evaluate(jaxpr, [x], None)[0]))
    with np.errstate(all="ignore"):
        exact = reference(x.astype(float)).astype("f")
    moderate = (abs(x) < 4) & (abs(x) > 1e-4)  # further out, an exponent's own rounding shows
    np.testing.assert_allclose(ours[moderate], exact[moderate], rtol=1e-6)
    np.testing.assert_allclose(ours, exact, rtol=1e-5)
