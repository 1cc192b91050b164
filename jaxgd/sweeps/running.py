"""Runs a sweep's groups piece by piece, with or without pruning."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.descent.diagnosis import voice_guards
from jaxgd.descent.progress import Report
from jaxgd.descent.results import history_of
from jaxgd.descent.status import RUNNING, Status, healthy
from jaxgd.sweeps import ranking
from jaxgd.sweeps.cohort import Cohort, pieces
from jaxgd.sweeps.groups import Group
from jaxgd.sweeps.parts import Part, Summary

RUNGS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
"""The shares of the run after which pruning drops the worse half of the settings."""


class Piece(NamedTuple):
    group: Group
    rows: np.ndarray  # of the group's lanes; padding repeats the last

    @property
    def lanes(self) -> np.ndarray:
        return self.group.lanes[self.rows]


class Runner:
    """Holds the work so far, so that Ctrl-C loses none of it."""

    def __init__(self, groups: Sequence[Group], keep_params: bool, report: Report) -> None:
        self.pieces = [Piece(group, rows) for group in groups for rows in pieces(group.plan)]
        self.keep_params, self.report = keep_params, report
        self.cohorts: dict[int, Cohort] = {}
        self.parts: dict[int, Part] = {}
        self.done = np.zeros(len(self.pieces))  # the share of each piece

    def run(self) -> None:
        for i in range(len(self.pieces)):
            self._advance(i, 1)
            self._close(i)

    def halve(self, setting: np.ndarray) -> None:
        """Successive halving, of whole settings: `setting` numbers each lane's."""
        alive = np.unique(setting[np.concatenate([piece.lanes for piece in self.pieces])]).size
        for share in RUNGS:
            values, sound = np.zeros(len(setting)), np.zeros(len(setting), bool)
            for i, piece in enumerate(self.pieces):
                outcome, _ = self._advance(i, share).conclude()
                values[piece.lanes] = outcome.cost if outcome.score is None else outcome.score
                sound[piece.lanes] = (outcome.status == RUNNING) | healthy(outcome.status)
                if len(self.pieces) > 1:
                    self.cohorts[i].offload()
            alive = math.ceil(alive / 2)
            losers = ~np.isin(setting, ranking.tally(setting, values, sound).order()[:alive])
            for i, piece in enumerate(self.pieces):
                self.cohorts[i].prune(losers[piece.lanes])

    def halt(self) -> None:
        """Ends the pieces that are under way where they are. Those not begun are left out."""
        for i in list(self.cohorts):
            self.cohorts[i].halt()
            self._close(i)

    def _advance(self, i: int, share: float) -> Cohort:
        group, rows = self.pieces[i]
        if i not in self.cohorts:
            self.cohorts[i] = Cohort(group.plan, rows)
        self.cohorts[i].run(group.plan.step_at(share), functools.partial(self._report, i))
        return self.cohorts[i]

    def _report(self, i: int, share: float) -> None:
        self.done[i] = share
        self.report(self.done.mean(), f"piece {i + 1} of {len(self.done)}" * (len(self.done) > 1))

    def _close(self, i: int) -> None:
        (lanes, call, plan), rows = self.pieces[i]
        real = len(np.unique(rows))
        outcome, columns = jax.tree.map(lambda leaf: leaf[:real], self.cohorts[i].conclude())
        unstarted = (outcome.status == Status.NON_FINITE) & (outcome.steps == plan.first_step)
        if unstarted.any():
            voice_guards(call, plan, int(rows[unstarted.argmax()]))
        marks = plan.marks[plan.marks <= outcome.steps.max()]
        history = history_of(marks, columns, outcome.steps, plan.first_step)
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
        point = (outcome.params, outcome.state) if self.keep_params else (None, None)
        self.parts[i] = Part(lanes[rows[:real]], summary, history, point, plan.path)
        del self.cohorts[i]
