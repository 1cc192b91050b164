"""What `sweep` returns."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import jax
import numpy as np

from jaxgd.core.display import frame, html_table
from jaxgd.core.keys import bits_as_keys
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.vectors import take
from jaxgd.loop.ending.outcome import LARGE_FIELDS, Outcome
from jaxgd.problem.settings import selection
from jaxgd.problem.settings.grid import Grid, classes, is_absent, members, plain
from jaxgd.problem.settings.labels import hashable, table_labels
from jaxgd.results import ranking
from jaxgd.results.fit import ConvergenceError, Fit, fit_of
from jaxgd.results.history import History
from jaxgd.results.parts import Part, merged_history, stacked, stacks, structure
from jaxgd.verdicts.status import Status, healthy

_ARRAYS = "settings", "history", "_outcomes", "stack", "_row"


@pytree
class Sweep:
    """Many runs. Its arrays are NumPy's, with one lane for each setting on the leading axis.

    `runs[i]` is a lane as a `Fit`. A slice, a mask or a list of lanes gives a `Sweep`, as
    `runs + more` does. Pass the whole as the start of `sweep` to continue it.

    Attributes:
        settings: For each axis, its value in each lane.
        history: The cost and the metrics, shape (lanes, steps kept).
        shape: The grid's. A list of exact points counts as one axis.
        start_axes: The axes that went to the start function.
    """

    settings: dict[str, np.ndarray]
    history: History
    _outcomes: tuple[Outcome, ...]  # stacked wherever their shapes, paths and solvers agree
    stack: np.ndarray  # for each lane: which of them
    _row: np.ndarray  # and where in it
    shape: tuple[int, ...] = static()
    _paths: tuple[str, ...] = static()
    _solvers: tuple[str, ...] = static()
    _cost_axes: tuple[str, ...] = static()
    start_axes: tuple[str, ...] = static()
    _each_axes: tuple[str, ...] = static()
    _names: tuple[str, ...] = static()  # JAX sorts a dict's keys
    is_selection: bool = static(default=False)  # it is internal, as is the next
    # For an axis that was searched: the values at and beyond which a lane is on its edge.
    edge_limits: tuple[tuple[str, float, float], ...] = static(default=())

    @property
    def grid(self) -> Grid:
        """It is internal."""
        return Grid(self.settings, self.shape, self._cost_axes, self.start_axes, self._each_axes)

    @functools.cached_property
    def cost(self) -> np.ndarray:
        return self.column(lambda outcome: outcome.cost)

    @functools.cached_property
    def status(self) -> np.ndarray:
        """Integers: `runs.status == Status.DIVERGED` is a mask."""
        return self.column(lambda outcome: outcome.status)

    @functools.cached_property
    def steps(self) -> np.ndarray:
        return self.column(lambda outcome: outcome.steps)

    @functools.cached_property
    def score(self) -> np.ndarray | None:
        return self.column(lambda outcome: outcome.score)

    @property
    def healthy(self) -> np.ndarray:
        """A mask of the lanes that converged or completed."""
        return healthy(self.status)

    @property
    def path(self) -> str:
        """Which code ran. If groups of lanes differ, their paths are joined by "+"."""
        return "+".join(dict.fromkeys(self._paths))

    @property
    def solver(self) -> str:
        """As `Fit.solver`. If groups of lanes differ, their solvers are joined by "+"."""
        return "+".join(dict.fromkeys(self._solvers))

    @property
    def params(self) -> Any:
        return self._stacked("params", "parameters")

    @property
    def model_state(self) -> Any:
        return bits_as_keys(self._stacked("model_state", "model states"))

    def _stacked(self, name: str, noun: str) -> Any:
        if any(outcome.params is None for outcome in self._outcomes):
            raise ValueError(f'This sweep kept no {noun}: run it with keep="all".')
        if len({structure(getattr(outcome, name)) for outcome in self._outcomes}) > 1:
            raise ValueError(f"The lanes' {noun} differ in shape: read each as runs[i].{name}.")
        return self.column(operator.attrgetter(name))

    @property
    def best(self) -> Fit:
        """The healthy lane with the lowest score, from the setting with the lowest mean score."""
        if self.score is None and (varied := self.grid.varied_cost_axes):
            raise ranking.incomparable(varied)
        values, setting = self.ranked_by, ranking.setting_numbers(self.grid)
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
            slack, distance = self.column(lambda outcome: (outcome.slack, outcome.distance))
            tied = tally.mean - mean(slack) <= tally.mean[winner]
            tied &= tally.failures / tally.seeds == (tally.failures / tally.seeds)[winner]
            winner = np.lexsort((mean(distance), mean(self.steps), ~tied))[0]
        lanes = np.flatnonzero(sound & (setting == winner))
        return self._lane(lanes[np.argmin(values[lanes])])

    @property
    def ranked_by(self) -> np.ndarray:
        """The score, or else the cost. It is internal."""
        return self.cost if self.score is None else self.score

    def __len__(self) -> int:
        return len(self.stack)

    def __iter__(self) -> Iterator[Fit]:
        return map(self._lane, range(len(self)))

    def where(self, **settings: Any) -> "Sweep":
        """The lanes that have these values of the axes. A list stands for any of its values."""
        return self[selection.matching(self.grid, settings)]

    def best_by(self, *axes: str) -> dict[Any, Fit]:
        """`best` for each value of an axis, or each tuple of values, that has a healthy lane."""
        columns = [selection.column_named(self.grid, name) for name in axes]
        if not axes:
            raise TypeError(f"best_by takes the name of an axis: one of {list(self._names)}.")
        found = {}
        for lanes in members(classes(columns, len(self))):
            if (self.healthy[lanes] & np.isfinite(self.ranked_by[lanes])).any():
                values = tuple(hashable(column[lanes[0]]) for column in columns)
                found[values if len(axes) > 1 else values[0]] = self[lanes].best
        return found

    def __add__(self, other: Any) -> "Sweep":
        if not isinstance(other, Sweep):
            return NotImplemented
        if (self.score is None) != (other.score is None):
            raise ValueError("Only one of the sweeps has a score: run both with the same score=.")
        later = [part._replace(lanes=part.lanes + len(self)) for part in other._parts()]
        grid = selection.joined([self._grid_beside(other), other._grid_beside(self)])
        both: Any = result_of([*self._parts(), *later], grid) if grid.lanes else self
        return dataclasses.replace(both, is_selection=self.is_selection or other.is_selection)

    def _grid_beside(self, other: "Sweep") -> Grid:
        """With its one seed or learning rate as an axis, if the `other` has another."""

        def implied(runs: Sweep) -> dict[str, np.ndarray]:
            rate = runs.column(lambda own: own.settings.get("learning_rate", own.steps * np.nan))
            rate = rate.astype(str).astype(float)  # as it was written, if that was in 32 bits
            return {"seed": runs.column(lambda own: own.seed).astype(int), "learning_rate": rate}

        own, theirs = implied(self), implied(other)
        differs = (n for n in own if n in other.settings or len(np.union1d(own[n], theirs[n])) > 1)
        missing = {name: own[name] for name in differs if name not in self.settings}
        return self.grid._replace(settings={n: self.settings[n] for n in self._names} | missing)

    def _parts(self) -> list[Part]:
        return [self.part(np.flatnonzero(self.stack == i)) for i in np.unique(self.stack)]

    @overload
    def __getitem__(self, lane: int | np.integer) -> Fit: ...
    @overload
    def __getitem__(self, lane: slice | Sequence[Any] | np.ndarray) -> "Sweep": ...
    def __getitem__(self, lane: Any) -> "Fit | Sweep":
        is_many = isinstance(lane, slice) or np.ndim(lane) > 0
        return self._selection(lane) if is_many else self._lane(lane)

    def _selection(self, index: Any) -> "Sweep":
        if not isinstance(index, slice):
            index = np.asarray(index) if len(index) else slice(0)
        if (lanes := np.arange(len(self))[index]).ndim != 1:
            raise IndexError(f"A mask or a list of lanes has one axis, and this has {lanes.ndim}.")
        used, stack = np.unique(self.stack[lanes], return_inverse=True)
        outcomes, row = [], np.zeros(len(lanes), np.int32)
        for i, old in enumerate(used := used if len(lanes) else [0]):
            outcomes.append(take(self._outcomes[old], self._row[lanes[stack == i]]))
            row[stack == i] = np.arange((stack == i).sum())
        grid = selection.selected(self.grid, lanes)
        arrays = grid.settings, self.history.of_lanes(lanes), tuple(outcomes), stack, row
        names = {n: tuple(getattr(self, n)[i] for i in used) for n in ("_paths", "_solvers")}
        fields: Any = dict(zip(_ARRAYS, _frozen(arrays), strict=True)) | names
        return dataclasses.replace(self, **fields, shape=grid.shape, is_selection=True)

    def _lane(self, lane: Any) -> Fit:
        if not -len(self) <= operator.index(lane) < len(self):
            raise IndexError(f"There is no lane {lane}: the sweep has {len(self)}.")
        one = take(self._outcomes[self.stack[lane]], self._row[lane])
        large = jax.device_put({name: getattr(one, name) for name in LARGE_FIELDS})
        axes = {name: plain(self.settings[name][lane]) for name in self._names}
        axes = {name: value for name, value in axes.items() if not is_absent(value)}
        ordered = (name for name in axes if name not in ("seed", *self._each_axes))
        edges = tuple(name for name in ordered if self._on_edge(name, lane))
        history = self.history.of_lanes(lane)
        history = history.at((history.step == one.steps) | ~np.isnan(history.cost))
        one = dataclasses.replace(one, **large)
        stack = self.stack[lane]
        return fit_of(one, axes, history, self._paths[stack], self._solvers[stack], edges)

    def _on_edge(self, name: str, lane: int) -> bool:
        if (column := self.settings[name]).dtype.kind not in "iuf":
            return False
        own = [limits[1:] for limits in self.edge_limits if limits[0] == name]
        low, high = own[0] if own else (np.nanmin(column), np.nanmax(column))
        return bool(low < high and not low < column[lane] < high)

    def column(self, read: Callable[[Outcome], Any]) -> Any:
        """What `read` takes from an outcome, for every lane. It is internal."""
        lanes = [np.flatnonzero(self.stack == i) for i in range(len(self._outcomes))]
        return _frozen(stacked([*map(read, self._outcomes)], lanes))

    def part(self, lanes: np.ndarray) -> Part:
        """Some lanes of one stack. It is internal."""
        outcome = take(self._outcomes[stack := self.stack[lanes[0]]], self._row[lanes])
        history = self.history.of_lanes(lanes)
        return Part(lanes, outcome, history, self._paths[stack], self._solvers[stack])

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
        """A data frame with a row for each setting, best first, over its seeds and `each` data.

        `mean` and `std` are of the healthy lanes' score, or else their cost. `failures` counts
        the other lanes, pruned ones included.
        """
        setting = ranking.setting_numbers(self.grid)
        tally = ranking.tally(setting, self.ranked_by, self.healthy)
        order, firsts = tally.order(), np.unique(setting, return_index=True)[1]
        outcomes = dict(zip(("mean", "std", "failures", "seeds"), tally, strict=True))
        outcomes = {name: column[order] for name, column in outcomes.items()}
        return frame(self._beside_settings(firsts[order], outcomes, self.grid.averaged), backend)

    def history_table(self, backend: str | None = None) -> Any:
        """A data frame with a row for each lane and step: its settings, cost and scalar metrics."""
        columns = self.history.columns()
        kept = ~np.isnan(columns["cost"])
        columns = {name: column[kept] for name, column in columns.items()}
        return frame(self._beside_settings(columns["lane"], columns), backend)

    def _beside_settings(self, lanes: Any, outcomes: dict[str, Any], without: Any = ()) -> Any:
        outcomes = {name: column for name, column in outcomes.items() if column is not None}
        names = [name for name in self._names if name not in without]
        labels = {name: table_labels(name, self.settings[name])[lanes] for name in names}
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


def result_of(parts: Sequence[Part], grid: Grid) -> Fit | Sweep:
    """A grid of no dimensions is that of `minimize`."""
    if not grid.shape:
        _, outcome, history, *names = parts[0]
        arrays = {name: getattr(outcome, name) for name in (*LARGE_FIELDS, "cost", "score")}
        outcome = take(dataclasses.replace(outcome, **dict.fromkeys(arrays)), 0)
        on_device = isinstance(jax.tree.leaves(arrays["params"])[0], jax.Array)
        arrays = _only_lane(arrays) if on_device else jax.device_put(take(arrays, 0))
        outcome = dataclasses.replace(outcome, **arrays)
        axes = {name: plain(column[0]) for name, column in grid.settings.items()}
        return fit_of(outcome, axes, history.of_lanes(0), *names)
    lanes, settings, shape = np.sort(np.concatenate([p.lanes for p in parts])), *grid[:2]
    if len(lanes) < grid.lanes:  # interrupted before some had begun
        settings, shape = {name: column[lanes] for name, column in settings.items()}, lanes.shape
        parts = [part._replace(lanes=np.searchsorted(lanes, part.lanes)) for part in parts]
    (stack, row), outcomes, alike = np.zeros((2, len(lanes)), np.int32), [], stacks(parts)
    for i, some in enumerate(alike):
        own = np.sort(np.concatenate([part.lanes for part in some]))
        stack[own], row[own] = i, np.arange(len(own))
        outcomes.append(stacked([part.outcome for part in some], [part.lanes for part in some]))
    history = merged_history([part.history for part in parts], [part.lanes for part in parts])
    arrays = _frozen((settings, history, tuple(outcomes), stack, row))
    names = zip(*((some[0].path, some[0].solver) for some in alike), strict=True)
    about: Any = shape, *names, *grid[2:], tuple(settings)
    return Sweep(*arrays, *about)


_only_lane = jax.jit(lambda tree: take(tree, 0))  # in one call, on the device where it lies


def _frozen(tree: Any) -> Any:
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = False
    return tree
