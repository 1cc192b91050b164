"""Follows the cost from step to step, and tells divergence from a passing spike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.core.vectors import select

_STREAK = 10
FAR, VERY_FAR = 1e3, 1e6


class Trend(NamedTuple):
    first: jax.Array  # the cost at the start, on all the data
    lowest: jax.Array
    latest: jax.Array  # the latest that was finite
    step: jax.Array  # where that was seen
    slope: jax.Array  # its change for each step since the one before
    rises: jax.Array  # how many times in a row the cost has risen ever faster

    @classmethod
    def unseen(cls, cost: jax.ShapeDtypeStruct, first: Any) -> "Trend":
        """If `first` is NaN, it is taken to be the first cost that is seen."""
        nan = jnp.full((), jnp.nan, jnp.promote_types(cost.dtype, "f"))
        return cls(jnp.asarray(first, nan.dtype), nan, nan, jnp.int32(-1), nan, jnp.int32(0))

    def after(self, cost: jax.Array, step: jax.Array) -> "Trend":
        cost = cost.astype(self.first.dtype)
        slope = (cost - self.latest) / (step - self.step).astype(cost.dtype)
        rises = jnp.where((slope > 0) & ~(slope < self.slope), self.rises + 1, 0)
        first = jnp.where(jnp.isnan(self.first), cost, self.first)
        seen = Trend(first, jnp.fmin(self.lowest, cost), cost, step, slope, rises)
        return select(jnp.isfinite(cost) & (step > self.step), seen, self)

    @property
    def scale(self) -> jax.Array:
        """The size of the first cost, or of its fall so far."""
        return jnp.fmax(abs(self.first), self.first - self.lowest)

    def growth(self, cost: jax.Array) -> jax.Array:
        return (cost - self.first) / self.scale

    def diverging(self, outgrown: jax.Array) -> jax.Array:
        """A spike can be large, or steep for a while, but it is seldom both.

        `outgrown`: the parameters have doubled in size.
        """
        return (self.rises >= _STREAK) & outgrown & (self.growth(self.latest) > VERY_FAR)

    def overflowed(self, cost: jax.Array, size: jax.Array, noisy: bool) -> jax.Array:
        """Whether a `cost` that is not finite, at parameters of this `size`, came of growth."""
        far = abs(self.latest - self.first) > FAR * abs(self.first)
        rose = jnp.isfinite(self.first) if noisy else self.latest >= self.first
        leapt = jnp.isinf(cost) & rose & jnp.isfinite(size)
        huge = size > jnp.finfo(size.dtype).max ** 0.25
        return (self.step >= 0) & ((far & (self.first != 0)) | leapt | huge)
