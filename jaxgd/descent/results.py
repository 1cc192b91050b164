"""What `minimize` returns, and what it raises."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.display import html_record, html_table
from jaxgd.core.linear import brief
from jaxgd.core.tables import frame
from jaxgd.descent.crossing import first_below, mean_below
from jaxgd.descent.status import Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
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
        exact, final = first_below(step, values, target), np.asarray(self.final.get(name, np.nan))
        on_average = np.where(final <= target, mean_below(step, values, target), np.inf)
        return np.where(np.isnan(final), exact, on_average)[()]

    def at(self, index: Any) -> "History":
        """The entries of one run that an index or a mask over `step` selects."""
        metrics = {name: column[index] for name, column in self.metrics.items()}
        return History(self.step[index], self.cost[index], metrics, self.final)

    def of_lanes(self, lanes: Any) -> "History":
        columns = self.cost, self.metrics, self.final
        return History(self.step, *jax.tree.map(lambda column: column[lanes], columns))

    def __repr__(self) -> str:
        return f"History({np.shape(self.step)[-1]} steps of {', '.join(['cost', *self.metrics])})"

    def _repr_html_(self) -> str:
        return html_table(repr(self), self.columns())


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """One run. Pass it as the start of `minimize` or `sweep` to continue it.

    Attributes:
        params: Where it ended, shaped like the start. With `patience`, where its score was best.
        cost: The cost of `params` on all the data.
        status: The verdict: a `Status`, or an integer array under a JAX transformation.
        steps: The steps taken, those of any run that it continues included.
        history: The cost and the metrics along the way.
        settings: Its learning rate if jaxgd was given one, and its values of a sweep's axes.
        score: `score(params)`, or None without a score.
        best_step: With `patience`, the step that `params` is from.
        state: The optimizer's state.
        seed: The seed of its start, its batches and its `key`.
        path: Which code ran: "loop" for the ordinary loop, or the name of a fast path.
        edges: The axes of its sweep on which it has the lowest or the highest value.
        past: What a continuation needs in order to be judged as one run. It is internal.
    """

    params: Any
    cost: Any
    status: Any
    steps: Any
    history: History
    settings: Mapping[str, Any]
    score: Any
    best_step: Any
    state: Any
    seed: Any
    path: str = field(metadata={"static": True})
    edges: tuple[str, ...] = field(default=(), metadata={"static": True})
    past: Mapping[str, Any] = field(default_factory=dict)

    @property
    def at_edge(self) -> bool:
        """Whether it lies on the rim of its sweep's grid, where better settings may lie beyond."""
        return bool(self.edges)

    def __repr__(self) -> str:
        status, shown = self._shown()
        parts = [f"{name}={brief(value)}" for name, value in shown.items()]
        return f"Fit({status}, {', '.join(parts)}, path={self.path!r})"

    def _repr_html_(self) -> str:
        status, shown = self._shown()
        return html_record(f"Fit: {status}", shown | {"path": self.path})

    def _shown(self) -> tuple[str, dict[str, Any]]:
        status = self.status.name if isinstance(self.status, Status) else brief(self.status)
        shown = {"steps": self.steps, "cost": self.cost, "score": self.score}
        shown |= {f"{n}_setting" if n in shown else n: v for n, v in self.settings.items()}
        return status, {name: value for name, value in shown.items() if value is not None}


def history_of(
    marks: np.ndarray, buffers: Mapping[str, Any], final: Any, steps: Any, first: int
) -> History:
    """The history from step `first` on, out of the loop's buffers, of runs that took `steps`."""
    xp = jnp if isinstance(steps, jax.Array) else np
    slots, lane_axes = slice(np.searchsorted(marks, first), len(marks)), np.ndim(steps)
    late = marks[slots] > xp.asarray(steps)[..., None]

    def trimmed(buffer: Any) -> Any:
        column = buffer[(*[slice(None)] * lane_axes, slots)]
        column = column.astype(jnp.promote_types(column.dtype, np.float32))
        return xp.where(late.reshape(late.shape + (1,) * (column.ndim - late.ndim)), np.nan, column)

    metrics = {name: trimmed(buffer) for name, buffer in buffers.items()}
    final = {name: xp.where(xp.isnan(value), np.inf, value) for name, value in final.items()}
    return History(marks[slots], metrics.pop("cost"), metrics, final)


class ConvergenceError(RuntimeError):
    """A run was not healthy. `result` holds it."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run. `result` holds the work so far."""

    def __init__(self, result: Any) -> None:
        super().__init__(
            "stopped. This exception's .result holds the work so far; "
            "at a prompt or in a notebook, that is sys.last_value.result."
        )
        self.result = result
