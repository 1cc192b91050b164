"""Many independent curve fits in one call."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks.curve_fits import COSTS, decay
from benchmarks.harness import Race, job
from benchmarks.jobs.descent import compiled


def decays(count, points):
    rng, t = np.random.default_rng(0), np.linspace(0, 4, points, dtype="f")
    truth = rng.uniform([1, 0.4, 0], [4, 1.5, 1], (count, 3)).T[..., None]
    return t, (decay(truth, t, np) + 0.05 * rng.normal(size=(count, points))).astype("f")


@job("19", "cpu", "gpu")
def many_fits():
    import optimistix

    start = jnp.array([1.0, 1.0, 0.0])

    def by_optimistix(t, y):
        solver = optimistix.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
        return optimistix.least_squares(
            lambda p, _: decay(p, t) - y, solver, start, throw=False
        ).value

    for count, points in ((20_000, 40), (1_500, 333)):
        t, Y = jax.device_put(decays(count, points))
        yield Race(
            f"{count:,} decay fits of {points} points",
            lambda t=t, Y=Y: jaxgd.sweep(COSTS[decay], start, t, jaxgd.each(Y)).params,
            {"optimistix, vmapped": compiled(jax.vmap(by_optimistix, (None, 0)), t, Y)},
            target=10,
        )
