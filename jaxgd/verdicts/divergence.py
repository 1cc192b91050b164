"""Follows the cost from step to step, and tells divergence from a passing spike."""

from typing import NamedTuple

import numpy as np

from jaxgd.core.backend import Array, select, xp

_STREAK = 10
FAR, VERY_FAR = 1e3, 1e6


class Trend(NamedTuple):
    first: Array  # the cost at the start, on all the data
    lowest: Array
    latest: Array  # the latest that was finite
    step: Array  # where that was seen
    slope: Array  # its change for each step since the one before
    rises: Array  # how many times in a row the cost has risen ever faster

    @classmethod
    def unseen(cls, first: Array) -> "Trend":
        """If `first` is NaN, it is taken to be the first cost that is seen."""
        nan, zero = xp.full_like(first, np.nan), xp.zeros_like(first, np.int32)
        return cls(first, nan, nan, zero - 1, nan, zero)

    def after(self, cost: Array, step: Array) -> "Trend":
        cost = cost.astype(self.first.dtype)
        slope = (cost - self.latest) / (step - self.step).astype(cost.dtype)
        rises = xp.where((slope > 0) & ~(slope < self.slope), self.rises + 1, 0)
        first = xp.where(xp.isnan(self.first), cost, self.first)
        seen = Trend(first, xp.fmin(self.lowest, cost), cost, step, slope, rises)
        return select(xp.isfinite(cost) & (step > self.step), seen, self)

    @property
    def scale(self) -> Array:
        """The size of the first cost, or of its fall so far."""
        return xp.fmax(abs(self.first), self.first - self.lowest)

    def growth(self, cost: Array) -> Array:
        return (cost - self.first) / self.scale

    def diverging(self, outgrown: Array) -> Array:
        """A spike can be large, or steep for a while, but it is seldom both.

        `outgrown`: the parameters have doubled in size.
        """
        return (self.rises >= _STREAK) & outgrown & (self.growth(self.latest) > VERY_FAR)

    def overflowed(self, cost: Array, size: Array, noisy: bool) -> Array:
        """Whether a `cost` that is not finite, at parameters of this `size`, came of growth."""
        far = abs(self.latest - self.first) > FAR * abs(self.first)
        rose = xp.isfinite(self.first) if noisy else self.latest >= self.first
        leapt = xp.isinf(cost) & rose & xp.isfinite(size)
        huge = size > np.finfo(size.dtype).max ** 0.25
        return (self.step >= 0) & ((far & (self.first != 0)) | leapt | huge)
