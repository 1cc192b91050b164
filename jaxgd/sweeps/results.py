"""What `sweep` returns."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxgd.core.display import html_table
from jaxgd.core.tables import frame
from jaxgd.descent.planning.adapters import is_ready
from jaxgd.descent.results import ConvergenceError, Fit, History
from jaxgd.descent.status import Status, healthy
from jaxgd.sweeps import parts, ranking
from jaxgd.sweeps.grid import Grid, classes, plain
from jaxgd.sweeps.parts import Part, Store, Summary


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Many runs. Its arrays are NumPy's, with one lane for each setting on the leading axis.

    `runs[i]` is a lane as a `Fit`. Pass the whole as the start of `sweep` to continue it.

    Attributes:
        settings: For each axis, its value in each lane.
        history: The cost and the metrics, shape (lanes, steps kept).
        shape: The grid's. A list of exact points counts as one axis.
        start_axes: The axes that went to the start function.
    """

    settings: dict[str, np.ndarray]
    history: History
    _summary: Summary
    _store: Store
    _path_numbers: np.ndarray
    shape: tuple[int, ...] = field(metadata={"static": True})
    _paths: tuple[str, ...] = field(metadata={"static": True})
    _cost_axes: tuple[str, ...] = field(metadata={"static": True})
    start_axes: tuple[str, ...] = field(metadata={"static": True})
    _names: tuple[str, ...] = field(metadata={"static": True})  # JAX sorts a dict's keys

    @property
    def cost(self) -> np.ndarray:
        return self._summary.cost

    @property
    def status(self) -> np.ndarray:
        """Integers: `runs.status == Status.DIVERGED` is a mask."""
        return self._summary.status

    @property
    def steps(self) -> np.ndarray:
        return self._summary.steps

    @property
    def score(self) -> np.ndarray | None:
        return self._summary.score

    @property
    def healthy(self) -> np.ndarray:
        """A mask of the lanes that converged or completed."""
        return healthy(self.status)

    @property
    def path(self) -> str:
        """Which code ran. If groups of lanes differ, their paths are joined by "+"."""
        return "+".join(self._paths)

    @property
    def params(self) -> Any:
        if self._store.points[0][0] is None:
            raise ValueError('This sweep kept no parameters: run it with keep="all".')
        params = parts.gathered(self._store)
        if params is None:
            raise ValueError("The lanes' parameters differ in shape: read each as runs[i].params.")
        return params

    @property
    def best(self) -> Fit:
        """The healthy lane with the lowest score, from the setting with the lowest mean score."""
        if self.score is None and self._cost_axes:
            raise ranking.incomparable(self._cost_axes)
        values, setting = self._values, ranking.setting_numbers(self.settings)
        sound = self.healthy & np.isfinite(values)
        if not sound.any():
            raise ConvergenceError(
                f"No lane is healthy, with a finite score: {self._counts()}. Widen the grid, or "
                "run one setting through minimize to see the cause.",
                self,
            )
        tally = ranking.tally(setting, values, sound)
        winner = tally.order()[0]

        def mean(column: np.ndarray) -> np.ndarray:
            return ranking.tally(setting, column, sound).mean

        if self.score is None and (self.status[sound] == Status.CONVERGED).all():
            tied = tally.mean - mean(self._summary.slack) <= tally.mean[winner]
            tied &= tally.failures / tally.seeds == (tally.failures / tally.seeds)[winner]
            winner = np.lexsort((mean(self._summary.distance), mean(self.steps), ~tied))[0]
        lanes = np.flatnonzero(sound & (setting == winner))
        return self[lanes[np.argmin(values[lanes])]]

    @property
    def _values(self) -> np.ndarray:
        return self.cost if self.score is None else self.score

    def __len__(self) -> int:
        return len(self.status)

    def __iter__(self) -> Iterator[Fit]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, lane: Any) -> Fit:
        if not -len(self) <= operator.index(lane) < len(self):
            raise IndexError(f"There is no lane {lane}: the sweep has {len(self)}.")
        one = jax.tree.map(lambda column: column[lane], self._summary)
        point, row = self._store.points[self._store.stack[lane]], self._store.row[lane]
        params, state, past = jax.tree.map(lambda leaf: leaf[row], point)
        params, state = jax.device_put((params, state))
        settings = {} if np.isnan(one.rate) else {"learning_rate": float(one.rate)}
        swept = {name: plain(self.settings[name][lane]) for name in self._names}
        settings |= {n: v for n, v in swept.items() if n not in settings or isinstance(v, float)}
        history = self.history.of_lanes(lane)
        own = (history.step == one.steps) | ~np.isnan(history.cost)
        return Fit(
            params,
            one.cost,
            Status(one.status),
            int(one.steps),
            history.at(own),
            settings,
            one.score,
            plain(one.best_step),
            state,
            int(one.seed),
            self._paths[self._path_numbers[lane]],
            tuple(name for name in self._names if _on_edge(name, self.settings[name], lane)),
            past,
        )

    @property
    def kinds(self) -> np.ndarray:
        """A number for each lane, shared by those with the same shapes and the same path."""
        return self._store.stack * len(self._paths) + self._path_numbers

    def past(self, name: str) -> np.ndarray:
        """Each lane's scalar of that name in its past, or zero."""
        column = np.zeros(len(self), int)
        for i, (_, _, past) in enumerate(self._store.points):
            column[self._store.stack == i] = past.get(name, 0)
        return column

    def part(self, lanes: np.ndarray) -> Part:
        """Some lanes of one kind, as the piece that they came from."""
        point, rows = self._store.points[self._store.stack[lanes[0]]], self._store.row[lanes]
        summary = jax.tree.map(lambda column: column[lanes], self._summary)
        point = jax.tree.map(lambda leaf: leaf[rows], point)
        path = self._paths[self._path_numbers[lanes[0]]]
        return Part(lanes, summary, self.history.of_lanes(lanes), point, path)

    def steps_to(self, target: float, name: str = "error") -> np.ndarray:
        """Each lane's steps until the recorded metric `name` fell to `target`, or infinity."""
        return self.history.steps_to(target, name)

    def to_grid(self, values: Any) -> Any:
        """Any array or pytree with a lane axis, with the grid's axes in its place."""
        return jax.tree.map(lambda leaf: leaf.reshape(self.shape + leaf.shape[1:]), values)

    def table(self, backend: str | None = None) -> Any:
        """A data frame with a row for each lane: its settings, status, steps, cost and score.

        `backend` is "pandas", "polars" or "pyarrow": by default the first that is installed.
        """
        return frame(self.columns(), backend)

    def columns(self) -> dict[str, np.ndarray]:
        """The table as a dict of arrays."""
        names = np.array([status.name for status in Status])[self.status]
        outcomes = {"status": names, "steps": self.steps, "cost": self.cost, "score": self.score}
        return self._beside_settings(slice(None), outcomes)

    def summary(self, backend: str | None = None) -> Any:
        """A data frame with a row for each setting, best first, over its seeds.

        `mean` and `std` are of the healthy lanes' score, or else their cost. `failures` counts
        the other lanes, pruned ones included.
        """
        setting = ranking.setting_numbers(self.settings)
        tally = ranking.tally(setting, self._values, self.healthy)
        order, firsts = tally.order(), np.unique(setting, return_index=True)[1]
        outcomes = dict(zip(("mean", "std", "failures", "seeds"), tally, strict=True))
        outcomes = {name: column[order] for name, column in outcomes.items()}
        return frame(self._beside_settings(firsts[order], outcomes, without="seed"), backend)

    def history_table(self, backend: str | None = None) -> Any:
        """A data frame with a row for each lane and step: its settings, cost and scalar metrics."""
        columns = self.history.columns()
        kept = ~np.isnan(columns["cost"])
        columns = {name: column[kept] for name, column in columns.items()}
        return frame(self._beside_settings(columns["lane"], columns), backend)

    def _beside_settings(self, lanes: Any, outcomes: dict[str, Any], without: str = "") -> Any:
        outcomes = {name: column for name, column in outcomes.items() if column is not None}
        names = [name for name in self._names if name != without]
        labels = {name: _labels(name, self.settings[name])[lanes] for name in names}
        settings = {f"{n}_setting" if n in outcomes else n: labels[n] for n in names}
        return settings | outcomes

    def _counts(self) -> str:
        counts = np.bincount(self.status, minlength=len(Status))
        return ", ".join(f"{n:,} {s.name}" for s, n in zip(Status, counts, strict=True) if n)

    def __repr__(self) -> str:
        axes = ", ".join(self._names)
        return f"Sweep({len(self):,} lanes over {axes}: {self._counts()}, path={self.path!r})"

    def _repr_html_(self) -> str:
        return html_table(repr(self), {"lane": range(len(self))} | self.columns())


