"""Drives the compiled loop from the host, in chunks short enough for progress and Ctrl-C."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxgd.descent.planning.starts import Start
from jaxgd.descent.runtime.devices import BY_LANE, WHOLE, Layout
from jaxgd.descent.runtime.hosts import fetch
from jaxgd.descent.runtime.threads import cores, side_by_side
from jaxgd.descent.status import HOPEFUL, RUNNING, Status
from jaxgd.descent.stepping import loop, turns
from jaxgd.descent.stepping.lanes import Lane
from jaxgd.descent.stepping.loop import State
from jaxgd.descent.stepping.outcome import Outcome, conclude, review
from jaxgd.descent.stepping.problem import Problem
from jaxgd.descent.stepping.task import Task

_CHUNK_SECONDS = 0.25
_FIRST_CHUNK_STEPS, _FIRST_CHUNK_OPERATIONS = 256, 10**9
# Every device keeps the same clock, so that lanes can move between devices after any chunk.
_STATE: Any = State._make((BY_LANE, BY_LANE, BY_LANE, WHOLE, WHOLE))


class Chunk(NamedTuple):
    """A state, and what the host knows of it."""

    state: State
    step: int
    stop: int  # the next step at which the loop looks at the lanes
    running: np.ndarray  # a mask over the lanes

    @classmethod
    def of(cls, state: State) -> "Chunk":
        status, step, stop = fetch((state.lanes.status, state.clock.step, state.clock.stop))
        return cls(state, int(step), int(stop), status == RUNNING)

    def is_due(self, until: int, fewest: int = 0) -> bool:
        return (self.step < until or self.step == self.stop) and self.running.sum() > fewest


@dataclass(frozen=True)
class Driver:
    task: Task  # on the layout's devices
    layout: Layout
    in_turns: bool = False  # a batch runs its lanes one after another
    # For a number of lanes, how many steps last filled a chunk. Fewer lanes are no slower.
    paces: dict[int, int] = dataclasses.field(default_factory=dict)

    def begin(self, start: Start, settings: Any, place: np.ndarray) -> Chunk:
        specs = WHOLE, BY_LANE if start.by_lane else WHOLE, BY_LANE, WHOLE
        state = self._call(loop.begin, specs, _STATE, start, settings, place)
        return Chunk(state, int(place[0]), int(place[0]), np.ones(len(settings["seed"]), bool))

    def blank(self, start: Start, settings: Any, place: np.ndarray) -> State:
        """The shapes of the state that `begin` gives."""
        return jax.eval_shape(loop.begin, self.task, start, settings, place)

    @functools.cached_property
    def threads(self) -> int:
        """How many batches can run at once. Code outside XLA may not be safe on two threads."""
        return cores() if self.layout.on_one_cpu and not self.task.calls_out else 1

    def rounds(
        self, chunks: Sequence[Chunk], until: int, fewest: Sequence[int]
    ) -> Iterator[list[Chunk]]:
        """Runs batches side by side to step `until`, a chunk at a time.

        It ends sooner at the first check that leaves a batch only its `fewest` lanes running.
        How long a chunk is depends on the clock on the wall. Nothing that is computed does.
        """
        threads = min(self.threads, len(chunks))
        lanes = sum(len(chunk.running) for chunk in chunks)
        known = [steps for many, steps in self.paces.items() if many >= lanes]
        length = max(known, default=self._cautious_length(lanes // self.layout.width, threads))
        with side_by_side(threads) as spread:
            while steps := [chunk.step for chunk in chunks if chunk.is_due(until)]:
                began, before = time.perf_counter(), min(steps)
                # A batch that pauses for a certificate goes on, rather than wait for the others.
                deadline = began + _CHUNK_SECONDS * (len(steps) > 1)
                run = functools.partial(self._chunk, min(until, before + length), deadline)
                chunks = list(spread(run, chunks, fewest))
                (seconds,) = self.layout.team.most(time.perf_counter() - began)
                taken = min((c.step for c in chunks if c.running.any()), default=before) - before
                # Halving at most keeps a chunk that compiles from shrinking the next.
                length = max(1, length // 2, int(taken / seconds * _CHUNK_SECONDS))
                self.paces[lanes] = length
                yield chunks
                if any(c.running.sum() <= few for c, few in zip(chunks, fewest, strict=True)):
                    return

    def _cautious_length(self, lanes: int, threads: int) -> int:
        reach = _FIRST_CHUNK_OPERATIONS * (threads if jax.default_backend() == "cpu" else 1000)
        return min(_FIRST_CHUNK_STEPS, max(1, reach // (lanes * self.task.operations)))

    def _chunk(self, goal: int, deadline: float, chunk: Chunk, fewest: int) -> Chunk:
        if self.layout.spread:  # only the host can count the running lanes, so it looks often
            checks = np.asarray(self.task.checks)
            soon = checks[checks >= chunk.stop][0] if fewest else 2 * chunk.step + 256
            goal = min(goal, int(soon))
        while chunk.is_due(goal, fewest):
            state = self._advance(self.task, chunk.state, goal, fewest)
            status, step, stop = fetch((state.lanes.status, state.clock.step, state.clock.stop))
            for probes in (False, True):
                if (status == HOPEFUL).any():
                    state = _settled(self.task, state, self.layout, probes)
                    status = np.asarray(state.lanes.status)
            chunk = Chunk(state, int(step), int(stop), status == RUNNING)
            if time.perf_counter() >= deadline:
                break
        return chunk

    def halted(self, chunk: Chunk) -> State:
        """Ends the lanes that are still running where they are, as if their budget had run out."""
        if not chunk.running.any():
            return chunk.state
        state, step = chunk.state, np.int32(chunk.step)
        checks = np.full(len(self.task.checks), step)
        here = dataclasses.replace(self.task, checks=self.layout.put(checks))
        state = state._replace(clock=state.clock._replace(stop=step))
        state = self._advance(here, state, chunk.step, 0)
        status = fetch(state.lanes.status)
        status = np.where(status < 0, np.int32(Status.MAX_STEPS), status)
        return state.with_status(status)

    def finish(self, lanes: Lane, evaluate: bool, place: np.ndarray) -> Outcome:
        """`place` is that of the last step."""
        outcome = _bound(conclude, evaluate=evaluate, singly=self.in_turns)
        outcome = fetch(self._call(outcome, (WHOLE, BY_LANE), BY_LANE, lanes))
        if not outcome.suspect.any():
            return outcome
        return outcome.diverging(self._review(lanes, outcome.suspect, place), np)

    def finish_alone(self, state: State, evaluate: bool, place: np.ndarray) -> tuple[Outcome, Any]:
        """The outcome and the history of a state's only lane."""
        both = _bound(_only_outcome, evaluate=evaluate)
        outcome, history = self.layout.home(self._call(both, (WHOLE, WHOLE), WHOLE, state))
        if outcome.suspect:
            outcome = outcome.diverging(self._review(state.lanes, np.ones(1, bool), place)[0], np)
        return outcome, history

    def _review(self, lanes: Lane, suspect: np.ndarray, place: np.ndarray) -> np.ndarray:
        specs = WHOLE, BY_LANE, BY_LANE, WHOLE
        return fetch(self._call(review, specs, BY_LANE, lanes, suspect, place))

    def _advance(self, task: Task, state: State, until: int, fewest: int) -> State:
        # On a CPU a trip to the host is cheap, and a certificate of its own compiles only once.
        apart = jax.default_backend() == "cpu" and not self.layout.spread
        advance = loop.advance if apart else loop.advance_and_settle
        if len(state.lanes.status) > 1 and self.in_turns:
            advance = turns.advance
        # A device goes on whatever becomes of its own lanes, to keep time with the others.
        fewest = -1 if self.layout.spread else fewest
        specs, limits = (WHOLE, _STATE, WHOLE, WHOLE), (np.int32(until), np.int32(fewest))
        if self.layout.mesh is not None:
            state = State(*map(self.layout.put, state, _STATE))
        return _compiled(advance, self.layout, specs, _STATE)(task, state, *limits)

    def _call(self, function: Callable[..., Any], specs: Any, result: Any, *rest: Any) -> Any:
        placed = map(self.layout.put, rest, specs[1:])
        return _compiled(function, self.layout, specs, result)(self.task, *placed)


