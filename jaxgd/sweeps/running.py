"""Runs a sweep's groups piece by piece, with or without pruning, as a job that can be resumed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.descent.checkpoints.folder import Record
from jaxgd.descent.checkpoints.identity import Identity, identify
from jaxgd.descent.fastpaths.fusion import fused
from jaxgd.descent.planning.call import Call
from jaxgd.descent.results import history_of
from jaxgd.descent.runtime.devices import Layout, layout_of_lanes
from jaxgd.descent.runtime.driver import Driver
from jaxgd.descent.runtime.progress import Report
from jaxgd.descent.status import Status
from jaxgd.descent.verdicts.diagnosis import voice_guards
from jaxgd.sweeps import ranking, resuming, stored
from jaxgd.sweeps.cohort import Cohort
from jaxgd.sweeps.groups import Group
from jaxgd.sweeps.parts import Part, Summary
from jaxgd.sweeps.pieces import cut, piece_size
from jaxgd.sweeps.results import Sweep
from jaxgd.sweeps.stored import Frame

RUNGS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
"""The shares of the run after which pruning drops the worse half of the settings."""


class Piece(NamedTuple):
    group: int
    rows: np.ndarray  # of the group's lanes; padding repeats the last


class Runner:
    """Holds the work so far, so that Ctrl-C loses none of it."""

    def __init__(
        self,
        call: Call,
        groups: Sequence[Group],
        frame: Frame,
        start: Any,
        keep_params: bool,
        devices: Sequence[Any] | None,
        report: Report,
    ) -> None:
        self.call, self.frame, self.start = call, frame, start
        self.keep_params, self.report = keep_params, report
        most = max((len(group.lanes) for group in groups), default=1)
        inputs = [(group.plan.task, group.plan.start) for group in groups]
        self.layouts = [layout_of_lanes(own, most, devices) for own in inputs]
        halved: dict[int, Any] = {}
        self.groups = [
            group._replace(plan=fused(group.call, group.plan, layout, halved))
            for group, layout in zip(groups, self.layouts, strict=True)
        ]
        self.copies: dict[tuple[int, Layout], Any] = {}
        self.parts: list[Part] = []  # the lanes that have ended
        if isinstance(start, Sweep):
            self.parts = resuming.left_alone(groups, start, keep_params)
        self.pieces: list[Piece] = []  # the others
        self.cohorts: dict[int, Cohort] = {}  # those of the pieces that are under way
        self.rung = 0

    def identity(self) -> Identity:
        grid = stored.of_settings(self.frame.grid.settings), self.frame.grid.shape
        # Lanes that a continued sweep leaves alone are in no group, so its costs stand for them.
        earlier = self.start.cost if isinstance(self.start, Sweep) else None
        about = {"grid": grid, "prune": self.call.pauses, "keep": self.keep_params}
        runs = [(group.call, group.plan) for group in self.groups]
        return identify(runs, self.call, function="sweep", earlier_sweep=earlier, **about)

    def run(self, pause: Callable[[], None]) -> None:
        self.pause, taken = pause, self._taken()
        for i, group in enumerate(self.groups):
            left = np.flatnonzero(~taken[group.lanes])
            self.pieces += [Piece(i, rows) for rows in cut(left, self.sizes[i])]
        self.done = np.zeros(len(self.pieces))  # the share of each piece
        if self.call.pauses and self.pieces:
            self._halve(ranking.setting_numbers(self.frame.grid.settings))
        for i in range(len(self.pieces)):
            self._advance(i, 1)
            self.parts.append(self._part(i))
            del self.cohorts[i]

    def work(self, evaluate: bool = True) -> list[Part]:
        """Pieces that are under way end where they are, and those not begun are left out."""
        ended = self._lanes_in(self.parts)
        going = [i for i in self.cohorts if not ended[self._lanes(i)[0]]]
        return [*self.parts, *(self._part(i, halt=True, evaluate=evaluate) for i in going)]

    def stored(self, work: list[Part]) -> Record:
        return {"sweep": stored.of_sweep(work, self.frame)}

    def progress(self, final: list[Part] | None) -> Any:
        going = [{**self.pieces[i]._asdict(), **c.saved()} for i, c in self.cohorts.items()]
        return {"rung": self.rung, "pieces": going}

    def resume(self, record: Record) -> None:
        result, progress = record["result"], record["progress"]
        self.rung = progress["rung"]
        for i, saved in enumerate(progress["pieces"]):
            self.pieces.append(Piece(saved["group"], saved["rows"]))
            self.cohorts[i] = self._cohort(i, saved)
        taken = self._taken()
        for part in result["sweep"]["parts"]:
            if not taken[lane := part["lanes"][0]]:
                plan = next(group.plan for group in self.groups if lane in group.lanes)
                like = plan.start.like, plan.task.optimizer.init.result
                self.parts.append(stored.as_part(part, like))

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The lanes in a piece of each group."""
        return [*map(piece_size, (group.plan for group in self.groups), self.layouts)]

    def _lanes(self, i: int) -> np.ndarray:
        group, rows = self.pieces[i]
        return self.groups[group].lanes[rows]

    def _lanes_in(self, parts: Sequence[Part]) -> np.ndarray:
        mask = np.zeros(self.frame.grid.lanes, bool)
        for part in parts:
            mask[part.lanes] = True
        return mask

    def _taken(self) -> np.ndarray:
        """A mask of the lanes that have ended or are under way."""
        mask = self._lanes_in(self.parts)
        for i in self.cohorts:
            mask[self._lanes(i)] = True
        return mask

    def _halve(self, setting: np.ndarray) -> None:
        """Successive halving, of whole settings: `setting` numbers each lane's."""
        entrants = np.unique(setting[np.concatenate([group.lanes for group in self.groups])]).size
        while self.rung < len(RUNGS):
            values, sound = np.zeros(len(setting)), np.zeros(len(setting), bool)
            for i in range(len(self.pieces)):
                lanes = self._lanes(i)
                values[lanes], sound[lanes] = self._advance(i, RUNGS[self.rung]).standings()
                if len(self.pieces) > 1:
                    self.cohorts[i].offload()
            self.rung += 1
            alive = math.ceil(entrants / 2**self.rung)
            losers = ~np.isin(setting, ranking.tally(setting, values, sound).order()[:alive])
            for i, cohort in self.cohorts.items():
                cohort.prune(losers[self._lanes(i)])

    def _advance(self, i: int, share: float) -> Cohort:
        if i not in self.cohorts:
            self.cohorts[i] = self._cohort(i)
        cohort = self.cohorts[i]
        cohort.run(cohort.plan.step_at(share), functools.partial(self._report, i))
        return cohort

    def _cohort(self, i: int, saved: Record | None = None) -> Cohort:
        group, rows = self.pieces[i]
        plan, layout = self.groups[group].plan, self.layouts[group]

        def copy(leaf: Any) -> Any:  # groups share their data, and a device needs them only once
            if (id(leaf), layout) not in self.copies:
                self.copies[id(leaf), layout] = layout.keep(leaf)
            return self.copies[id(leaf), layout]

        task = layout.keep(plan.task) if layout.mesh is None else jax.tree.map(copy, plan.task)
        return Cohort(plan, Driver(task, layout), rows, self.sizes[group], saved)

    def _report(self, i: int, share: float) -> None:
        self.done[i] = share
        self.report(self.done.mean(), f"piece {i + 1} of {len(self.done)}" * (len(self.done) > 1))
        self.pause()

    def _part(self, i: int, halt: bool = False, evaluate: bool = True) -> Part:
        group, rows = self.pieces[i]
        (lanes, call, plan), real = self.groups[group], len(np.unique(rows))
        padded = self.cohorts[i].conclude(halt, evaluate)
        outcome, columns = jax.tree.map(lambda leaf: leaf[:real], padded)
        suspect = (outcome.status == Status.NON_FINITE) & plan.may_be_bad_input(outcome.steps)
        if suspect.any():
            voice_guards(call, plan, int(rows[suspect.argmax()]))
        marks = plan.marks[plan.marks <= outcome.steps.max()]
        history = history_of(marks, columns, outcome.final, outcome.steps, plan.first_step)
        summary = Summary(
            outcome.cost,
            outcome.score,
            outcome.status,
            outcome.steps,
            outcome.best_step,
            outcome.settings.get("learning_rate", np.full(real, np.nan)),
            outcome.settings["seed"],
            outcome.slack,
            outcome.distance,
        )
        point = outcome.params, outcome.state, plan.kept_past(outcome.past)
        point = point if self.keep_params else (None, None, {})
        part = Part(lanes[rows[:real]], summary, history, point, plan.reported_path)
        return resuming.with_earlier(part, self.start)
