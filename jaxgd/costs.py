"""The costs of linear models. λ means what it means in `ridge`, and spares the intercept."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxgd.core.linear import Linear
from jaxgd.core.precision import lenient


def linear_model(row_loss: Callable[[Any, Any], Any]) -> Callable[..., jax.Array]:
    """The cost `mean(row_loss(prediction, y)) + λ‖coef‖² / (2 n_rows)`.

    `row_loss` gets the predictions and `y` for all rows at once, and returns each row's loss.
    With several targets, a row's losses are added up.
    """

    def cost(model: Linear, X: Any, y: Any, *, lam: Any = 0.0, n_rows: Any = None) -> jax.Array:
        """The cost of a `Linear` on X (n, d) and y. jaxgd fills `n_rows`, for minibatches."""
        if not isinstance(model, Linear):
            raise TypeError(
                f"This cost takes a jaxgd.Linear, not a {type(model).__name__}: "
                "start from jaxgd.Linear.zeros(d)."
            )
        if jnp.ndim(lam):
            raise ValueError(
                f"lam must be one number, not {lam}. Sweep it with over={{'lam': ...}}."
            )
        lam = lam + _guard((lam >= 0) & (lam < math.inf), "lam must be finite, and zero or more.")
        prediction, y = model.predict(X), jnp.asarray(y)
        losses = row_loss(prediction, y)
        rows = len(prediction)
        if jnp.shape(losses)[:1] != (rows,):
            raise ValueError(
                f"row_loss must return a loss for each of the {rows} rows, but returned shape "
                f"{jnp.shape(losses)}. Leave the mean to linear_model."
            )
        penalty = jnp.sum(model.coef**2) * (lam / (2 * (rows if n_rows is None else n_rows)))
        return jnp.sum(losses) / rows + penalty

    return cost


@lenient()
def _half_squared_error(prediction: Any, y: Any) -> Any:
    _check_targets(prediction, y)
    return 0.5 * (prediction - y) ** 2


@lenient()
def _log_loss(logit: Any, label: Any) -> Any:
    _check_targets(logit, label)
    advice = "Logistic labels must be 0 or 1, or between them. Recode y, as (y > 0) for example."
    return jax.nn.softplus(logit) - label * logit + _guard(~((label < 0) | (label > 1)), advice)


def _guard(valid: Any, message: str) -> Any:
    """Zero where `valid`. Otherwise an error, or NaN in compiled code, where nothing can raise."""
    if isinstance(valid, Tracer):
        return jnp.where(valid, 0.0, jnp.nan)
    if not np.all(valid):
        raise ValueError(message)
    return 0.0


def _check_targets(prediction: Any, y: Any) -> None:
    if prediction.shape != y.shape:
        raise ValueError(
            f"The predictions have shape {prediction.shape} and y has shape {y.shape}: "
            "give y one entry for each row of X, shaped like the predictions."
        )


least_squares = linear_model(_half_squared_error)
"""`(RSS + λ‖coef‖²) / (2 n)`. Descent on it lands on `ridge(X, y, λ)`."""

logistic = linear_model(_log_loss)
"""Logistic regression on 0/1 labels. λ is scikit-learn's `1 / C`."""
