"""What `optax.sgd` does along one eigenvector of a quadratic, in closed form.

With `a` the learning rate times the eigenvalue, the error obeys a recurrence of second order. Its
roots are written `1 - u`, where `u² - p u + a = 0`, so that a root next to 1 keeps its digits.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.core.vectors import take

_VALUES_AT_ONCE = 2**20


class Recurrence(NamedTuple):
    """Arrays of one shape, with an entry for each eigenvalue."""

    first: np.ndarray  # the share of the error that the first step removes
    middle: np.ndarray  # the mean of the two roots
    spread: np.ndarray  # half the distance between them
    rings: np.ndarray  # they are complex: the error oscillates
    major: np.ndarray  # if they are real: u of the root that is larger in size
    decay: np.ndarray  # the logarithm of the larger size

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, a: np.ndarray, momentum: np.ndarray, nesterov: np.ndarray) -> "Recurrence":
        a, momentum, nesterov = np.broadcast_arrays(a, momentum, nesterov)
        first = a * (1 + momentum * nesterov)
        half_p = (1 - momentum + first) / 2
        middle, product = 1 - half_p, momentum * (1 - a * nesterov)
        # Two forms of one number. Each is free of cancellation where the other is not.
        square = np.where(middle > 0.5, half_p**2 - a, middle**2 - product)
        spread, rings = np.sqrt(abs(square)), square < 0
        large = half_p + spread
        small = np.where(a > 0, a / large, 0)
        major = np.where(middle > 0, small, large)
        real_decay = np.where(major < 1, np.log1p(-major), np.log(major - 1))
        decay = np.where(rings, np.log(product) / 2, real_decay)
        return cls(first, middle, spread, rings, major, decay)

    @np.errstate(all="ignore")
    def remaining(self, t: np.ndarray) -> np.ndarray:
        """The error after `t` steps, as a multiple of the first."""
        if not self.rings.any():
            return self._real(t)
        return np.where(self.rings, self._ringing(t), self._real(t))

    def _real(self, t: np.ndarray) -> np.ndarray:
        """`r^t + (e₁ - r) r^(t-1) (1 + q + ... + q^(t-1))`, with `q` the ratio of the roots."""
        apart = np.where(self.spread > 0, 2 * self.spread / abs(1 - self.major), 0)  # 1 - q
        missing = np.where(apart < 0.5, -np.expm1(t * np.log1p(-apart)), 1 - (1 - apart) ** t)
        series = np.where(apart > 0, missing / apart, t)  # t at critical damping
        shape = 1 - self.major + (self.major - self.first) * series
        return np.where(t > 0, _power(self.major, t - 1) * shape, 1)

    def _ringing(self, t: np.ndarray) -> np.ndarray:
        # An angle next to π would lose its digits, so the sign is taken out of it.
        sign, angle = np.where(self.middle < 0, -1, 1), np.arctan2(self.spread, abs(self.middle))
        lag = sign * (1 - self.middle - self.first) / self.spread
        return sign**t * np.exp(t * self.decay) * (np.cos(t * angle) + lag * np.sin(t * angle))


def _power(u: np.ndarray, t: np.ndarray) -> np.ndarray:
    return np.where(abs(u) < 0.5, np.exp(t * np.log1p(-u)), (1 - u) ** t)


@np.errstate(all="ignore")
def first_within(modes: Recurrence, parts: np.ndarray, target: float, hold: int) -> np.ndarray:
    """For each lane, the first of `hold` steps in a row with an error of at most `target`.

    `modes` and `parts`, which is the first error along each eigenvector, have shape (lanes, d).
    """
    found, t = np.full(len(parts), np.inf), np.zeros(len(parts))
    searching = np.flatnonzero(~(modes.rings & (modes.decay >= 0) & (parts != 0)).any(1))
    width = 2
    while len(searching):
        # A window of steps is searched one by one, since an error that rings can dip anywhere.
        width = max(2, min(2 * width, _VALUES_AT_ONCE // parts[searching].size))
        own, start = take(modes, searching), parts[searching, None]
        steps = t[searching, None] + np.arange(width + hold - 1)
        left = take(own, np.s_[:, None]).remaining(steps[..., None])
        squares = np.where(start == 0, 0, left * start) ** 2
        within = np.lib.stride_tricks.sliding_window_view(squares.sum(-1) <= target**2, hold, 1)
        hits = within.all(-1)
        hit = hits.any(1)
        found[searching[hit]] = t[searching[hit]] + hits[hit].argmax(1)
        even = (width - 1 - steps[:, width - 1] % 2).astype(int)
        leap = _safe_leap(own, squares[np.arange(len(even)), even], target)
        t[searching] += np.maximum(width, even + leap)
        searching = searching[~hit & (t[searching] < 2**52)]
    return found


def _safe_leap(modes: Recurrence, squares: np.ndarray, target: float) -> np.ndarray:
    """A number of steps, at least one, within which the error cannot fall to the target.

    With real roots, an error never falls faster than its larger root, counting from an even step.
    By Jensen's inequality the sum of such errors never falls faster than at their mean rate.
    """
    squares = np.where(modes.rings | np.isinf(modes.decay), 0, squares)
    total = squares.sum(1)
    fall = -2 * np.where(squares > 0, squares * modes.decay, 0).sum(1) / total
    leap = np.where(fall > 0, np.floor(np.log(total / target**2) / fall), np.inf)
    return np.where(total <= target**2, 1, np.maximum(1, leap))


@np.errstate(over="ignore", invalid="ignore")
def remaining_under(
    rates: np.ndarray, eigenvalues: np.ndarray, momentum: Any, nesterov: Any, steps: np.ndarray
) -> np.ndarray:
    """As `Recurrence.remaining`, with a rate for each step. The shape is (*lanes, *steps, d)."""
    wanted, places = np.unique(steps.astype(int), return_inverse=True)
    momentum, nesterov = np.broadcast_arrays(momentum[..., None], nesterov[..., None])
    error, velocity, found = np.ones_like(momentum * eigenvalues), 0.0, []
    for stretch in np.split(rates, wanted)[:-1]:
        if not momentum.any():
            blocks = 1 + len(stretch) * len(eigenvalues) // _VALUES_AT_ONCE
            for part in np.array_split(stretch, blocks):
                error = error * (1 - part[:, None] * eigenvalues).prod(0)
        for rate in stretch if momentum.any() else ():
            gradient = eigenvalues * error
            velocity = momentum * velocity + gradient
            error = error - rate * np.where(nesterov, gradient + momentum * velocity, velocity)
        found.append(error)
    return np.stack(found, -2)[..., places.reshape(steps.shape), :]
