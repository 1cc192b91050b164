"""One run, as a job that can be saved and resumed."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxgd.descent.checkpoints import records
from jaxgd.descent.checkpoints.folder import Record
from jaxgd.descent.checkpoints.identity import Identity, identify
from jaxgd.descent.planning.call import Call
from jaxgd.descent.planning.continuing import joined
from jaxgd.descent.planning.plan import Plan
from jaxgd.descent.results import Fit, history_of
from jaxgd.descent.runtime.devices import Layout
from jaxgd.descent.runtime.driver import Chunk, Driver
from jaxgd.descent.runtime.hosts import fetch
from jaxgd.descent.runtime.progress import Report
from jaxgd.descent.status import Status, healthy
from jaxgd.descent.stepping.outcome import Outcome


class Single:
    def __init__(self, call: Call, plan: Plan, start: Any, layout: Layout, report: Report) -> None:
        self.call, self.plan, self.start, self.report = call, plan, start, report
        self.driver = Driver(layout.keep(plan.task), layout)
        self.chunk: Chunk | None = None
        self.recalled: Fit | None = None  # a stored run that has ended

    def identity(self) -> Identity:
        return identify([(self.call, self.plan)], self.call, function="minimize")

    def run(self, pause: Callable[[], None]) -> None:
        first, last = self.plan.first_step, self.plan.last_step
        for (chunk,) in self.driver.rounds([self._current()], last, [0]):
            self.chunk = chunk
            self.report((chunk.step - first) / max(1, last - first), f"step {chunk.step:,}")
            pause()

    def outcome(self, evaluate: bool = True) -> tuple[Outcome, dict[str, Any]]:
        return self.driver.finish_alone(
            self.driver.halted(self._current()), evaluate, self.plan.end
        )

    def work(self, evaluate: bool = True) -> Fit:
        return self.recalled or joined(
            self.start, fit_of(self.call, self.plan, *self.outcome(evaluate))
        )

    def stored(self, work: Fit) -> Record:
        return {"fit": records.of_fit(work)}

    def progress(self, final: Fit | None) -> Any:
        """A run that has failed keeps its state, from which the failure is explained."""
        if final is not None and healthy(final.status):
            return None
        return records.of_loop(fetch(self._current().state))

    def resume(self, record: Record) -> None:
        plan = self.plan
        if record["progress"] is not None:
            blank = self.driver.blank(plan.start, plan.settings, plan.place)
            self.chunk = Chunk.of(records.as_loop(record["progress"], blank))
        if record["finished"]:
            like = plan.start.like, plan.task.optimizer.init.result
            self.recalled = records.as_fit(record["result"]["fit"], like)

    def _current(self) -> Chunk:
        if self.chunk is None:
            self.chunk = self.driver.begin(self.plan.start, self.plan.settings, self.plan.place)
        return self.chunk


def fit_of(call: Call, plan: Plan, outcome: Outcome, columns: Mapping[str, Any]) -> Fit:
    small = outcome.status, outcome.steps, outcome.best_step, outcome.settings
    marks, final, past = plan.marks[plan.marks <= plan.last_step], outcome.final, outcome.past
    if not plan.traced:
        small, columns, final, past = jax.device_get((small, columns, final, past))
        small = jax.tree.map(lambda leaf: leaf.item(), small)
        marks = marks[marks <= small[1]]
    status, steps, best_step, settings = small
    shown = {name: settings[name] for name in ("learning_rate",) if name in settings}
    return Fit(
        outcome.params,
        outcome.cost,
        status if plan.traced else Status(status),
        steps,
        history_of(marks, columns, final, steps, plan.first_step),
        {**call.inherited, **shown},
        outcome.score,
        best_step,
        outcome.state,
        settings["seed"],
        plan.reported_path,
        past=plan.kept_past(past),
    )
