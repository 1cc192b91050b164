"""Quasi-random points, which cover a space more evenly than random ones, or than a grid's few."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgd.problem.options import check_seeds
from jaxgd.problem.settings.grid import plain
from jaxgd.search.axes import Axis
from jaxgd.search.rounds import Axes

MOST_POINTS = 10**6


def sample(space: Mapping[str, Any], n: int, *, seed: int = 0) -> list[dict[str, Any]]:
    """`n` points of a scrambled Sobol sequence, for `over`. A longer sample begins with these.

    Args:
        space: For each name, one of SciPy's distributions, or a list of equally likely values.
    """
    check_count("n", n)
    check_seeds(seed)
    return points(read_space(space), n, seed)


def read_space(space: Any) -> Axes:
    if not (isinstance(space, Mapping) and space):
        raise TypeError(
            "A space maps each name to a distribution or a list, as in "
            f'{{"learning_rate": scipy.stats.loguniform(1e-5, 1)}}, not {space!r:.60}.'
        )
    return {name: Axis.within(name, given) for name, given in space.items()}


def check_count(name: str, count: Any) -> None:
    is_whole = isinstance(count, numbers.Integral) and not isinstance(count, bool)
    if not (is_whole and 1 <= int(count) <= MOST_POINTS):
        raise ValueError(f"{name} must be a whole number from 1 to {MOST_POINTS:,}, not {count!r}.")


def points(axes: Axes, n: int, seed: Any) -> list[dict[str, Any]]:
    from scipy.stats import qmc

    sobol = qmc.Sobol(len(axes), rng=np.random.default_rng(seed))
    shares = sobol.random_base2(int(n - 1).bit_length())[:n].T
    columns = [axis.at(own) for axis, own in zip(axes.values(), shares, strict=True)]
    return [dict(zip(axes, map(plain, row), strict=True)) for row in zip(*columns, strict=True)]
