"""Everything that is known exactly about a quadratic cost, and about descent on it."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.analytic import minibatches
from jaxgd.analytic.arguments import counts, momenta, numbers, rates, scheduled, together
from jaxgd.analytic.recurrence import Recurrence, first_within, remaining_under
from jaxgd.analytic.reduction import Reduction
from jaxgd.analytic.row_moments import CostByRow, Noise
from jaxgd.core.backend import is_traced
from jaxgd.core.display import html_record
from jaxgd.core.precision import accurate_products
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.vectors import take, unflatten
from jaxgd.linalg.factorisations.spectrum import decompose

Method = Literal["descent", "heavy_ball", "nesterov"]


@pytree
class Quadratic:
    """A quadratic cost, reduced to a d×d problem. `quadratic` makes one.

    `learning_rate`, `momentum` and `nesterov` mean what they do in `optax.sgd`. Each may be an
    array, with an entry for each lane: they are broadcast together.

    Attributes:
        minimizer: The parameters at the minimum, shaped like the start. Where there are many,
            the one nearest the start, which is where plain descent lands.
        start: The start that it was made with.
        reduction: The Hessian and the minimizer in float64, over the leaves laid end to end.
        rows: The cost and the data, for the theory of minibatches. It is internal.
    """

    minimizer: Any
    start: Any
    reduction: Reduction
    rows: CostByRow | None = static(default=None)

    @property
    def minimum(self) -> float:
        return float(self.reduction.minimum)

    @property
    def eigenvalues(self) -> np.ndarray:
        """Of the Hessian, in rising order. A flat direction's is exactly zero."""
        return self._eigen[0]

    @property
    def condition_number(self) -> float:
        """The largest eigenvalue over the smallest: infinite if some direction is flat."""
        return _ratio(self.eigenvalues[-1], self.eigenvalues[0])

    @property
    def max_stable_rate(self) -> float:
        """Plain descent diverges above this learning rate."""
        return _ratio(2, self.eigenvalues[-1])

    @property
    def optimal_rate(self) -> float:
        """The learning rate at which plain descent converges fastest."""
        return _ratio(2, self._extremes.sum())

    def gap(self, params: Any) -> Any:
        """The cost above the minimum, free of cancellation. Leading lane axes are kept."""
        error = self._error(params)
        with accurate_products(), np.errstate(over="ignore", invalid="ignore"):
            return abs((error @ self.reduction.hessian * error).sum(-1)) / 2

    def distance(self, params: Any) -> Any:
        """The Euclidean distance to the nearest minimizer. Leading lane axes are kept."""
        error, flat = self._error(params), self._eigen[1][:, self.eigenvalues == 0]
        with accurate_products(), np.errstate(over="ignore", invalid="ignore"):
            error = error - error @ flat @ flat.T if flat.size else error
            return (error**2).sum(-1) ** 0.5

    def descent(
        self,
        start: Any,
        *,
        learning_rate: Any = 0.01,
        steps: Any,
        momentum: Any = 0,
        nesterov: Any = False,
    ) -> Any:
        """Where `optax.sgd` will be after `steps`. The learning rate may be a schedule.

        At a constant rate, the time does not depend on how many. Returns parameters in NumPy
        float64. Their leading axes are the lanes', then those of `steps`, as in a sweep's history.
        """
        steps = counts("steps", steps)
        spaced = (..., *[None] * steps.ndim, slice(None))
        if callable(learning_rate):
            own = scheduled(learning_rate, int(steps.max(initial=0)))
            settings = momenta(momentum), np.asarray(nesterov, bool)
            left = remaining_under(own, self.eigenvalues, *settings, steps)
            return self._params(self._parts(start)[spaced], left)
        modes, parts = self._lanes(start, learning_rate, momentum, nesterov)
        return self._params(parts[spaced], take(modes, spaced).remaining(steps[..., None]))

    def flow(self, start: Any, *, time: Any) -> Any:
        """Where gradient flow, `dw/dt = -∇J`, will be at `time`. It is shaped as `descent` is."""
        time = numbers("time", time, "zero or more", lambda t: t >= 0)
        with np.errstate(invalid="ignore"):
            left = np.where(self.eigenvalues > 0, np.exp(-time[..., None] * self.eigenvalues), 1)
        return self._params(self._parts(start)[(..., *[None] * time.ndim, slice(None))], left)

    def expected_cost(
        self,
        start: Any,
        *,
        learning_rate: Any = 0.01,
        batch_size: Any,
        steps: Any,
        momentum: Any = 0,
        nesterov: Any = False,
    ) -> Any:
        """The mean cost on all the data after `steps` of `optax.sgd`, over every draw of batches.

        Rows are drawn with replacement. The leading axes are the lanes', then those of `steps`.
        """
        steps = numbers("steps", counts("steps", steps), "under 2**62", lambda n: n < 2**62)
        minibatches.refuse_large(len(self.reduction.center), momenta(momentum))
        noise, errors = self._noise, self._parts(start)[..., self.eigenvalues > 0]
        shape, lanes = _drawn(learning_rate, batch_size, momentum, nesterov, errors.shape[:-1])
        errors = np.broadcast_to(errors, (*shape, errors.shape[-1])).reshape(len(lanes), -1)
        wanted = steps.astype(int).ravel()
        gaps = [
            minibatches.expected_gap(noise, *own, wanted) for own in zip(lanes, errors, strict=True)
        ]
        return self.minimum + np.reshape(gaps, shape + steps.shape)

    def noise_floor(
        self,
        *,
        learning_rate: Any = 0.01,
        batch_size: Any,
        momentum: Any = 0,
        nesterov: Any = False,
    ) -> Any:
        """`expected_cost` in the long run: infinite from the `stability_limit` on."""
        shape, lanes = _drawn(learning_rate, batch_size, momentum, nesterov)
        limit = functools.cache(lambda *own: self.stability_limit(*own[1:], batch_size=own[0]))
        gaps = [
            minibatches.long_run_gap(self._noise, lane) if lane.rate < limit(*lane[1:]) else np.inf
            for lane in lanes
        ]
        return self.minimum + np.reshape(gaps, shape)

    def steps_to(
        self,
        start: Any,
        target: float,
        *,
        learning_rate: Any = 0.01,
        momentum: Any = 0,
        nesterov: Any = False,
        hold: int = 1,
    ) -> Any:
        """The first step at which `distance` is at most `target` times that of the start.

        It is infinite if there is none. With `hold`, it is the first of that many in a row.
        """
        target = float(numbers("target", target, "positive", lambda x: x > 0))
        hold = int(counts("hold", hold, 1))
        modes, parts = self._lanes(start, learning_rate, momentum, nesterov)
        lanes, parts = parts.shape[:-1], parts * (self.eigenvalues > 0)
        length = np.linalg.norm(parts, axis=-1, keepdims=True)
        arrays = modes, parts / np.where(length > 0, length, 1)
        modes, parts = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), arrays)
        return first_within(modes, parts, target, hold).reshape(lanes)[()]

    def contraction(self, learning_rate: Any, momentum: Any = 0, nesterov: Any = False) -> Any:
        """The factor by which each step shrinks the distance, in the long run. Above 1 it grows."""
        return np.exp(_modes(self._extremes, learning_rate, momentum, nesterov).decay.max(-1))

    def stability_limit(
        self, momentum: Any = 0, nesterov: Any = False, *, batch_size: Any = None
    ) -> Any:
        """The learning rate above which the method diverges.

        With `batch_size`, that is in mean square, on rows that are drawn with replacement.
        """
        if batch_size is None:
            momentum, nesterov = momenta(momentum), np.asarray(nesterov)
            return self.max_stable_rate * (1 + momentum) / (1 + 2 * momentum * nesterov)
        shape, lanes = _drawn(1, batch_size, momentum, nesterov)
        limits = [
            minibatches.stability_limit(self._noise, lane, self.stability_limit(*lane[2:]))
            for lane in lanes
        ]
        return np.reshape(limits, shape)[()]

    def best_settings(self, method: Method = "descent") -> dict[str, Any]:
        """The keywords of `optax.sgd` that give the method its smallest `contraction`."""
        low, high = self._extremes.tolist()
        if not high:
            raise ValueError("The cost is constant, so no learning rate is better than another.")
        if method == "descent":
            return {"learning_rate": self.optimal_rate}
        if method == "heavy_ball":
            total, difference = high**0.5 + low**0.5, high**0.5 - low**0.5
            return {"learning_rate": 4 / total**2, "momentum": (difference / total) ** 2}
        if method == "nesterov":
            root = (3 * (high / low) + 1) ** 0.5
            rate, momentum = 4 / (3 * high + low), (root - 2) / (root + 2)
            return {"learning_rate": rate, "momentum": momentum, "nesterov": True}
        raise ValueError(f'method is "descent", "heavy_ball" or "nesterov", not {method!r}.')

    @functools.cached_property
    def _eigen(self) -> tuple[np.ndarray, np.ndarray]:
        hessian, d = self.reduction.hessian, len(self.reduction.center)
        flat = d - int(self.reduction.rank)
        values, vectors = np.linalg.eigh(hessian)
        if flat < d and values[flat] < 1e-6 * values[-1]:
            # Columns in very different units: the SVD of a root keeps twice as many digits.
            vectors, roots, _ = np.linalg.svd(decompose(hessian, 0.0).root.T[:, flat:])
            values, vectors = np.r_[np.zeros(flat), roots[::-1] ** 2], vectors[:, ::-1]
        values[:flat] = 0
        values.flags.writeable = False
        return values, vectors

    @property
    def _extremes(self) -> np.ndarray:
        """The lowest and the highest eigenvalue. Descent never moves along a flat direction."""
        return self.eigenvalues[[-int(self.reduction.rank), -1]]

    def _lanes(self, start: Any, *settings: Any) -> tuple[Recurrence, np.ndarray]:
        """The recurrence and the start's error along each eigenvector, shape (*lanes, d)."""
        parts, *fields = np.broadcast_arrays(
            self._parts(start), *_modes(self.eigenvalues, *settings)
        )
        return Recurrence(*fields), parts

    def _parts(self, start: Any) -> np.ndarray:
        if not np.isfinite(parts := self._error(start) @ self._eigen[1]).all():
            raise ValueError("The start holds NaN or infinity: give it finite numbers.")
        return parts

    def _params(self, parts: np.ndarray, left: np.ndarray) -> Any:
        """Those whose error has these shares of its `parts` left."""
        with np.errstate(over="ignore", invalid="ignore"):
            error = np.where(parts == 0, 0, parts * left) @ self._eigen[1].T
        like = jax.tree.map(lambda leaf: np.empty(leaf.shape), self.minimizer)
        return unflatten(self.reduction.center + error, like)

    @property
    def _noise(self) -> Noise:
        if self.rows is None:
            raise ValueError("Minibatch theory needs a cost that is quadratic everywhere.")
        # Its size is checked before any eigenvector is sought.
        return self.rows.noise(self.start, self.reduction, lambda: self._eigen)

    def _error(self, params: Any) -> Any:
        """`params` less the minimizer, as vectors of shape (..., d)."""
        leaves, likes = jax.tree.leaves(params), jax.tree.leaves(self.minimizer)
        xp: Any = jnp if is_traced(leaves) else np
        shapes = [np.shape(leaf) for leaf in leaves]
        lanes = shapes[0][: max(0, len(shapes[0]) - likes[0].ndim)]
        if shapes != [lanes + like.shape for like in likes]:
            raise ValueError(
                f"The parameters have shapes {shapes}, but the cost was reduced for shapes "
                f"{[like.shape for like in likes]}. Pass parameters shaped like its start."
            )
        pairs = zip(leaves, likes, strict=True)
        vectors = [xp.asarray(leaf).reshape(*lanes, like.size) for leaf, like in pairs]
        return xp.concatenate(vectors, -1) - self.reduction.center

    def __repr__(self) -> str:
        return (
            f"Quadratic({len(self.eigenvalues)} parameters, minimum={self.minimum:.6g}, "
            f"condition_number={self.condition_number:.5g}, "
            f"max_stable_rate={self.max_stable_rate:.6g})"
        )

    def _repr_html_(self) -> str:
        names = "minimum", "eigenvalues", "condition_number", "max_stable_rate", "optimal_rate"
        return html_record("Quadratic", {name: getattr(self, name) for name in names})


def _modes(eigenvalues: np.ndarray, rate: Any, momentum: Any, nesterov: Any) -> Recurrence:
    rate, momentum, nesterov = together(
        learning_rate=rates(rate), momentum=momenta(momentum), nesterov=np.asarray(nesterov, bool)
    )
    return Recurrence.of(rate[..., None] * eigenvalues, momentum[..., None], nesterov[..., None])


def _drawn(
    rate: Any, size: Any, momentum: Any, nesterov: Any, starts: tuple[int, ...] = ()
) -> tuple[tuple[int, ...], list[minibatches.Lane]]:
    """The lanes' shape, and each lane of a run on minibatches."""
    *arrays, lanes = together(
        learning_rate=rates(rate),
        batch_size=counts("batch_size", size, 1),
        momentum=numbers("momentum", momenta(momentum), "under 1 on minibatches", lambda x: x < 1),
        nesterov=np.asarray(nesterov, bool),
        start=np.empty(starts),
    )
    return lanes.shape, [*map(minibatches.Lane, *(array.ravel().tolist() for array in arrays))]


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else np.inf
