"""Drives the compiled loop from the host, in chunks short enough for progress and Ctrl-C."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.descent import loop
from jaxgd.descent.loop import State
from jaxgd.descent.outcome import conclude
from jaxgd.descent.problem import Problem
from jaxgd.descent.starts import Start
from jaxgd.descent.status import HOPEFUL, RUNNING, Status
from jaxgd.descent.task import Task

_CHUNK_SECONDS = 0.25
_FIRST_CHUNK_STEPS, _FIRST_CHUNK_OPERATIONS = 256, 10**9


@jax.jit
def begin(task: Task, start: Start, settings: Any, place: Any) -> State:
    return loop.begin(task, *start.spread(settings), settings, place)


finish = jax.jit(conclude)
_advance = jax.jit(loop.advance)


class Chunk(NamedTuple):
    state: State
    step: int
    running: np.ndarray  # a mask over the lanes


def chunks(task: Task, state: State, step: int, until: int, fewest: int = 0) -> Iterator[Chunk]:
    """Runs from `step` to `until`, or until only `fewest` lanes are running. Yields as it goes."""
    operations = len(state.lanes.status) * task.operations
    reach = _FIRST_CHUNK_OPERATIONS * (1 if jax.default_backend() == "cpu" else 1000)
    length = min(_FIRST_CHUNK_STEPS, max(1, reach // operations))
    while True:
        began, before = time.perf_counter(), step
        state = _advance(task, state, np.int32(min(until, step + length)), np.int32(fewest))
        status, step, stop = jax.device_get(
            (state.lanes.status, state.clock.step, state.clock.stop)
        )
        # Halving at most keeps one slow chunk, as when it compiles, from shrinking the next.
        pace = (step - before) / (time.perf_counter() - began)
        step, length = int(step), max(1, length // 2, int(pace * _CHUNK_SECONDS))
        if (status == HOPEFUL).any():
            state = settled(task, state)
            status = np.asarray(state.lanes.status)
        running = status == RUNNING
        yield Chunk(state, step, running)
        if running.sum() <= fewest or until <= step != stop:
            return


def settled(task: Task, state: State) -> State:
    # Without the optimizer's state, one compiled certificate serves every optimizer.
    lanes = state.lanes
    point = lanes.motion.point._replace(state=None, residue=None)
    bare = lanes._replace(motion=lanes.motion._replace(point=point))
    status, watch = _settle(task.problem, bare, task.tol)
    return state._replace(lanes=lanes._replace(status=status, watch=watch))


@jax.jit
def _settle(problem: Problem, lanes: Any, tol: Any) -> Any:
    lanes = loop.settle(problem, lanes, tol)
    return lanes.status, lanes.watch


def halted(task: Task, state: State) -> State:
    """Ends the lanes that are still running where they are, as if their budget had run out."""
    step = np.asarray(state.clock.step)
    here = dataclasses.replace(task, checks=np.full(len(task.checks), step))
    state = _advance(here, state._replace(clock=state.clock._replace(stop=step)), step, np.int32(0))
    status = np.asarray(state.lanes.status)
    status = np.where(status < 0, np.int32(Status.MAX_STEPS), status)
    return state._replace(lanes=state.lanes._replace(status=status))
