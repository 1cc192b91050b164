"""Turns a call into a task for the compiled loop. Mistakes are found here, before any step."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer

from jaxgd.analytic.proof import obstacle
from jaxgd.core.checks.inputs import (
    as_params,
    bound_keywords,
    described,
    keywords,
    lengths,
    parameter_inputs,
)
from jaxgd.core.checks.scalars import cancels
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.recipes import context
from jaxgd.core.tracing.staging import stage
from jaxgd.core.vectors import alike, real_dtype, shapes
from jaxgd.descent.fastpaths import fastpath
from jaxgd.descent.planning import functions
from jaxgd.descent.planning.adapters import averaging_state, is_averaging, is_ready
from jaxgd.descent.planning.call import Call, is_start_function, pick
from jaxgd.descent.planning.keywords import OWN, with_run_size
from jaxgd.descent.planning.optimizers import Optimizer, needs_rate, stage_optimizer
from jaxgd.descent.planning.options import Options, check_numbers, check_seeds
from jaxgd.descent.planning.starts import Start, sharpest
from jaxgd.descent.stepping import schedule
from jaxgd.descent.stepping.batches import Batches
from jaxgd.descent.stepping.problem import Problem
from jaxgd.descent.stepping.task import Task

_DEFAULT_RATE, _DEFAULT_MAX_STEPS = 0.01, 100_000
_USUAL_STEPS = 1000  # of a run to convergence, for judging what is worth its overhead
_MOST_HISTORY = 2**25  # entries, over all lanes


@dataclass(frozen=True)
class Plan:
    task: Task
    start: Start
    settings: dict[str, Any]  # a vector for each name
    first_step: int
    last_step: int
    marks: np.ndarray  # the task's, on the host
    path: str
    traced: bool  # the call is inside a JAX transformation
    first_length: int | None  # as in the call
    inexact: Any  # a mask of the lanes whose settings lose their meaning when they are traced

    @property
    def place(self) -> np.ndarray:
        return self._place(self.first_step)

    @property
    def end(self) -> np.ndarray:
        return self._place(self.last_step)

    def _place(self, step: int) -> np.ndarray:
        batches = self.task.batches
        where = divmod(step * batches.size, batches.rows) if batches else (0, 0)
        return np.array([step, *where], np.int32)

    def kept_past(self, past: dict[str, Any]) -> dict[str, Any]:
        """An outcome's past for a result, in which a run and its parts leave the same."""
        xp, wanted = jnp if self.traced else np, past["provisional"]
        kept = past | {
            name: xp.where(wanted, past[name], 0) for name in ("first_cost", "first_size")
        }
        if self.first_length is not None:
            kept["steps"] = np.full(np.shape(wanted), self.first_length, np.int32)
        return kept

    @property
    def reported_path(self) -> str:
        """With the kernel, which changes how the steps are computed but not what they are."""
        if self.task.kernel is None:
            return self.path
        return f"{self.path}+{self.task.kernel.name}".removeprefix("loop+")

    @property
    def likely_steps(self) -> int:
        return _likely_steps(self.last_step - self.first_step, self.task.converges)

    def may_be_bad_input(self, failed_at: Any) -> Any:
        """Bad input shows at the first step, or with minibatches whenever its row is drawn."""
        return (failed_at == self.first_step) | self.task.noisy

    def step_at(self, share: float) -> int:
        return _step_at(share, self.first_step, self.last_step)


