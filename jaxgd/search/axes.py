"""An axis of a search, which widens or closes in around its winner."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.problem.settings import grid as grids

_FEWEST_POINTS = 7
_FINE = 0.02  # the width, on an axis's own scale, at which closing in ends
_SCALES = {  # to the scale on which a grid is even, back from it, and its bounds there
    "positive": (np.log, np.exp, (-80, 80)),
    "share": (lambda x: np.log(x / (1 - x)), lambda z: 1 / (1 + np.exp(-z)), (-80, 14)),
    "share or zero": (lambda x: -np.log1p(-x), lambda z: -np.expm1(-z), (0, 14)),
}


class Axis(NamedTuple):
    """Values to try. Without a scale they are choices, and stay as they are."""

    values: np.ndarray
    scale: str | None

    @classmethod
    def of(cls, name: str, given: Any) -> "Axis":
        values = grids.read(None, {name: given}, {}).settings[name]
        if values.dtype.kind != "f" or len(np.unique(values)) < 2:
            return cls(values, None)
        values = np.unique(values.astype(float))
        if name != "learning_rate" and values[0] >= 0 and values[-1] < 1:
            return cls(values, "share" if values[0] else "share or zero")
        return cls(values, "positive" if values[0] > 0 and values[-1] < np.inf else None)

    def on_edge(self, value: Any) -> bool:
        return self.scale is not None and value != 0 and value in (self.values[0], self.values[-1])

    @property
    def fine(self) -> bool:
        return self.scale is None or np.ptp(_SCALES[self.scale][0](self.values)) < _FINE

    def around(self, value: Any) -> "Axis":
        """Centred on the winner: wider if that was on the edge, and otherwise narrower."""
        if self.scale is None:
            return self
        to, back, bounds = _SCALES[self.scale]
        width, gap = np.ptp(to(self.values)), np.diff(to(self.values)).max()
        reach = width if self.on_edge(value) else max(gap, min(2 * gap, width / 4))
        count = max(len(self.values), _FEWEST_POINTS)
        offsets = (np.arange(count) - count // 2) / (count // 2)
        values = back(np.clip(to(value) + max(reach, _FINE / 4) * offsets, *bounds))
        return self._replace(values=np.where(offsets == 0, value, values))
