"""Ranks settings by their mean over seeds, and over the data of `each`."""

from typing import NamedTuple

import numpy as np

from jaxgd.problem.settings.grid import Grid, classes


class Tally(NamedTuple):
    """For each setting, over its seeds. The mean and the spread are of the sound lanes."""

    mean: np.ndarray
    spread: np.ndarray  # the sample standard deviation
    failures: np.ndarray
    seeds: np.ndarray

    def order(self) -> np.ndarray:
        """Best first. A setting that fails on some seeds ranks below any that does not."""
        return np.lexsort((self.mean, self.failures / self.seeds))


def setting_numbers(grid: Grid) -> np.ndarray:
    """For each lane, a number that it shares with those that differ only in an averaged axis."""
    return classes(
        (c for name, c in grid.settings.items() if name not in grid.averaged), grid.lanes
    )


def tally(setting: np.ndarray, values: np.ndarray, sound: np.ndarray) -> Tally:
    sound = sound & np.isfinite(values)
    values = np.where(sound, values, 0).astype(float)
    seeds, count = np.bincount(setting), np.bincount(setting, sound).astype(int)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.bincount(setting, values) / count
        squares = np.bincount(setting, np.where(sound, values - mean[setting], 0) ** 2)
        spread = np.sqrt(squares / np.maximum(count - 1, 0))
    return Tally(mean, spread, seeds - count, seeds)


def incomparable(axes: tuple[str, ...]) -> ValueError:
    return ValueError(
        f"The cost itself changes along {', '.join(axes)}, so its values cannot rank the lanes: "
        "the smallest penalty or the easiest data would win. Pass score=, such as a validation "
        "loss."
    )
