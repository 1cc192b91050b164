"""Runs the comparison: tunes each optimizer, times it, and sets the theory beside it."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxgd.analytic import Problem
from jaxgd.comparison import entries, to_target
from jaxgd.comparison.entries import Entry
from jaxgd.comparison.results import Comparison, Standing
from jaxgd.comparison.rounds import Trial, tune
from jaxgd.comparison.timing import seconds
from jaxgd.comparison.tracking import hold
from jaxgd.core.vectors import coarsest_eps
from jaxgd.problem.options import Options
from jaxgd.search.sampling import check_count
from jaxgd.search.tune import refuse_single_pass
from jaxgd.solvers.optax_solver import is_sgd

_USUAL = (*entries.METHODS, optax.adam)
_TRAINING = "batch_size", "replace", "model_state", "has_aux", "bounds", "project", "fast"


def compare(
    problem: Problem | Callable[..., Any],
    *arguments: Any,
    optimizers: Any = _USUAL,
    target: float | None = None,
    learning_rate: Any = None,
    max_steps: int = 20_000,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Tunes each optimizer by sweeps, and ranks them by their steps to a target.

    `compare(problem, optimizers)` holds them to a known answer, on full batches.
    `compare(cost, start, *data, score=..., target=...)` needs none, and ranks by the median over
    seeds. A grid is only where tuning begins: it is widened while its winner lies on the edge, and
    then refined around the winner.

    Args:
        problem: From `jaxgd.analytic.problems` or `jaxgd.analytic.problem`. Or a cost, which the
            start and the data follow.
        optimizers: A list, or a dict by name. Each is "descent", "heavy_ball" or "nesterov"; a
            function such as `optax.adam`, whose learning rate is tuned; a pair of either and a
            dict of more axes to tune; or a ready transformation, which runs as it is.
        target: For a problem, the distance to the minimizer, as a share of the start's, that a run
            must reach and then keep for a quarter as long again, and at least ten steps. It is
            1e-4 by default. Where the minimum is flat, or a run finds one as low elsewhere, it is
            the gap in cost instead. For a cost, the score to reach.
        learning_rate: The first grid of rates. By default it follows a problem's scale.
        max_steps: The most steps that a run may take.
        progress: False hides the bar that a long sweep shows.
        **options: For a cost: `score`; `trials`, the settings that each optimizer may try, by
            default 64; `seeds`, how many the winners run on, by default 5; and those options of
            `minimize` that say what is trained, such as `batch_size` and `model_state`.
    """
    Options(max_steps=max_steps)
    if not isinstance(problem, Problem):
        workload, trials, seeds = _workload(problem, arguments, target, max_steps, options)
        workload.options["progress"] = progress
        field = entries.read(None, optimizers, learning_rate)
        standings = [to_target.standing(workload, entry, trials, seeds) for entry in field]
        ranked = tuple(sorted(standings, key=lambda s: (s.steps, s.error)))
        name = getattr(getattr(problem, "func", problem), "__name__", "cost")
        return Comparison(ranked, workload.target, name, "score")
    if options or len(arguments) > 1:
        raise TypeError(
            f"compare on a problem takes no {next(iter(options), 'data')}. For minibatches or a "
            "score, pass its cost, start and data, with score= and target=."
        )
    target = 1e-4 if target is None else target
    if not (isinstance(target, numbers.Real) and 0 < target < 1):
        raise ValueError(f"target is a relative error between 0 and 1, not {target!r}.")
    field = entries.read(problem, arguments[0] if arguments else optimizers, learning_rate)
    return _on_problem(problem, field, target, max_steps, progress)


def _workload(
    cost: Any, arguments: Any, target: Any, steps: int, options: dict[str, Any]
) -> tuple[to_target.Workload, int, int]:
    """With the numbers of trials and of seeds."""
    if not (callable(cost) and arguments and callable(score := options.pop("score", None))):
        raise TypeError(
            f"compare takes a problem with a known answer, not {cost!r:.60}. Make one with "
            "jaxgd.analytic.problem(cost, start, *data), or pass those with score= and target=."
        )
    if not (isinstance(target, numbers.Real) and np.isfinite(float(target)) and steps):
        raise ValueError(f"target is the score to reach within max_steps, not {target!r}.")
    check_count("trials", trials := options.pop("trials", 64))
    check_count("seeds", seeds := options.pop("seeds", 5))
    if unknown := options.keys() - _TRAINING:
        raise TypeError(
            f"compare has no option {unknown.pop()!r}. Its length is max_steps, and of minimize's "
            f"options it takes {', '.join(_TRAINING)}."
        )
    refuse_single_pass(arguments)
    return (
        to_target.Workload((cost, *arguments), score, float(target), steps, options),
        trials,
        seeds,
    )


