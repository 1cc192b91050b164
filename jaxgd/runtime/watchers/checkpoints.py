"""Resumes a run from its folder, and saves it there."""

import contextlib
import dataclasses
from time import monotonic
from typing import Any

import jax
import optax

from jaxgd.checkpoint import format_1, records
from jaxgd.checkpoint.folder import Folder, Stored
from jaxgd.checkpoint.records import OR_CONTINUE, Record
from jaxgd.loop.schedule import Schedule
from jaxgd.loop.state import State, begin
from jaxgd.problem.call import Conventions
from jaxgd.runtime.hardware.processes import Processes, fetch
from jaxgd.runtime.lanes.executor import Batch
from jaxgd.runtime.lanes.pool import Pool
from jaxgd.runtime.run import Run
from jaxgd.runtime.watchers.identity import Identity, differences, identify

_DEFAULT_SECONDS, _DEFAULT_SHARE = 60.0, 0.01


@dataclasses.dataclass
class Checkpointer:
    """Every process takes the same branches here, or one would wait for another forever."""

    run: Run
    processes: Processes
    identity: Identity
    every: float | None
    conventions: Conventions
    due: float = 0.0

    def resume(self, path: Any, about: dict[str, Any], scope: contextlib.ExitStack) -> bool:
        """Locks the folder until `scope` ends. Says whether the run had finished."""
        self._schedule(0)
        stored = None
        with self.processes.jointly():
            folder = self.folder = Folder(path)
            if self.processes.leads:
                scope.enter_context(folder.locked())
                stored, faults = folder.newest()
                if stored:
                    self._check_identity(stored, about)
                folder.tidy(faults)
        with self.processes.jointly():
            stored = stored if self.processes.leads else folder.newest()[0]
        if not self.processes.agree(stored.checksum if stored else "0" * 64):
            raise RuntimeError(
                f"The processes see different checkpoints in {folder.path}: put the folder on a "
                "file system that all of them share."
            )
        if stored:
            _restore(self.run, stored.record)
        return bool(stored and stored.record["finished"])

    @property
    def is_due(self) -> bool:
        return monotonic() >= self.due

    def save(self, finished: bool) -> None:
        began, run = monotonic(), self.run
        record = {
            "versions": _versions(),
            "identity": self.identity,
            "conventions": self.conventions._asdict(),
            "finished": finished,
            # A pass over all the data can take a third of an epoch: too long for each save.
            "result": records.of_result(run.parts(evaluate=run.is_stopped), run.grid),
            "progress": {"rung": run.rung, "pools": [_of_pool(p) for p in run.pools if p.begun]},
            "has_callback": _has_callback(run),
        }
        with self.processes.jointly():
            if self.processes.leads:
                self.folder.save(record)
        self._schedule(monotonic() - began)

    def _schedule(self, saving: float) -> None:
        usual = max(_DEFAULT_SECONDS, saving / _DEFAULT_SHARE)
        self.due = monotonic() + (usual if self.every is None else self.every)

    def _check_identity(self, stored: Stored, about: dict[str, Any]) -> None:
        own = self.identity
        if stored.format == 1:
            own = identify(self.run.plans, about, format_1.functions)
        if not (names := differences(stored.record["identity"], own)):
            return
        old, new = stored.record["versions"], _versions()
        upgrades = ", ".join(f"{name} {old[name]}" for name in old if old[name] != new.get(name))
        hint = f" It was written with {upgrades}, which may trace the same code differently."
        raise ValueError(
            f"{self.folder.path} holds a run that differs from this call in its {', '.join(names)}."
            f"{hint * bool(upgrades)} Repeat that run's call, or give another folder. {OR_CONTINUE}"
        )


def _of_pool(pool: Pool) -> Record:
    live = [{"rows": b.rows, "state": records.of_state(fetch(b.state))} for b in pool.live]
    parked = pool.parked and records.of_state(State._make((pool.parked, None, None)))
    return {"group": pool.group, "rows": pool.rows, "live": live, "parked": parked}


def _restore(run: Run, record: Record) -> None:
    run.rung = record["progress"]["rung"]
    for saved in record["progress"]["pools"]:
        run.pools.append(pool := run.pool(saved["group"], saved["rows"]))
        blank = jax.eval_shape(begin, pool.executor.task, *pool.executor.beginning)
        live = [Batch.of(b["rows"], records.as_state(b["state"], blank)) for b in saved["live"]]
        if record["has_callback"] != _has_callback(run):
            live = [_with_stop(batch, pool.plan.task.schedule) for batch in live]
        bare = State._make((blank.lanes._replace(current=None), None, None))
        pool.restore(live, saved["parked"] and records.as_state(saved["parked"], bare).lanes)
    taken = run.taken()
    for part in record["result"]["parts"]:
        if not taken[lane := part["lanes"][0]]:
            plan = next(plan for plan in run.plans if lane in plan.lanes)
            likes = {"params": plan.start.like, "state": plan.task.solver.state_shapes}
            likes["model_state"] = plan.start.model_state_like
            run.ended.append(records.as_part(part, **likes))


def _has_callback(run: Run) -> bool:
    return any(plan.call.options.callback is not None for plan in run.plans)


def _with_stop(batch: Batch, schedule: Schedule) -> Batch:
    """With its next stop as this schedule has it. A callback adds stops, but no checks."""
    is_checked = batch.step in schedule.checks and batch.stop > batch.step
    clock = batch.state.clock._replace(stop=schedule.next_stop(batch.step - 1 + is_checked))
    return Batch.of(batch.rows, batch.state._replace(clock=clock))


def _versions() -> dict[str, str]:
    return {"jax": jax.__version__, "optax": optax.__version__}
