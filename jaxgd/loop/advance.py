"""The one loop: steps, a stop, and steps again.

`advance` also runs outside `jax.jit`. Then only the steps and `measure` are compiled.
"""

import dataclasses
from typing import Any

from jax import lax

from jaxgd.core.backend import cond, while_loop
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.vectors import size
from jaxgd.linalg.operators.curvature import DENSE_UP_TO
from jaxgd.loop.certification import certified
from jaxgd.loop.checks import after_stop, measure
from jaxgd.loop.state import Lanes, State
from jaxgd.loop.stepping import take_steps
from jaxgd.loop.task import Task
from jaxgd.verdicts.status import CANDIDATE


def advance(task: Task, state: State, until: Any, fewest: Any, reach: Any = None) -> State:
    """Runs to about step `until`, or until a lane is a candidate or only `fewest` are running.

    With a `reach`, the cursor is not refilled, and no step passes that one. Candidates then wait
    for the other lanes.
    """
    kernel = task.kernel and task.kernel.for_batch(len(state.lanes.status))
    task = dataclasses.replace(task, kernel=kernel)

    def unfinished(state: State) -> Any:
        due = state.is_due(until, fewest)
        return due & ~(state.lanes.status == CANDIDATE).any() if reach is None else due

    def segment(state: State) -> State:
        lanes, cursor, clock = state
        cursor, limit = task.data.refilled(cursor, clock.step) if reach is None else (cursor, reach)
        lanes, step = take_steps(task, lanes, cursor, clock, until, limit)
        state = State(lanes, cursor, clock._replace(step=step))
        return cond(step == clock.stop, lambda: stop(state), lambda: state)

    def stop(state: State) -> State:
        lanes, cursor, clock = state
        now = lanes.current
        named = task.objective.for_observers(now.step, now.state, now.model_state)
        seen = now.params, named, lanes.inputs, lanes.monitor
        measured = measure(task, seen, cursor, clock.step)
        measured = measured._replace(progress=task.solver.progress(now.state))
        return after_stop(task.schedule, task.criteria, state, measured, task.skips_cost)

    return while_loop(unfinished, segment, state)


def advance_and_certify(task: Task, state: State, until: Any, fewest: Any) -> State:
    """Gives the certificates too, so that a candidate needs no trip to the host."""

    def decided(lanes: Lanes) -> Lanes:
        entries, values = size(lanes.checked.params), effort(task.objective.cost.program).values
        dense = entries <= DENSE_UP_TO * len(lanes.status)
        parallel = dense and entries * values < task.parallel_certificate_values
        status, monitor = certified(task.for_certificates, lanes, parallel=parallel)
        return lanes._replace(status=status, monitor=monitor)

    def onward(state: State) -> State:
        state = advance(task, state, until, fewest)
        waits = (state.lanes.status == CANDIDATE).any()
        return state._replace(lanes=lax.cond(waits, decided, lambda lanes: lanes, state.lanes))

    if not task.criteria.converges:
        return advance(task, state, until, fewest)
    return lax.while_loop(lambda state: state.is_due(until, fewest), onward, state)