def assemble(
    pieces: Sequence[Part], grid: Grid, cost_axes: tuple[str, ...], start_axes: tuple[str, ...]
) -> Sweep:
    lanes = np.sort(np.concatenate([piece.lanes for piece in pieces]))
    if len(lanes) < grid.lanes:  # interrupted before some had begun
        grid = Grid({name: column[lanes] for name, column in grid.settings.items()}, lanes.shape)
        pieces = [piece._replace(lanes=np.searchsorted(lanes, piece.lanes)) for piece in pieces]
    paths, numbers = (
        tuple(dict.fromkeys(piece.path for piece in pieces)),
        np.zeros(len(lanes), "i1"),
    )
    for piece in pieces:
        numbers[piece.lanes] = paths.index(piece.path)
    arrays = (
        grid.settings,
        parts.history(pieces),
        parts.summary(pieces),
        parts.store(pieces),
        numbers,
    )
    for leaf in jax.tree.leaves(arrays):
        leaf.flags.writeable = False
    return Sweep(*arrays, grid.shape, paths, cost_axes, start_axes, tuple(grid.settings))


def _on_edge(name: str, column: np.ndarray, lane: int) -> bool:
    if name == "seed" or column.dtype.kind not in "iuf":
        return False
    low, high = column.min(), column.max()
    return bool(low < high and column[lane] in (low, high))


def _labels(axis: str, column: np.ndarray) -> np.ndarray:
    """Values that a data frame can hold: a function by its name, and other objects as text.

    A ready optimizer has nothing readable, so it goes by its place among the axis's values.
    """
    if column.dtype != object:
        return column
    return np.array(
        [
            f"{axis}[{place}]" if is_ready(value) else str(getattr(value, "__name__", value))
            for place, value in zip(classes([column], len(column)), column, strict=True)
        ]
    )
