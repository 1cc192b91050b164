"""How the rows of a quadratic cost differ from their mean: all that minibatch theory needs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.analytic.proof import is_affine_in
from jaxgd.analytic.reduction import Reduction
from jaxgd.core.backend import compiled
from jaxgd.core.checks.inputs import described, lengths, stage_plain_cost
from jaxgd.core.precision import accurate_products, lenient
from jaxgd.core.tracing.graphs import UnsupportedError, part
from jaxgd.core.tracing.pieces import Pieces
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import coarsest_eps, flatten, size, take, unflatten, with_rows

MOST_PARAMETERS = 64
_VALUES_AT_ONCE = 2**21
_REMEDY = (
    "Minibatch theory needs a mean over the rows of the data, plus a penalty that does not "
    "depend on the batch. Divide a penalty by `n_rows`, and not by len(X)."
)


class Noise(NamedTuple):
    """In the eigenbasis, row i's gradient is `eigenvalues * e + G_i @ (*e, 1)` at an error `e`."""

    eigenvalues: np.ndarray  # (r,): those above zero
    vectors: np.ndarray  # (d, r)
    covariance: np.ndarray  # of the entries of the symmetric `G`, by their `packed` places

    def between(self, j: Any, s: Any, k: Any, t: Any) -> np.ndarray:
        """`mean(G[j, s] * G[k, t])`, for arrays of indices."""
        place = packed(len(self.eigenvalues) + 1)
        return self.covariance[place[j, s], place[k, t]]


def packed(n: int) -> np.ndarray:
    """Where each entry of a symmetric n×n matrix lies in its upper triangle."""
    place, upper = np.zeros((n, n), int), np.triu_indices(n)
    place[upper] = place[upper[::-1]] = np.arange(len(upper[0]))
    return place


class CostByRow:
    """A cost with its data. Their `Noise` takes a pass over the data, and so waits to be needed."""

    def __init__(self, cost: Callable[..., Any], data: tuple[Any, ...]) -> None:
        self.source: Any = cost, data
        self.known: Noise | None = None

    def __getstate__(self) -> Any:
        return {"source": None, "known": self.known}  # a cost may be a lambda

    @accurate_products()
    def noise(self, like: Any, reduction: Reduction, eigen: Callable[[], Any]) -> Noise:
        if self.known is None:
            if self.source is None:
                raise ValueError("A pickled Quadratic has no data: call analytic.quadratic again.")
            if size(like) > MOST_PARAMETERS:
                raise ValueError(
                    f"Minibatch theory is limited to {MOST_PARAMETERS} parameters, because its "
                    f"work grows as their sixth power, and the cost has {size(like):,}. Simulate "
                    "it with a sweep over seeds."
                )
            cost, data = self.source
            self.known = _noise(_row_cost(cost, like, data), like, data, reduction, *eigen())
        return self.known


def _row_cost(cost: Callable[..., Any], like: Any, data: Any) -> Staged:
    """The cost of one row, once its jaxpr shows that it only adds up its rows' terms."""
    found = lengths(cost, data)
    if len({*found.values()} - {None}) != 1 or None in found.values():
        raise ValueError(f"{_REMEDY} But {described(found) or 'the cost has no data arguments'}.")
    on = functools.partial(stage_plain_cost, cost, like)
    try:
        pieces = Pieces(on(with_rows(data, 7)), on(with_rows(data, 5)), (7, 5))
    except (UnsupportedError, TypeError, ValueError) as obstacle:
        raise ValueError(f"The cost does not treat each row alone: {obstacle}. {_REMEDY}") from None
    sums = [each.many.outvars[0] for each in pieces.operations if each.reduction == "sum"]
    rest = part(pieces.jaxpr, [*pieces.jaxpr.invars, *sums], pieces.jaxpr.outvars[:1])
    if not (pieces.is_one_sum and is_affine_in(rest, len(sums))):
        raise ValueError(f"The cost is not a plain sum of its rows' terms. {_REMEDY}")
    return on(with_rows(data, 1))


@lenient()
def _noise(
    cost: Staged, like: Any, data: Any, whole: Reduction, values: np.ndarray, vectors: np.ndarray
) -> Noise:
    rows, d, curved = len(jax.tree.leaves(data)[0]), len(values), values > 0
    dtype, upper = flatten(like, np).dtype, np.triu_indices(curved.sum() + 1)
    center, basis = whole.center.astype(dtype), vectors.T.astype(dtype)
    # The products are with rounded vectors, at a rounded center. This undoes both.
    exact = np.linalg.solve(basis.T.astype(float), np.c_[vectors, whole.center - center])
    block = min(rows, max(1, _VALUES_AT_ONCE // (d + 1) ** 2))
    kept, own = np.r_[np.flatnonzero(curved), d], np.diag(np.r_[values, 0])
    total, squares, second = np.zeros((d + 1, d + 1)), np.zeros((d + 1, d + 1)), 0.0
    for first in range(0, rows, block):
        numbers = np.arange(first, first + block, dtype=np.int32).clip(max=rows - 1)
        found = _row_derivatives(cost, unflatten(center, like), basis, data, numbers)
        gradients, products = (x[: rows - first].astype(float) @ vectors for x in found)
        G = np.zeros((len(gradients), d + 1, d + 1))
        G[:, :, :d] = exact.T @ products
        G[:, :d, d] = G[:, d, :d] = G[:, d, :d] + gradients
        G -= own
        total, squares = total + G.sum(0), squares + (G * G).sum(0)
        entries = G[:, kept[upper[0]], kept[upper[1]]]
        second = second + entries.T @ entries
    mean, spread, eps = total / rows, np.sqrt(squares / rows), coarsest_eps(like)
    rounding = 100 * eps * values[-1] * np.r_[np.ones(d), np.linalg.norm(whole.center)]
    if (abs(mean) > eps**0.5 * (spread + abs(own)) + np.maximum.outer(rounding, rounding)).any():
        raise ValueError(f"The cost on all the rows is not the mean of theirs alone. {_REMEDY}")
    if (spread[:d, :d][~curved] > eps**0.5 * values[-1]).any():
        raise ValueError(
            "Some rows curve downward along a direction in which their mean is flat, and "
            "minibatch theory does not cover that. Add a penalty."
        )
    mean = mean[kept[upper[0]], kept[upper[1]]]
    return Noise(values[curved], vectors[:, curved], second / rows - np.outer(mean, mean))


@compiled
def _row_derivatives(cost: Staged, params: Any, basis: Any, data: Any, rows: Any) -> Any:
    """Each row's gradient, and its Hessian's products with the basis."""

    def one(row: Any) -> Any:
        gradient = jax.grad(lambda w: cost(unflatten(w, params), take(row, None))[0])
        slope, product = jax.linearize(gradient, flatten(params))
        return slope, jax.vmap(product)(basis)

    return jax.vmap(one)(jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], data))
