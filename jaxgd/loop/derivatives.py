"""`minimize` inside jit, vmap and grad, where the host cannot drive the loop."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxgd.core.backend import select
from jaxgd.core.precision import accurate_products, lenient
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import flatten, map_rows, take, unflatten
from jaxgd.linalg.factorisations.spectrum import least_squares
from jaxgd.linalg.operators.hessians import hessian_operator
from jaxgd.linalg.operators.iterative import solve
from jaxgd.loop.advance import advance_and_certify
from jaxgd.loop.ending.instability import ROUNDS, review
from jaxgd.loop.ending.outcome import Outcome, conclude
from jaxgd.loop.state import begin, first_iterate
from jaxgd.loop.stepping import descend
from jaxgd.loop.task import Plan, Task
from jaxgd.problem.data.base import Inputs
from jaxgd.problem.objective import Named
from jaxgd.problem.start import Start
from jaxgd.verdicts.stall import probe_rate
from jaxgd.verdicts.status import healthy


def run_traced(plan: Plan) -> tuple[Outcome, dict[str, Any], dict[str, Any]]:
    """The outcome, the history's buffers and the final values, of a plan's only lane."""
    task, lane = plan.task, take(plan.inputs, 0)
    length = 0 if task.criteria.converges else plan.last_step - plan.first_step
    outcome, history, final, _ = _run(length, task, plan.start, plan.inputs, plan.ends)
    # Evaluated out here, the cost and the score get their derivatives from the parameters'.
    cost = task.cost(lane, outcome.steps, outcome.model_state).value(outcome.params)
    step = outcome.steps if outcome.best_step is None else outcome.best_step
    named = Named(step, outcome.state, outcome.model_state)
    score = task.objective.observe(task.objective.score, outcome.params, lane.settings, named)
    return dataclasses.replace(outcome, cost=cost, score=score), history, final


@jax.jit
def whole_loop(task: Task, start: Start, inputs: Inputs, ends: Any) -> Any:
    state = begin(task, start, inputs, ends[0])
    lanes = advance_and_certify(task, state, task.schedule.last, 0).lanes
    outcome, final, suspect = conclude(task, lanes)
    if not task.solver.is_second_order:
        blown, _ = review((task, (ends[1], ROUNDS)), (lanes.checked, lanes.inputs, suspect))
        outcome = outcome.diverging(blown)
    return take((outcome, lanes.history, final, lanes.monitor and lanes.monitor.curvature), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(length: int, *inputs: Any) -> Any:
    kernel, inputs = inputs[0].kernel, (dataclasses.replace(inputs[0], kernel=None), *inputs[1:])
    with accurate_products(), lenient():
        return kernel.whole_loop(inputs) if kernel else whole_loop(*inputs)


@functools.partial(_run.defjvp, symbolic_zeros=True)
@accurate_products()
@lenient()
def _run_jvp(length: int, inputs: Any, tangents: Any) -> Any:
    result = outcome, _, _, curvature = _run(length, *inputs)
    leaves, structure = jax.tree.flatten(inputs)
    moved = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}

    def along(function: Callable[..., Any]) -> Any:
        """The tangent of `function(*inputs)`. Inputs that do not move are left out of it."""

        def of_moved(some: dict[int, Any]) -> Any:
            return function(*structure.unflatten(some.get(i, x) for i, x in enumerate(leaves)))

        return jax.jvp(of_moved, ({i: leaves[i] for i in moved},), (moved,))[1]

    task, sound = inputs[0], healthy(outcome.status)
    if progress := task.solver.progress(outcome.state):  # its steps have no derivative
        sound &= progress.settled | task.criteria.converges
        known = {"params": _implicit(along, inputs, outcome.params, progress.curvature)}
    elif task.criteria.converges:
        known = {"params": _implicit(along, inputs, outcome.params, curvature)}
    else:
        end = outcome.steps if outcome.best_step is None else outcome.best_step
        known = along(functools.partial(_unrolled, length, end))
    known["settings"] = along(lambda *given: {n: given[2].settings[n][0] for n in outcome.settings})

    # What has no derivative here gets NaN, which is seen, and not zero, which is believed.
    unknown = jnp.nan * sum(jnp.sum(leaf.real) for leaf in jax.tree.leaves(known["params"]))
    lost = jax.tree.map(lambda x: _tangent(x, lambda: jnp.full_like(x, unknown)), result)
    soundness = jnp.where(sound, 1.0, jnp.nan)
    known["params"] = jax.tree.map(lambda t: t * soundness.astype(t.dtype), known["params"])
    return result, (dataclasses.replace(lost[0], **known), *lost[1:])


def _tangent(primal: Any, make: Callable[[], Any]) -> Any:
    inexact = jnp.issubdtype(primal.dtype, jnp.inexact)
    return make() if inexact else zero_from_primal(primal, symbolic_zeros=True)


def _unrolled(length: int, end: Any, task: Task, start: Start, inputs: Inputs, ends: Any) -> Any:
    """The same steps in √N segments, each redone on the way back, so memory grows as √N."""
    (*begun, _), lane = take((start.spread(inputs.settings), inputs), 0)
    segment = math.isqrt(length) + 1

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def step(carry: Any, number: jax.Array) -> Any:
        now, (cursor, _) = carry[0], task.data.refilled(carry[1], number)
        moved, _ = descend(task, now, lane, cursor, number)
        return (select(number < end, moved, now), cursor), None

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def steps(carry: Any, numbers: jax.Array) -> Any:
        return lax.scan(step, carry, numbers)

    numbers = np.arange(segment * -(-length // segment), dtype=np.int32).reshape(-1, segment)
    carry = first_iterate(task, lane, *begun), task.data.cursor(*ends[0])
    (last, _), _ = lax.scan(steps, carry, ends[0][0] + numbers)
    return {"params": last.params, "state": last.state, "model_state": last.model_state}


def _implicit(along: Callable[..., Any], inputs: Any, params: Any, curvature: Any) -> Any:
    """How the minimum moves: just so that the gradient, or the proximal step, stays zero."""
    w, rate = flatten(params), probe_rate(curvature)

    def residual(v: jax.Array, task: Task, _: Start, inputs: Inputs, ends: Any) -> jax.Array:
        cost = task.cost(take(inputs, 0))
        gradient = cost.gradient(v, params)
        if not cost.constrained:
            return gradient
        return (v - cost.flat_prox(params, rate, v - rate * gradient)) / rate

    cost, push = inputs[0].cost(take(inputs[2], 0)), -along(functools.partial(residual, w))
    if w.size > tuning().dense_derivative_parameters:
        _, jacobian = jax.linearize(lambda v: residual(v, *inputs), w)
        iterate = functools.partial(solve, not cost.constrained)
        return unflatten(lax.custom_linear_solve(jacobian, push, iterate, iterate), params)
    rows = hessian_operator(lambda v: residual(v, *inputs), w)
    jacobian = map_rows(rows, jnp.eye(w.size, dtype=w.dtype), effort(cost.function.program).values)
    return unflatten(least_squares(jacobian, push, 10 * cost.eps(params)), params)