def plan(call: Call) -> Plan:
    options, rows = call.options, _rows(call)
    length = _length(options, rows)
    call = with_run_size(call, length if options.fixed_length else None, options.batch_size or rows)
    optimizer, names, rate = _optimizer(call)
    start, settings = _start_and_settings(call, rate)
    like, noisy = start.like, options.batch_size is not None or call.takes("key")
    if noisy and not options.fixed_length:
        raise ValueError(
            "With minibatches or a cost that takes `key`, each step sees another cost, so "
            "convergence cannot be judged. Pass steps= or epochs=."
        )
    batches = None
    if options.batch_size is not None:
        seeds, streams = _streams(settings["seed"])
        batches = Batches(seeds, rows, int(options.batch_size), options.replace)
        settings["stream"] = streams

    project = options.project and functions.stage_projection(options.project, like)
    cost = functions.stage_user_cost(call, like, call.data, settings)
    problem = Problem(cost, call.data, project, functions.l1_weights(call, like))
    tol = None if options.fixed_length else options.tol or problem.default_tolerance(like)
    record = functions.stage_record(call, like, settings, cost.result[1])
    score = functions.stage_score(call, like, settings)
    observed = functions.observed(call, settings)
    uses = [
        (cost, (like, call.data), settings, 0),
        (score, like, observed, ()),
        (record, like, observed, ()),
    ]
    quadratic = obstacle(cost.program, parameter_inputs(cost, like)) is None
    # Under jit every call gives a tracer, as `context` does, even if no argument is one.
    traced, path = _traced(problem, start, settings, record, score, context()), "loop"
    if options.fast and not (noisy or traced):
        steps = _likely_steps(length, not options.fixed_length)
        if found := fastpath.reduced(problem, start, settings, call.route("cost").values(), steps):
            (problem, settings), path = found, "quadratic"

    seen, batch_cost = problem, None
    if batches:
        batch = jax.tree.map(functools.partial(_with_rows, batches.size), call.data)
        batch_cost = functions.stage_user_cost(call, like, batch, settings)
        seen = dataclasses.replace(problem, cost=batch_cost, data=batch)
    staged = stage_optimizer(optimizer, names, like, shapes(settings, drop=1), seen)
    start = _with_checked_state(start, staged)
    uses += [(staged.update, (0, like, staged.init.result, like), settings, (seen, 0))]
    uses += [(start.params, (), dict(start.needs), ())] if start.needs else []
    inexact = _inexact_lanes(call.swept, uses)
    if isinstance(rate, str):
        settings["learning_rate"] = _automatic_rates(problem, start, settings)

    first, last = call.first_step, call.first_step + length
    checks, marks, every_step = _schedule(call, last, bool(record or cost.result[1]))
    task = Task(
        problem,
        staged,
        batch_cost,
        batches,
        record,
        score,
        checks,
        marks,
        np.int32(last),
        options.patience and np.int32(options.patience),
        tol and np.asarray(tol, real_dtype(like)),
        noisy=noisy,
        every_step=every_step,
        # Near the dtype's own precision, small updates would round to nothing short of `tol`.
        compensated=tol is not None and tol < 1e6 * problem.eps(like),
        adaptive=isinstance(rate, str),
        has_exact_limit=quadratic
        and is_plain_descent(call)
        and options.fixed_length
        and not (noisy or problem.constrained or isinstance(rate, str)),
        observed=tuple(observed),
    )
    traced = traced or _traced(staged)
    return Plan(task, start, settings, first, last, marks, path, traced, call.first_length, inexact)


def is_plain_descent(call: Call) -> bool:
    """Whether it is `optax.sgd` with nothing but a constant rate."""
    optimizer, rate = call.options.optimizer, call.options.learning_rate
    return optimizer is optax.sgd and not call.route("optimizer") and not callable(rate)


def _inexact_lanes(swept: Mapping[str, Any], uses: list[tuple[Any, ...]]) -> Any:
    """Each use is a staged function, and its arguments before, among and after the settings."""
    floats = {name: values for name, values in swept.items() if name not in OWN}
    mask = np.False_
    for staged, before, settings, after in uses:
        if staged is not None and floats.keys() & settings.keys():
            before, after = jax.tree.map(lambda _: 0, (before, after))
            mask |= cancels(staged, before, {name: floats.get(name, 0) for name in settings}, after)
    return mask


