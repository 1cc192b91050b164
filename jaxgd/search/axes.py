"""An axis of a search, which widens or closes in around its winner."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgd.problem.settings import grid as grids

_FEWEST_POINTS = 7
_FINE = 0.02  # the width, on an axis's own scale, at which closing in ends
_TAIL = 1e-9  # of a distribution, which is left out so that every value is finite


class Scale(NamedTuple):
    """That on which an axis's values are spread evenly."""

    to: Callable[[Any], Any]
    back: Callable[[Any], Any]
    bounds: tuple[float, float]  # on that scale
    cdf: Callable[[Any], Any] | None = None  # for integers, each of which has a stretch of it


_POSITIVE = Scale(np.log, np.exp, (-80, 80))
_SHARE = Scale(lambda x: np.log(x / (1 - x)), lambda z: 1 / (1 + np.exp(-z)), (-80, 14))
_SHARE_OR_ZERO = Scale(lambda x: -np.log1p(-x), lambda z: -np.expm1(-z), (0, 14))


class Axis(NamedTuple):
    """Values to try. Without a scale they are choices, and stay as they are."""

    values: np.ndarray
    scale: Scale | None

    @classmethod
    def of(cls, name: str, given: Any) -> "Axis":
        """A list of floats is only where the search begins."""
        axis = cls.within(name, given)
        if axis.scale or axis.values.dtype.kind != "f" or len(np.unique(axis.values)) < 2:
            return axis
        values = np.unique(axis.values.astype(float))
        if name != "learning_rate" and values[0] >= 0 and values[-1] < 1:
            return cls(values, _SHARE if values[0] else _SHARE_OR_ZERO)
        return cls(values, _POSITIVE if values[0] > 0 and values[-1] < np.inf else None)

    @classmethod
    def within(cls, name: str, given: Any) -> "Axis":
        """The search keeps to a distribution's range, or to a list's own values."""
        if not grids.is_distribution(given):
            return cls(grids.read(None, {name: given}, {}).settings[name], None)
        quantile = given.ppf if hasattr(given, "ppf") else given.icdf
        is_discrete = hasattr(getattr(given, "dist", None), "pmf")
        is_discrete |= "DiscreteDistribution" in (kind.__name__ for kind in type(given).__mro__)
        if callable(given) or np.shape(middle := quantile(0.5)) or not np.isfinite(middle):
            raise ValueError(
                f"The distribution of {name} needs its parameters, each one valid number, as in "
                "scipy.stats.loguniform(1e-5, 1)."
            )

        def to(values: Any) -> Any:
            return (given.cdf(values) + given.cdf(values - is_discrete)) / 2

        def back(shares: Any) -> Any:
            return np.asarray(quantile(shares)).astype(int if is_discrete else float)

        bounds = _TAIL, 1 - _TAIL
        return cls(
            back(np.linspace(*bounds, 9)),
            Scale(to, back, bounds, given.cdf if is_discrete else None),
        )

    def on_edge(self, value: Any) -> bool:
        return self.scale is not None and value != 0 and value in (self.values[0], self.values[-1])

    def nearest(self, value: Any) -> Any:
        """Of its own values."""
        if self.scale is None:
            return value
        return self.values[abs(self.scale.to(self.values) - self.scale.to(value)).argmin()]

    @property
    def fine(self) -> bool:
        return self.scale is None or np.ptp(self.scale.to(self.values)) < _FINE

    def at(self, shares: np.ndarray) -> np.ndarray:
        """The values at these shares, from 0 to 1, of the way along it."""
        if self.scale is None:
            return self.values[(shares * len(self.values)).astype(int)]
        ends = self.values[[0, -1]]
        low, high = (
            self.scale.to(ends)
            if self.scale.cdf is None
            else self.scale.cdf(ends - np.array([1, 0]))
        )
        return self.scale.back(np.clip(low + shares * (high - low), *self.scale.bounds))

    def around(self, value: Any) -> "Axis":
        """Centred on the winner: wider if that was on the edge, and otherwise narrower."""
        if self.scale is None:
            return self
        to, back, bounds, _ = self.scale
        places = to(self.values)
        width, gap = np.ptp(places), np.diff(places).max()
        # A winner at the end of the scale has nowhere further to go.
        is_open = [places[0] > bounds[0] + 1e-6, places[-1] < bounds[1] - 1e-6]
        widens = self.on_edge(near := self.nearest(value)) and is_open[int(near == self.values[-1])]
        reach = width if widens else max(gap, min(2 * gap, width / 4))
        count = max(len(self.values), _FEWEST_POINTS)
        offsets = (np.arange(count) - count // 2) / (count // 2)
        values = back(np.clip(to(value) + max(reach, _FINE / 4) * offsets, *bounds))
        return self._replace(values=np.where(offsets == 0, value, values))
