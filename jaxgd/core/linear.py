"""The parameters of a linear model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxgd.core.arrays import as_array, column_names, row_labels, select_columns
from jaxgd.core.precision import lenient, matmul_precision, narrow
from jaxgd.core.pytrees import pytree, static

_MOST_NAMED = 12


@pytree
class Linear:
    """A linear model: what `ridge` returns, and a start for `minimize` and `sweep`.

    Attributes:
        coef: Shape (d,), or (d, k) for k targets.
        intercept: A scalar, or shape (k,). None when the model has none.
        columns: The names of the columns, if the model was fitted on a data frame.
    """

    coef: Any
    intercept: Any = None
    columns: tuple[str, ...] | None = static(default=None)

    @classmethod
    def zeros(cls, d: int, intercept: bool = False) -> "Linear":
        """The model of `d` columns that predicts zero."""
        return cls(jnp.zeros(d), jnp.zeros(()) if intercept else None)

    def predict(self, X: Any) -> Any:
        """`X @ coef + intercept`, for a matrix of rows or for one row.

        If the model has `columns`, a frame's columns and a row's labels are matched by name.
        """
        labels = row_labels(X)
        if labels and not set(labels) & set(self.columns or ()):
            labels = None  # they name something else
        if self.columns and (names := labels or column_names(X)) and names != self.columns:
            if missing := [name for name in self.columns if name not in names]:
                raise ValueError(f"X lacks the columns {missing}: it has {list(names)}.")
            X = select_columns(X, [names.index(name) for name in self.columns])
        X = X if hasattr(X, "tocsr") else as_array(X, "X")
        coef = as_array(self.coef, "coef")
        if X.shape[-1:] != coef.shape[:1]:
            raise ValueError(
                f"X has shape {X.shape} and coef has shape {coef.shape}: "
                "give X one column for each coefficient."
            )
        if hasattr(X, "tocsr") or not any(isinstance(a, jax.Array) for a in (X, coef)):
            product = X @ np.asarray(coef)
        else:
            X = X if isinstance(X, jax.Array) else narrow(X, "X")
            with lenient():
                product = jnp.matmul(X, coef, precision=matmul_precision())
        with lenient():
            return product if self.intercept is None else product + self.intercept

    def __repr__(self) -> str:
        coef = brief(self.coef)
        shape = getattr(self.coef, "shape", ())  # a sweep's has a lane axis first
        if self.columns and shape == (len(self.columns),) and not isinstance(self.coef, Tracer):
            pairs = zip(self.columns[:_MOST_NAMED], np.asarray(self.coef), strict=False)
            more = ", ..." * (len(self.columns) > _MOST_NAMED)
            coef = "{" + ", ".join(f"{n!r}: {brief(np.asarray(v))}" for n, v in pairs) + more + "}"
        elif self.columns:
            coef += f", columns={self.columns!r:.200}"
        return f"Linear(coef={coef}, intercept={brief(self.intercept)})"


def named_like(tree: Any, params: Any) -> Any:
    """A `Linear` that was built without the names of its columns, with those of `params`."""
    if isinstance(tree, Linear) and isinstance(params, Linear) and tree.columns is None:
        return Linear(tree.coef, tree.intercept, params.columns)
    return tree


def check_columns(expected: tuple[str, ...] | None, given: tuple[str, ...] | None) -> None:
    """Refuses a frame whose columns are not the expected ones, in the expected order."""
    if expected is None or given is None or expected == given:
        return
    missing = [name for name in expected if name not in given]
    extra = [name for name in given if name not in expected]
    causes = [f"lacks the columns {missing}"] * bool(missing)
    causes += [f"has the extra columns {extra}"] * bool(extra)
    cause = " and ".join(causes) or "has its columns in another order"
    raise ValueError(f"X {cause}: select {list(expected)}, in that order.")


def brief(value: Any) -> str:
    """A few digits of a few entries, on one line."""
    if isinstance(value, Tracer) or not isinstance(value, jax.Array | np.ndarray | float):
        return str(value)
    style: Any = {"formatter": {"float_kind": "{:.6g}".format}, "separator": ", "}
    text = np.array2string(np.asarray(value), threshold=8, edgeitems=2, **style)
    return " ".join(text.split())
