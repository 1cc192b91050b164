"""Runs the comparison: tunes each optimizer, times it, and sets the theory beside it."""

import functools
import numbers
import time
from typing import Any

import jax
import numpy as np
import optax

from jaxgd.analytic import Problem
from jaxgd.api.minimize import minimize
from jaxgd.comparison import entries
from jaxgd.comparison.entries import Entry
from jaxgd.comparison.results import Comparison, Standing
from jaxgd.comparison.rounds import Trial, tune
from jaxgd.comparison.tracking import hold
from jaxgd.core.vectors import coarsest_eps
from jaxgd.problem.options import Options
from jaxgd.solvers.optax_solver import is_sgd

_USUAL = (*entries.METHODS, optax.adam)


def compare(
    problem: Problem,
    optimizers: Any = _USUAL,
    *,
    target: float = 1e-4,
    learning_rate: Any = None,
    max_steps: int = 20_000,
    progress: bool = True,
) -> Comparison:
    """Tunes each optimizer by sweeps, and ranks them by their steps to a target error.

    A grid is only where tuning begins: it is widened while its winner lies on the edge, and then
    refined around the winner.

    Args:
        problem: From `jaxgd.analytic.problems` or `jaxgd.analytic.problem`.
        optimizers: A list, or a dict by name. Each is "descent", "heavy_ball" or "nesterov"; a
            function such as `optax.adam`, whose learning rate is tuned; a pair of either and a
            dict of more axes to tune; or a ready transformation, which runs as it is.
        target: The distance to the minimizer, as a share of the start's, that a run must reach
            and then keep for a quarter as long again, and at least ten steps. Where the
            minimum is flat, or a run finds one as low elsewhere, it is the gap in cost instead.
        learning_rate: The first grid of rates. By default it follows the problem's scale.
        max_steps: The most steps that a run may take.
        progress: False hides the bar that a long sweep shows.
    """
    if not isinstance(problem, Problem):
        raise TypeError(
            f"compare takes a problem with a known answer, not {problem!r:.60}. Make one with "
            "jaxgd.analytic.problem(cost, start, *data)."
        )
    if not (isinstance(target, numbers.Real) and 0 < target < 1):
        raise ValueError(f"target is a relative error between 0 and 1, not {target!r}.")
    Options(max_steps=max_steps)
    field = entries.read(problem, optimizers, learning_rate)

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
    return Standing(
        entry.name,
        trial.settings,
        float(trial.steps),
        float(trial.gradients),
        _seconds(problem, entry, trial) if trial.steps < np.inf else np.nan,
        _measured_contraction(trial, target),
        *((np.nan, np.nan, np.nan) if by_gap else _theory(problem, entry, trial, target)),
        float(trial.error),
        trial.history,
        trial.edges,
    )


def _seconds(problem: Problem, entry: Entry, trial: Trial) -> float:
    optimizer, settings = entry.optimizer, trial.settings
    optimizer = functools.partial(optimizer, **settings) if settings else optimizer
    options = {"steps": int(trial.steps), "history": False, "check": False, "progress": False}

    def once() -> float:
        began = time.perf_counter()
        fit = minimize(
            problem.cost, problem.start, *problem.data, optimizer=optimizer, fast=False, **options
        )
        jax.block_until_ready(fit.params)
        return time.perf_counter() - began

    return min(once() for _ in range(3))  # the first compiles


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