def _traced(*trees: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def _optimizer(call: Call) -> tuple[Any, dict[str, str], Any]:
    """The optimizer, its swept keywords, and the rate: None, "auto", a number or a vector."""
    optimizer, names = call.options.optimizer, dict(call.route("optimizer"))
    rate = call.swept.get("learning_rate", call.options.learning_rate)
    if is_ready(optimizer):
        if rate is not None:
            raise ValueError(
                "A ready optimizer has its learning rate already. Pass the function, as in "
                "optimizer=optax.adam, or leave out learning_rate."
            )
    elif not callable(optimizer):
        raise TypeError(
            "optimizer must be an optax transformation, such as optax.adam(1e-3), or a function "
            f"that makes one, such as optax.adam, not {optimizer!r:.60}."
        )
    elif rate is not None and "learning_rate" in bound_keywords(optimizer):
        raise ValueError(
            "learning_rate is given twice, to the call and by functools.partial: keep one."
        )
    elif "learning_rate" in keywords(optimizer, 0):
        rate = _DEFAULT_RATE if rate is None and needs_rate(optimizer) else rate
    elif rate is not None:
        raise ValueError("The optimizer function has no parameter named learning_rate: add one.")

    if not is_plain_descent(call) and (call.options.l1 is not None or "l1" in call.swept):
        raise ValueError(
            "l1 takes proximal steps, which find the minimum only with plain descent at a constant "
            "rate. Leave out the optimizer and its settings, or put the penalty in the cost."
        )
    if callable(rate):
        return functools.partial(optimizer, learning_rate=rate), names, None
    if isinstance(rate, str):
        if rate != "auto":
            raise ValueError(f'learning_rate must be a number, a schedule or "auto", not {rate!r}.')
        if getattr(optimizer, "func", optimizer) is not optax.sgd:
            raise ValueError(
                'learning_rate="auto" follows the curvature, which says nothing of a good rate for '
                "an optimizer other than optax.sgd. Find one with jaxgd.sweep."
            )
    elif rate is not None:
        if "learning_rate" not in call.swept and np.ndim(rate):
            raise ValueError("learning_rate must be one number. To try several, use jaxgd.sweep.")
        check_numbers("learning_rate", rate)
    return optimizer, names if rate is None else {**names, "learning_rate": "learning_rate"}, rate


def _start_and_settings(call: Call, rate: Any) -> tuple[Start, dict[str, Any]]:
    def column(value: Any, dtype: Any) -> Any:
        xp = jnp if isinstance(value, Tracer) else np
        return xp.broadcast_to(xp.asarray(value).astype(dtype), (call.lanes,))

    seed = call.swept.get("seed", 0 if call.options.seed is None else call.options.seed)
    check_seeds(seed)
    floats = {name: values for name, values in call.swept.items() if name != "seed"}
    if rate is not None:
        floats["learning_rate"] = 1.0 if isinstance(rate, str) else rate
    if call.options.l1 is not None:
        floats["l1"] = 1.0
    check_numbers("l1", floats.get("l1", 0), zero=True)

    def settings(dtype: Any) -> dict[str, Any]:
        columns = {name: column(value, dtype) for name, value in floats.items()}
        return {"seed": column(seed, np.uint32), **columns}

    if isinstance(call.start, Start):
        start = call.start
    elif is_start_function(call.start):

        def make(own: Any) -> Any:
            return as_params(
                call.start(jax.random.key(own["seed"]), **pick(call.route("start"), own))
            )

        own = shapes(settings(jax.dtypes.canonicalize_dtype(float)), drop=1)
        own = {name: own[name] for name in ("seed", *call.route("start").values())}
        start = Start(stage(make, own), needs=tuple((name, own[name].dtype) for name in own))
    else:
        start = Start(as_params(call.start))
    return start, settings(real_dtype(start.like))


def _rows(call: Call) -> int:
    """The number of rows in the data, or zero if there is no data."""
    found, size = lengths(call.cost, call.data), call.options.batch_size
    rows = next((length for length in found.values() if length is not None), 0)
    if size is not None and (not rows or set(found.values()) != {rows}):
        raise ValueError(
            "batch_size slices every data array on its first axis, but "
            f"{described(found) or 'there are no data'}. Pass arrays of equal length, and bind "
            "anything else with functools.partial."
        )
    if size is not None and size > rows and not call.options.replace:
        raise ValueError(f"batch_size is {size}, but the data have {rows} rows: make it smaller.")
    return rows


def _with_rows(rows: int, leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype)


def _streams(seeds: Any) -> tuple[Any, np.ndarray]:
    if len(seeds) == 1:
        return seeds, np.zeros(1, np.int32)
    distinct, streams = np.unique(seeds, return_inverse=True)
    return distinct, streams.astype(np.int32)


def _length(options: Options, rows: int) -> int:
    if options.epochs is not None and options.batch_size is not None:
        return -(-int(options.epochs) * rows // int(options.batch_size))
    given = options.steps, options.epochs, options.max_steps, _DEFAULT_MAX_STEPS
    return int(next(length for length in given if length is not None))


def _likely_steps(length: int, converges: bool) -> int:
    return min(length, _USUAL_STEPS) if converges else length


def _with_checked_state(start: Start, optimizer: Optimizer) -> Start:
    if start.state is None:
        return start
    expected = shapes(optimizer.init.result)
    if is_averaging(expected) and not is_averaging(start.state):
        # A folder that holds no training iterate has it in the place of the parameters.
        start = dataclasses.replace(start, state=averaging_state(start.state, start.params))
    if not alike(shapes(start.state, drop=start.by_lane), expected):
        raise ValueError(
            "The run to continue has the state of another optimizer. Pass the same optimizer, "
            "or start afresh from its .params."
        )
    return start


@lenient()
def _automatic_rates(problem: Problem, start: Start, settings: dict[str, Any]) -> Any:
    curvature = sharpest(*jax.lax.stop_gradient((problem, start, settings)))
    if not isinstance(curvature, Tracer):
        curvature = np.asarray(curvature)
        if (curvature == 0).any():
            raise ValueError(
                'learning_rate="auto" follows the curvature at the start, and there is none. '
                "Give a rate, or find one with jaxgd.sweep."
            )
    return 1 / curvature


def _schedule(call: Call, last: int, has_metrics: bool) -> tuple[np.ndarray, np.ndarray, bool]:
    """The checks, the marks, and whether the steps themselves write the history."""
    options, first = call.options, call.first_step
    if last > schedule.MOST_STEPS:
        raise ValueError(f"A run is limited to {schedule.MOST_STEPS:,} steps, not {last:,}.")
    close = not options.fixed_length or options.patience is not None
    checks = schedule.checks(
        first, last, close, tuple(_step_at(p, first, last) for p in call.pauses)
    )
    wanted: Any = options.history
    if wanted is True and call.lanes * schedule.SLOTS > _MOST_HISTORY:
        count = max(2, 2 ** int(np.log2(_MOST_HISTORY / call.lanes)) - 1)
        wanted = np.linspace(first, last, count).astype(int)
    if wanted is True and not has_metrics:
        careful = schedule.careful_until(not options.fixed_length)
        return checks, schedule.default_marks(last, careful), True
    if isinstance(wanted, bool):
        wanted = schedule.default_marks(last, schedule.EVERY_STEP_UNTIL) if wanted else ()
    if not isinstance(wanted, Iterable):
        raise TypeError("history is True, False, or the steps to keep, as in range(0, 1001, 50).")
    return checks, schedule.chosen_marks(wanted, first, last), False


def _step_at(share: float, first: int, last: int) -> int:
    return first + int(np.ceil(share * (last - first)))
