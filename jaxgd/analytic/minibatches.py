"""The exact second moments of `optax.sgd` on batches that are drawn with replacement.

Along the Hessian's eigenvectors, a step is `z += F z + b ξ`. The state `z` is the error, and with
momentum also the velocity times the rate. The batch's noise `ξ` is linear in `(*error, 1)`, and is
independent of it. So the upper triangle of `E[z zᵀ]` obeys a linear recurrence.
"""

from typing import NamedTuple

import numpy as np

from jaxgd.analytic.row_moments import MOST_PARAMETERS, Noise

_DENSE_UP_TO = 100  # entries of a covariance, beyond which ARPACK finds one eigenvalue sooner


class Lane(NamedTuple):
    rate: float
    size: float  # of a batch
    momentum: float
    nesterov: bool

    def increments(self, eigenvalues: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`F` for each eigenvalue, shape (r, 2, 2), and `b`."""
        a, beta = self.rate * eigenvalues, self.momentum
        push, carry = (1 + beta, beta**2) if self.nesterov else (1, beta)
        rows = [[-push * a, np.full_like(a, -carry)], [a, np.full_like(a, beta - 1)]]
        return np.moveaxis(np.array(rows), -1, 0), self.rate * np.array([-push, 1])


def refuse_large(parameters: int, momentum: np.ndarray) -> None:
    if momentum.any() and MOST_PARAMETERS >= parameters > MOST_PARAMETERS // 2:
        raise ValueError(
            f"With momentum, the expected cost is limited to {MOST_PARAMETERS // 2} parameters, "
            f"and the cost has {parameters}. Simulate it with a sweep over seeds."
        )


@np.errstate(over="ignore", invalid="ignore")
def expected_gap(noise: Noise, lane: Lane, error: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """After each of these numbers of steps, from this `error` along the eigenvectors."""
    r, parts = len(error), 2 if lane.momentum else 1
    p, q = np.triu_indices(parts * r + 1)
    z = np.r_[error, np.zeros((parts - 1) * r), 1]
    weights = np.r_[noise.eigenvalues / 2, np.zeros((parts - 1) * r + 1)][p] * (p == q)
    # Each step count is split in two, so that a long list has few distinct halves.
    bits = int(steps.max(initial=0)).bit_length()
    (low, at_low), (high, at_high) = (
        np.unique(half, return_inverse=True) for half in np.divmod(steps, 2 ** (bits // 2))[::-1]
    )
    left, right = np.tile(weights, (len(low), 1)), np.tile(z[p] * z[q], (len(high), 1))
    change = _moment_increment(noise, lane, parts)  # of 2**bit steps
    for bit in range(bits):
        change = 2 * change + change @ change if bit else change
        if bit < bits // 2:
            own = (low >> bit) % 2 == 1
            left[own] += left[own] @ change
        else:
            own = (high >> (bit - bits // 2)) % 2 == 1
            right[own] += right[own] @ change.T
    if len(low) * len(high) <= 4 * len(steps):
        gaps = (left @ right.T)[at_low, at_high]
    else:
        gaps = np.einsum("ij,ij->i", left[at_low], right[at_high])
    return np.where(np.isfinite(gaps), gaps.clip(0), np.inf)


def _moment_increment(noise: Noise, lane: Lane, parts: int) -> np.ndarray:
    """What a step adds to the upper triangle of `E[z zᵀ]`, as a matrix. `z` ends with a one."""
    r, (blocks, b) = len(noise.eigenvalues), lane.increments(noise.eigenvalues)
    n = parts * r + 1
    F, one = np.zeros((n, n)), np.eye(n)
    F[:-1, :-1] = np.block([[np.diag(blocks[:, i, j]) for j in range(parts)] for i in range(parts)])
    s, t = np.triu_indices(n)
    p, q = s[:, None], t[:, None]
    gain = np.r_[b[:parts].repeat(r), 0]
    mode = np.r_[np.tile(np.arange(r), parts), r]
    is_read = np.r_[np.ones(r), np.zeros((parts - 1) * r), 1]  # the noise ignores the velocity

    def term(s: np.ndarray, t: np.ndarray) -> np.ndarray:
        scale = gain[p] * gain[q] / lane.size * (is_read[s] * is_read[t])
        drawn = scale * noise.between(mode[p], mode[s], mode[q], mode[t])
        return F[p, s] * (one[q, t] + F[q, t]) + one[p, s] * F[q, t] + drawn

    return term(s, t) + term(t, s) * (s != t)


def long_run_gap(noise: Noise, lane: Lane) -> float:
    """For a rate below the stability limit."""
    j, k = np.triu_indices(r := len(noise.eigenvalues))
    response = _response(noise, lane)
    loop, forcing = response[:, None] * _coupling(noise), response * noise.between(j, r, k, r)
    # In these units each entry is a share of the cost, however the columns are scaled.
    unit = np.sqrt(noise.eigenvalues[j] * noise.eigenvalues[k])
    shares = np.linalg.solve(np.eye(len(j)) - unit[:, None] * loop / unit, unit * forcing)
    return float(shares[j == k].sum() / 2)


def stability_limit(noise: Noise, lane: Lane, full_batch: float) -> float:
    """The rate at which noise, fed back through the steps, stops shrinking."""
    from scipy.optimize import brentq

    j, k = np.triu_indices(len(noise.eigenvalues))
    unit = np.sqrt(noise.eigenvalues[j] * noise.eigenvalues[k])
    coupling = unit[:, None] * _coupling(noise) / unit

    def excess(rate: float) -> float:
        loop = _response(noise, lane._replace(rate=rate))[:, None] * coupling
        return 1 - 2 / (1 + _spectral_radius(loop, j == k))

    if not coupling.any() or excess(high := full_batch * (1 - 1e-9)) <= 0:
        return full_batch
    while excess(low := high / 16) > 0:
        high = low
    return float(brentq(excess, low, high, xtol=low * 1e-12))  # pyright: ignore


def _coupling(noise: Noise) -> np.ndarray:
    """From the error's covariance to that of one row's noise, both as upper triangles."""
    s, t = np.triu_indices(len(noise.eigenvalues))
    j, k = s[:, None], t[:, None]
    return noise.between(j, s, k, t) + noise.between(j, t, k, s) * (s != t)


def _response(noise: Noise, lane: Lane) -> np.ndarray:
    """Each entry of the error's stationary covariance, for a unit of one row's noise there."""
    (F, b), one = lane.increments(noise.eigenvalues), np.eye(2)
    j, k = np.triu_indices(len(F))
    stein = np.einsum("nac,nbd->nabcd", F[j], one + F[k]) + np.einsum("ac,nbd->nabcd", one, F[k])
    return np.linalg.solve(stein.reshape(-1, 4, 4), -np.kron(b, b))[:, 0] / lane.size


def _spectral_radius(matrix: np.ndarray, guess: np.ndarray) -> float:
    if len(matrix) <= _DENSE_UP_TO:
        return abs(np.linalg.eigvals(matrix)).max()
    from scipy.sparse.linalg import eigs

    return abs(eigs(matrix, 1, v0=guess * 1.0, return_eigenvectors=False)[0])  # pyright: ignore
