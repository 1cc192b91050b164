"""Turns a call into a task for the compiled loop. Mistakes are found here, before any step."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer

from jaxgd.core.inputs import as_params, data_names, keywords
from jaxgd.core.recipes import context
from jaxgd.core.staging import stage
from jaxgd.core.vectors import real_dtype, shapes
from jaxgd.descent import fastpath, functions, schedule
from jaxgd.descent.batches import Batches
from jaxgd.descent.call import Call, is_start_function, pick
from jaxgd.descent.optimizers import Optimizer, is_ready, needs_rate, stage_optimizer
from jaxgd.descent.options import Options, check_numbers, check_seeds
from jaxgd.descent.problem import Problem
from jaxgd.descent.starts import Start, sharpest
from jaxgd.descent.task import Task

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

    @property
    def place(self) -> np.ndarray:
        batches = self.task.batches
        where = divmod(self.first_step * batches.size, batches.rows) if batches else (0, 0)
        return np.array([self.first_step, *where], np.int32)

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
    optimizer, names, rate = _optimizer(call)
    start, settings = _start_and_settings(call, rate)
    like, noisy = start.like, options.batch_size is not None or call.takes("key")
    if noisy and not options.fixed_length:
        raise ValueError(
            "With minibatches or a cost that takes `key`, each step sees another cost, so "
            "convergence cannot be judged. Pass steps= or epochs=."
        )
    length = _length(options, rows)
    batches = None
    if options.batch_size is not None:
        seeds, streams = _streams(settings["seed"])
        batches = Batches(seeds, rows, int(options.batch_size), options.replace)
        settings["stream"] = streams

    project = options.project and functions.stage_projection(options.project, like)
    cost = functions.stage_user_cost(call, like, call.data, settings, rows)
    problem = Problem(cost, call.data, project, functions.l1_weights(call, like))
    tol = None if options.fixed_length else options.tol or problem.default_tolerance(like)
    record = functions.stage_record(options.record, like, cost.result[1])
    score = options.score and functions.stage_score(options.score, like)
    # Under jit every call gives a tracer, as `context` does, even if no argument is one.
    traced, path = _traced(problem, start, settings, record, score, context()), "loop"
    if options.fast and not (noisy or traced):
        steps = _likely_steps(length, not options.fixed_length)
        if found := fastpath.reduced(problem, start, settings, call.routes.cost.values(), steps):
            (problem, settings), path = found, "quadratic"

    seen, batch_cost = problem, None
    if batches:
        batch = jax.tree.map(functools.partial(_with_rows, batches.size), call.data)
        batch_cost = functions.stage_user_cost(call, like, batch, settings, rows)
        seen = dataclasses.replace(problem, cost=batch_cost, data=batch)
    staged = stage_optimizer(optimizer, names, like, shapes(settings, drop=1), seen)
    _check_state(staged, start)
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
    )
    return Plan(task, start, settings, first, last, marks, path, traced or _traced(staged))


def _traced(*trees: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def _optimizer(call: Call) -> tuple[Any, dict[str, str], Any]:
    """The optimizer, its swept keywords, and the rate: None, "auto", a number or a vector."""
    optimizer, names = call.options.optimizer, dict(call.routes.optimizer)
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
    elif "learning_rate" in keywords(optimizer, 0):
        rate = _DEFAULT_RATE if rate is None and needs_rate(optimizer) else rate
    elif rate is not None:
        raise ValueError("The optimizer function has no parameter named learning_rate: add one.")

    plain = optimizer is optax.sgd and not names and not callable(rate)
    if not plain and (call.options.l1 is not None or "l1" in call.swept):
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
                call.start(jax.random.key(own["seed"]), **pick(call.routes.start, own))
            )

        own = shapes(settings(jax.dtypes.canonicalize_dtype(float)), drop=1)
        own = {name: own[name] for name in ("seed", *call.routes.start.values())}
        start = Start(stage(make, own), needs=tuple((name, own[name].dtype) for name in own))
    else:
        start = Start(as_params(call.start))
    return start, settings(real_dtype(start.like))


def _rows(call: Call) -> int:
    """The number of rows in the data, or zero if there is no data."""
    names = data_names(call.cost, len(call.data))
    lengths = {
        name + jax.tree_util.keystr(path): leaf.shape[0] if leaf.shape else None
        for name, argument in zip(names, call.data, strict=True)
        for path, leaf in jax.tree.leaves_with_path(argument)
    }
    rows = next((length for length in lengths.values() if length is not None), 0)
    size = call.options.batch_size
    if size is not None and (not rows or set(lengths.values()) != {rows}):
        found = ", ".join(f"{name} has {length or 'no'} rows" for name, length in lengths.items())
        found = found or "there are no data"
        raise ValueError(
            f"batch_size slices every data array on its first axis, but {found}. "
            "Pass arrays of equal length, and bind anything else with functools.partial."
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
    lengths = options.steps, options.epochs, options.max_steps, _DEFAULT_MAX_STEPS
    return int(next(length for length in lengths if length is not None))


def _likely_steps(length: int, converges: bool) -> int:
    return min(length, _USUAL_STEPS) if converges else length


def _check_state(optimizer: Optimizer, start: Start) -> None:
    expected = shapes(optimizer.init.result)
    if start.state is not None and shapes(start.state, drop=start.by_lane) != expected:
        raise ValueError(
            "The run to continue has the state of another optimizer. Pass the same optimizer, "
            "or start afresh from its .params."
        )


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
