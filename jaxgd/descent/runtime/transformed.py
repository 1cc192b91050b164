"""`minimize` inside jit, vmap and grad, where the host cannot drive the loop."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxgd.analytic.curvature import Operator, hessian_operator
from jaxgd.core.precision import accurate_products, lenient
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.vectors import flatten, map_rows, norm, select, unflatten
from jaxgd.descent.planning.plan import Plan
from jaxgd.descent.planning.starts import Start
from jaxgd.descent.status import healthy
from jaxgd.descent.stepping import loop
from jaxgd.descent.stepping.outcome import Outcome, conclude, review
from jaxgd.descent.stepping.step import descend, first_point
from jaxgd.descent.stepping.task import Task
from jaxgd.descent.verdicts.landscape import probe_rate

_DENSE_UP_TO = 512


def run_traced(plan: Plan) -> tuple[Outcome, dict[str, jax.Array]]:
    """The outcome and the history's buffers, of a plan with one lane."""
    task, length = plan.task, 0 if plan.task.converges else plan.last_step - plan.first_step
    places = plan.place, plan.end
    outcome, history, _ = _run(length, task, plan.start, plan.settings, places)
    # Evaluated out here, the cost and the score get their derivatives from the parameters'.
    params, settings = outcome.params, _only(plan.settings)
    cost = task.problem.value(params, settings, outcome.steps)
    return outcome._replace(cost=cost, score=task.observe(task.score, params, settings)), history


def _only(lanes: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], lanes)


@jax.jit
def _loop(task: Task, start: Start, settings: Any, places: Any) -> Any:
    state = loop.begin(task, start, settings, places[0])
    state = loop.advance_and_settle(task, state, task.last, 0)
    outcome, watch = conclude(task, state.lanes), state.lanes.watch
    outcome = outcome.diverging(review(task, state.lanes, outcome.suspect, places[1]))
    return _only((outcome, state.history, watch and watch.curvature))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(length: int, *inputs: Any) -> Any:
    with accurate_products(), lenient():
        return _loop(*inputs)


@functools.partial(_run.defjvp, symbolic_zeros=True)
@accurate_products()
@lenient()
def _run_jvp(length: int, inputs: Any, tangents: Any) -> Any:
    result = outcome, _, curvature = _run(length, *inputs)
    leaves, structure = jax.tree.flatten(inputs)
    moved = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}

    def along(function: Callable[..., Any]) -> Any:
        """The tangent of `function(*inputs)`. Inputs that do not move are left out of it."""

        def of_moved(some: dict[int, Any]) -> Any:
            return function(*structure.unflatten(some.get(i, x) for i, x in enumerate(leaves)))

        return jax.jvp(of_moved, ({i: leaves[i] for i in moved},), (moved,))[1]

    if inputs[0].converges:
        known = {"params": _implicit(along, inputs, outcome.params, curvature)}
    else:
        end = outcome.steps if outcome.best_step is None else outcome.best_step
        params, state = along(functools.partial(_unrolled, length, end))
        known = {"params": params, "state": state}
    known["settings"] = along(lambda task, start, settings, places: _only(settings))

    # What has no derivative here gets NaN, which is seen, and not zero, which is believed.
    unknown = jnp.nan * sum(jnp.sum(leaf.real) for leaf in jax.tree.leaves(known["params"]))
    lost = jax.tree.map(lambda x: _tangent(x, lambda: jnp.full_like(x, unknown)), result)
    soundness = jnp.where(healthy(outcome.status), 1.0, jnp.nan)
    known["params"] = jax.tree.map(lambda t: t * soundness.astype(t.dtype), known["params"])
    return result, (lost[0]._replace(**known), *lost[1:])


def _tangent(primal: Any, make: Callable[[], Any]) -> Any:
    inexact = jnp.issubdtype(primal.dtype, jnp.inexact)
    return make() if inexact else zero_from_primal(primal, symbolic_zeros=True)


def _unrolled(length: int, end: Any, task: Task, start: Start, settings: Any, places: Any) -> Any:
    """The same steps in √N stretches, each redone on the way back, so memory grows as √N."""
    params, state, _ = _only(start.spread(settings))
    settings, (first, epoch, offset) = _only(settings), places[0]
    stretch = math.isqrt(length) + 1

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def step(carry: Any, number: jax.Array) -> Any:
        point, window = carry
        window = window and task.batches and task.batches.slide(window, number)
        moved, _ = descend(task, point, settings, number, window)
        return (select(number < end, moved, point), window), None

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def steps(carry: Any, numbers: jax.Array) -> Any:
        return lax.scan(step, carry, numbers)

    numbers = np.arange(stretch * -(-length // stretch), dtype=np.int32).reshape(-1, stretch)
    window = task.batches and task.batches.window(epoch, first, offset)
    carry = first_point(task, params, state, settings), window
    (point, _), _ = lax.scan(steps, carry, first + numbers)
    return point.params, point.state


def _implicit(along: Callable[..., Any], inputs: Any, params: Any, curvature: Any) -> Any:
    """How the minimum moves: just so that the gradient, or the proximal step, stays zero."""
    w, rate = flatten(params), probe_rate(curvature)

    def residual(v: jax.Array, task: Task, _: Start, settings: Any, places: Any) -> jax.Array:
        problem, settings = task.problem, _only(settings)
        gradient = problem.gradient(v, params, settings)
        if not problem.constrained:
            return gradient
        return (
            v - flatten(problem.prox(unflatten(v - rate * gradient, params), settings, rate))
        ) / rate

    problem, push = inputs[0].problem, -along(functools.partial(residual, w))
    if w.size > _DENSE_UP_TO:
        _, jacobian = jax.linearize(lambda v: residual(v, *inputs), w)
        solve = functools.partial(_iterate, not problem.constrained)
        return unflatten(lax.custom_linear_solve(jacobian, push, solve, solve), params)
    rows = hessian_operator(lambda v: residual(v, *inputs), w)
    jacobian = map_rows(rows, jnp.eye(w.size, dtype=w.dtype), effort(problem.cost.program).values)
    scale = jnp.sqrt(abs(jnp.diag(jacobian)))
    scale = jnp.where(scale > 0, scale, 1)
    inverse = jnp.linalg.pinv(jacobian / scale / scale[:, None], rtol=10 * problem.eps(params))
    return unflatten(inverse @ (push / scale) / scale, params)


def _iterate(symmetric: bool, operator: Operator, b: jax.Array) -> jax.Array:
    """Solves a large linear system. NaN if the iteration does not get there."""
    from jax.scipy.sparse.linalg import bicgstab, cg

    eps = float(jnp.finfo(b.dtype).eps)
    x, _ = (cg if symmetric else bicgstab)(operator, b, tol=eps**0.75, maxiter=10_000)
    return jnp.where(norm(operator(x) - b) <= 10 * eps**0.5 * norm(b), x, jnp.nan)
