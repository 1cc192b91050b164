"""A run's cost and metrics along the way."""

import numbers
from collections.abc import Mapping
from dataclasses import field
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import namespace
from jaxgd.core.display import frame, html_table
from jaxgd.core.pytrees import pytree
from jaxgd.core.vectors import take


@pytree
class History:
    """A run as it went. In a sweep, `cost` and the metrics have a leading lane axis.

    Attributes:
        step: The steps that were kept. Step 0 is the start.
        cost: The cost at each: that of the step's own batch, with minibatches. It is NaN after
            the run has ended.
        metrics: The values of `has_aux` and `record` at each, by name. `history[name]` is the same.
        final: With minibatches or `key`, the reported parameters' cost and scalar metrics on all
            the data. It is NaN in a lane that had neither.
    """

    step: Any
    cost: Any
    metrics: Mapping[str, Any]
    final: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return {"step": self.step, "cost": self.cost, **self.metrics}[name]

    def table(self, backend: str | None = None) -> Any:
        """A data frame with a row for each step, and a column for each scalar metric."""
        return frame(self.columns(), backend)

    def columns(self) -> dict[str, np.ndarray]:
        cost = np.asarray(self.cost)
        scalars = {"cost": cost} | {n: v for n, v in self.metrics.items() if v.shape == cost.shape}
        where = {"lane": np.arange(len(cost))[:, None]} if cost.ndim == 2 else {}
        columns = where | {"step": self.step} | scalars
        return {name: np.broadcast_to(v, cost.shape).ravel() for name, v in columns.items()}

    def steps_to(self, target: float, name: str = "error") -> Any:
        """When the metric `name`, or "cost", first fell to `target`: infinity if it never did.

        Between two steps that were kept, it is taken to fall geometrically. Where each value is
        one batch's, it is the step from which their mean is lowest beside the target, and infinity
        unless the run ends at or below the target on all the data.
        """
        scalars = [n for n in ("cost", *self.metrics) if self[n].shape == self.cost.shape]
        if name not in scalars or not len(self.step):
            raise ValueError(
                f"The history has no scalar {name!r}; it has {len(self.step)} steps of {scalars}. "
                f"Run with a history, and record={{{name!r}: function}}, such as a problem's error."
            )
        step, values = np.asarray(self.step), np.asarray(self[name], float)
        exact, final = _first_below(step, values, target), np.asarray(self.final.get(name, np.nan))
        on_average = np.where(final <= target, _mean_below(step, values, target), np.inf)
        return np.where(np.isnan(final), exact, on_average)[()]

    def at(self, index: Any) -> "History":
        """The entries of one run that an index or a mask over `step` selects."""
        metrics = {name: column[index] for name, column in self.metrics.items()}
        return History(self.step[index], self.cost[index], metrics, self.final)

    def of_lanes(self, lanes: Any) -> "History":
        return History(self.step, *take((self.cost, self.metrics, self.final), lanes))

    def __repr__(self) -> str:
        return f"History({np.shape(self.step)[-1]} steps of {', '.join(['cost', *self.metrics])})"

    def _repr_html_(self) -> str:
        return html_table(repr(self), self.columns())


def history_of(
    recorded: np.ndarray, buffers: Mapping[str, Any], final: Any, steps: Any, first: int
) -> History:
    """The history from step `first` on, out of the loop's buffers, of runs that took `steps`."""
    xp = namespace(steps)
    slots, lane_axes = slice(np.searchsorted(recorded, first), len(recorded)), np.ndim(steps)
    late = recorded[slots] > xp.asarray(steps)[..., None]

    def trimmed(buffer: Any) -> Any:
        column = buffer[(*[slice(None)] * lane_axes, slots)]
        column = column.astype(jnp.promote_types(column.dtype, np.float32))
        return xp.where(late.reshape(late.shape + (1,) * (column.ndim - late.ndim)), np.nan, column)

    metrics = {name: trimmed(buffer) for name, buffer in buffers.items()}
    final = {name: xp.where(xp.isnan(value), np.inf, value) for name, value in final.items()}
    return History(recorded[slots], metrics.pop("cost"), metrics, final)


def joined(old: History, end: int, new: History) -> History:
    """`old` up to step `end`, then `new`. What only one of them recorded is NaN in the other."""
    xp = namespace(new.cost)
    axis = np.ndim(new.cost) - 1
    kept = np.asarray(old.step) < end
    counts = int(kept.sum()), len(new.step)

    def join(before: Any, now: Any) -> Any:
        entry = now.shape[axis + 1 :] if now is not None else np.shape(before)[old.cost.ndim :]
        before = None if before is None else np.compress(kept, before, axis=old.cost.ndim - 1)
        parts = [
            xp.broadcast_to(xp.nan if part is None else part, (*new.cost.shape[:axis], n, *entry))
            for part, n in zip((before, now), counts, strict=True)
        ]
        return xp.concatenate(parts, axis)

    step = np.concatenate([np.asarray(old.step)[kept], new.step])
    names = {**old.metrics, **new.metrics}
    metrics = {name: join(old.metrics.get(name), new.metrics.get(name)) for name in names}
    # Exact values after noisy ones need no other check of where they end.
    final = {name: np.full(new.cost.shape[:axis], -np.inf) for name in old.final} | {**new.final}
    return History(step, join(old.cost, new.cost), metrics, final)


def _first_below(step: np.ndarray, values: np.ndarray, target: float) -> Any:
    """For each row of `values`. It is exact where `step` has no gap before the crossing."""
    if not isinstance(target, numbers.Real) or np.isnan(target):
        raise ValueError(f"target must be a number, not {target!r:.60}.")
    below, index = values <= target, np.arange(len(step))
    after = below.argmax(-1)
    before = np.where(~np.isnan(values) & (index < after[..., None]), index, -1).max(-1)
    before = np.where(before < 0, after, before)
    high, low = (np.take_along_axis(values, i[..., None], -1)[..., 0] for i in (before, after))
    with np.errstate(all="ignore"):
        share = np.log(high / target) / np.log(high / low)
    share = np.where((low > 0) & (share > 0) & (share < 1), share, 1)
    crossing = step[before] + np.ceil(share * (step[after] - step[before]))
    return np.where(below.any(-1), crossing, np.inf)[()]


def _mean_below(step: np.ndarray, values: np.ndarray, target: float) -> Any:
    """Where a falling curve that is fitted to noisy `values` crosses the target.

    The isotonic regression crosses at the entry from which the values' excess has its lowest sum.
    """
    known = np.isfinite(values)
    sums = np.cumsum(np.where(known, values - target, 0)[..., ::-1], -1)[..., ::-1]
    return step[np.where(known, sums, np.inf).argmin(-1)]
