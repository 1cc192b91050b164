import dataclasses

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

from jaxgd.core.linear import Linear

MODEL = Linear(np.array([2.0, -1.0]), np.float64(0.5), columns=("a", "b"))
ROWS = [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "X", [ROWS, scipy.sparse.csr_array(ROWS), pl.DataFrame({"a": [1, 3], "b": [2, 4]})]
)
def test_predict_gives_numpy(X):
    np.testing.assert_array_equal(MODEL.predict(X), np.array([0.5, 2.5]), strict=True)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame(ROWS, columns=["a", "c"]), r"lacks the columns \['b'\]: it has \['a', 'c'\]"),
        (np.ones((2, 3)), r"\(2, 3\) and coef has shape \(2,\)"),
    ],
)
def test_predict_refuses_other_columns(X, message):
    with pytest.raises(ValueError, match=message):
        MODEL.predict(X)


def test_it_is_an_immutable_pytree_that_jax_differentiates():
    X = np.array(ROWS, np.float32)
    slope = jax.grad(lambda model: model.predict(X).sum())(Linear.zeros(2, intercept=True))
    assert (slope.coef.tolist(), slope.intercept) == ([4, 6], 2)
    assert len(jax.tree.leaves(Linear.zeros(2))) == 1
    assert jax.tree.map(lambda _: None, MODEL).columns == ("a", "b")
    with pytest.raises(dataclasses.FrozenInstanceError):
        MODEL.coef = 0


def test_repr_is_short():
    assert repr(MODEL) == "Linear(coef={'a': 2, 'b': -1}, intercept=0.5)"
    assert repr(Linear.zeros(1000)) == "Linear(coef=[0, 0, ..., 0, 0], intercept=None)"
