"""Turns a call into a plan for the loop. Mistakes are found here, before any step."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgd import solvers
from jaxgd.analytic.proof import obstacle
from jaxgd.analytic.squares import without_roots
from jaxgd.core.backend import is_traced, to_host
from jaxgd.core.checks.inputs import parameter_inputs
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.recipes import context
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import alike, real_dtype, shapes, take
from jaxgd.loop.schedule import schedule_of
from jaxgd.loop.task import Plan, Task, cost_to_stage_on
from jaxgd.problem import data as kinds_of_data
from jaxgd.problem.call import Call
from jaxgd.problem.constraints import Box, refuse_start_outside
from jaxgd.problem.data.base import Inputs
from jaxgd.problem.each import example
from jaxgd.problem.functions import cost_named, stage_objective, with_observers
from jaxgd.problem.objective import BoundCost
from jaxgd.problem.settings.keywords import with_run_size
from jaxgd.problem.start import Start, start_and_settings
from jaxgd.solvers.base import Method, Solver
from jaxgd.solvers.trust_region import Region
from jaxgd.verdicts.status import Criteria

_STALL_STEPS = 1000, 40  # of a first-order solver, and of a second-order one


def plan(call: Call, lanes: np.ndarray) -> Plan:
    options, rows = call.options, call.rows
    length = options.length(rows)
    call = with_run_size(call, length if options.fixed_length else None, options.batch_size or rows)
    method = solvers.choose(call)
    start, settings = start_and_settings(call, method.rate)
    (data, inputs), like = kinds_of_data.choose(call, settings), start.like
    noisy = data.is_sampled or call.takes("key") or call.drifts or start.model_state is not None
    if noisy and not options.fixed_length:
        raise ValueError(
            "With minibatches or a cost that takes `key`, `step` or `model_state`, each step sees "
            "another cost, so convergence cannot be judged. Pass steps= or epochs=."
        )
    whole = example(call.all_data) if call.all_data else data.whole(take(inputs.index, 0))
    batch = data.example_batch() if data.is_sampled else None
    objective = stage_objective(call, start, settings, whole, batch)
    if options.is_second_order:
        objective = dataclasses.replace(objective, cost=without_roots(objective.cost))
    if isinstance(objective.project, Box) and not isinstance(start.params, Staged):
        refuse_start_outside(objective.project, start.params)
    cost = cost_to_stage_on(objective, data, inputs, cost_named(call, start))
    solver, name = method.stage(like, cost), method.name(like, cost)
    objective = with_observers(objective, call, start, settings, solver.state_shapes)
    criteria = _criteria(call, objective.on_all(whole, settings), like, method, noisy)
    if solver.is_second_order:
        criteria = dataclasses.replace(criteria, compensated=False, stall_steps=_STALL_STEPS[1])
    if noisy and solver.skips_non_finite:
        criteria = dataclasses.replace(criteria, skips_bad_batches=True)
    has_metrics = bool(objective.record or objective.metrics)
    schedule = schedule_of(call, call.first_step + length, has_metrics, solver.is_second_order)
    limits = tuning().block_operations, tuning().parallel_certificate_values
    unbatched = tuning().unbatched_operations, tuning().unbatched_reuse
    task = Task(objective, data, solver, schedule, criteria, *limits, unbatched)
    # Under jit every call gives a tracer, as `context` does, even if no argument is one.
    traced = is_traced((context(), task, start, settings))
    return Plan(task, _continued(start, solver), inputs, lanes, call, method, name, traced)


def _criteria(call: Call, cost: BoundCost, like: Any, method: Method, noisy: bool) -> Criteria:
    options, adaptive, function = call.options, isinstance(method.rate, str), cost.function
    tol = None if options.fixed_length else options.tol or cost.default_tolerance(like)
    plain = method.is_plain_descent and not (tol or noisy or cost.constrained or adaptive)
    return Criteria(
        tol and np.asarray(tol, real_dtype(like)),
        options.patience and np.int32(options.patience),
        eps=cost.eps(like),
        compensated=tol is not None and tol < 1e6 * cost.eps(like),
        noisy=noisy,
        drifts=call.drifts,
        adaptive=adaptive,
        stall_steps=_STALL_STEPS[0],
        has_exact_limit=plain and not obstacle(function.program, parameter_inputs(function, like)),
    )


def _continued(start: Start, solver: Solver) -> Start:
    if start.state is None:
        return start
    if solver.is_second_order != isinstance(start.state, Region):  # neither has use for the other's
        return dataclasses.replace(start, state=None)
    state = solver.continued(start.state, start.params)
    if not alike(shapes(state, drop=start.by_lane), shapes(solver.state_shapes)):
        raise ValueError(
            "The run to continue has the state of another optimizer. Pass the same optimizer, "
            "or start afresh from its .params."
        )
    return dataclasses.replace(start, state=state)


def with_automatic_rates(plan: Plan) -> Plan:
    if not plan.task.criteria.adaptive:
        return plan
    with lenient():
        inputs = plan.task, plan.start, plan.inputs
        curvature = to_host(_sharpness(*(jax.lax.stop_gradient(inputs) if plan.traced else inputs)))
        settings = plan.inputs.settings | {"learning_rate": 1 / curvature}
    if isinstance(curvature, np.ndarray) and (curvature == 0).any():
        raise ValueError(
            'learning_rate="auto" follows the curvature at the start, and there is none. '
            "Give a rate, or find one with jaxgd.sweep."
        )
    return dataclasses.replace(plan, inputs=plan.inputs._replace(settings=settings))


@jax.jit
def _sharpness(task: Task, start: Start, inputs: Inputs) -> jax.Array:
    def one(lane: Any) -> jax.Array:
        own, (params, _, model_state, _) = lane
        return task.cost(own, 0, model_state).sharpness(params)

    return jax.lax.map(one, (inputs, start.spread(inputs.settings)))