_bound = functools.cache(functools.partial)  # the same object each time, so it compiles once


@functools.cache
def _compiled(function: Callable[..., Any], layout: Layout, specs: Any, result: Any) -> Any:
    """`specs` and `result` say which of the arguments and results have a lane axis."""
    if layout.mesh is None:
        return jax.jit(function)
    if not layout.spread:
        return jax.jit(function, out_shardings=NamedSharding(layout.mesh, WHOLE))
    # Under a plain jit, the devices would agree on the loop's condition at every step.
    return jax.jit(
        jax.shard_map(function, mesh=layout.mesh, in_specs=specs, out_specs=result, check_vma=False)
    )


def _settled(task: Task, state: State, layout: Layout, probes: bool) -> State:
    # Without the optimizer's state, one compiled certificate serves every optimizer.
    lanes = state.lanes
    point = lanes.motion.point._replace(state=None, residue=None)
    bare = lanes._replace(motion=lanes.motion._replace(point=point))
    settle = _compiled(_bound(_settle, probes=probes), layout, WHOLE, WHOLE)
    status, watch = settle(task.problem, bare, task.tol, task.last)
    return state._replace(lanes=lanes._replace(status=status, watch=watch))


def _settle(problem: Problem, lanes: Any, tol: Any, last: Any, probes: bool) -> Any:
    lanes = loop.settle(problem, lanes, tol, last, probes)
    return lanes.status, lanes.watch


def _only_outcome(task: Task, state: State, evaluate: bool) -> Any:
    return jax.tree.map(
        lambda leaf: leaf[0], (conclude(task, state.lanes, evaluate), state.history)
    )