def _on_problem(
    problem: Problem, field: list[Entry], target: float, max_steps: int, progress: bool
) -> Comparison:
    def trials(error: Any) -> list[Trial]:
        return [tune(problem, entry, error, target, max_steps, progress) for entry in field]

    # A distance says nothing where other points are as good as the minimizer.
    by_gap = problem.is_flat
    if not by_gap:
        found = trials(problem.error)
        by_gap = any(_is_elsewhere(problem, trial, target) for trial in found)
    found = trials(problem.relative_gap) if by_gap else found  # pyright: ignore
    pairs = zip(field, found, strict=True)
    standings = [_standing(problem, entry, trial, target, by_gap) for entry, trial in pairs]
    ranked = sorted(standings, key=lambda s: (s.steps, s.gradients, s.error))
    return Comparison(tuple(ranked), target, problem.name, "gap" if by_gap else "distance")


def _is_elsewhere(problem: Problem, trial: Trial, target: float) -> bool:
    """Whether a run has ended at another minimum that is as low, and not in a shallow valley."""
    if trial.steps < np.inf or problem.exact is not None or not trial.error < np.inf:
        return False
    gap = float(problem.gap(trial.params))
    if not gap <= target * float(problem.gap(problem.start)):
        return False
    # On the way to the minimizer, the cost would fall steadily.
    ends = trial.params, problem.minimizer
    between = (jax.tree.map(lambda a, b, t=t: a + t * (b - a), *ends) for t in (0.3, 0.5, 0.7))
    rounding = 100 * coarsest_eps(problem.start) * abs(problem.minimum)
    return bool(max(map(problem.gap, between)) > 2 * abs(gap) + rounding) or gap < -rounding


def _standing(
    problem: Problem, entry: Entry, trial: Trial, target: float, by_gap: bool
) -> Standing:
    arguments = problem.cost, problem.start, *problem.data
    return Standing(
        entry.name,
        trial.settings,
        float(trial.steps),
        float(trial.gradients),
        seconds(arguments, entry.optimizer, trial.settings, int(trial.steps))
        if trial.steps < np.inf
        else np.nan,
        _measured_contraction(trial, target),
        *((np.nan, np.nan, np.nan) if by_gap else _theory(problem, entry, trial, target)),
        float(trial.error),
        trial.history,
        trial.edges,
    )


def _measured_contraction(trial: Trial, target: float) -> float:
    """Fitted to the error's upper envelope, since an error that rings has deep dips."""
    step, error = trial.history.step, np.asarray(trial.history["error"], float)
    end = trial.steps + hold(trial.steps) if trial.steps < np.inf else step.max()
    late = (min(end, trial.steps) / 4 <= step) & (step <= end) & np.isfinite(error)
    step, envelope = step[late], np.maximum.accumulate(error[late][::-1])[::-1]
    above = envelope > target / 100  # further down, it may be rounding
    if above.sum() < 2:
        return np.nan
    return float(np.exp(np.polyfit(step[above], np.log(envelope[above]), 1)[0]))


def _theory(
    problem: Problem, entry: Entry, trial: Trial, target: float
) -> tuple[float, float, float]:
    """The exact steps, the contraction at the tuned settings, and the method's best."""
    settings = getattr(entry.optimizer, "keywords", {}) | trial.settings
    rate, momentum = settings.get("learning_rate"), settings.get("momentum")
    constant = isinstance(rate, numbers.Real) and 0 <= (momentum or 0) <= 1
    if not (is_sgd(entry.optimizer) and constant) or (local := problem.local) is None:
        return np.nan, np.nan, np.nan
    nesterov = momentum is not None and bool(settings.get("nesterov"))
    method = "nesterov" if nesterov else "descent" if momentum is None else "heavy_ball"
    own = {"learning_rate": rate, "momentum": momentum, "nesterov": nesterov}
    stay = hold(trial.steps if trial.steps < np.inf else 0)
    steps = local.steps_to(problem.start, target, hold=stay, **own) if problem.exact else np.nan
    best = local.contraction(**local.best_settings(method))
    return float(steps), float(local.contraction(**own)), float(best)
