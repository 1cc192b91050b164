"""Follows the cost from step to step, and tells divergence from a passing spike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.core.vectors import select

_STREAK = 10
_FAR, _VERY_FAR = 1e3, 1e6


class Trend(NamedTuple):
    first: jax.Array  # the cost at the start
    lowest: jax.Array
    latest: jax.Array  # the latest that was finite
    step: jax.Array  # where that was seen
    slope: jax.Array  # its change for each step since the one before
    rises: jax.Array  # how many times in a row the cost has risen ever faster

    @classmethod
    def unseen(cls, cost: jax.ShapeDtypeStruct) -> "Trend":
        nan = jnp.full((), jnp.nan, jnp.promote_types(cost.dtype, "f"))
        return cls(nan, nan, nan, jnp.int32(-1), nan, jnp.int32(0))

    def after(self, cost: jax.Array, step: jax.Array) -> "Trend":
        cost = cost.astype(self.first.dtype)
        slope = (cost - self.latest) / (step - self.step).astype(cost.dtype)
        rises = jnp.where((slope > 0) & ~(slope < self.slope), self.rises + 1, 0)
        first = jnp.where(self.step < 0, cost, self.first)
        seen = Trend(first, jnp.fmin(self.lowest, cost), cost, step, slope, rises)
        return select(jnp.isfinite(cost) & (step > self.step), seen, self)

    @property
    def growth(self) -> jax.Array:
        """How far the cost is above its start, in units of its size and of its fall so far."""
        return (self.latest - self.first) / jnp.maximum(abs(self.first), self.first - self.lowest)

    def diverging(self, outgrown: jax.Array, last: jax.Array, noisy: bool) -> jax.Array:
        """`outgrown`: the parameters have doubled in size. `last`: the budget ends here.

        A spike can be large, or steep for a while, but it is seldom both. So both are needed,
        except where the run ends and cannot show more.
        """
        steady = (self.rises >= _STREAK) & (self.growth > 0)
        at_the_end = (outgrown & (self.growth > _FAR)) | (steady & (not noisy))
        return (steady & outgrown & (self.growth > _VERY_FAR)) | (last & at_the_end)

    def overflowed(self, cost: jax.Array, size: jax.Array) -> jax.Array:
        """Whether a `cost` that is not finite, at parameters of this `size`, came of growth."""
        far = abs(self.latest - self.first) > _FAR * abs(self.first)
        leapt = jnp.isinf(cost) & (self.latest >= self.first)
        huge = size > jnp.finfo(size.dtype).max ** 0.25
        return (self.step >= 0) & ((far & (self.first != 0)) | (leapt & jnp.isfinite(size)) | huge)
