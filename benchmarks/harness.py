"""Times jaxgd beside its peers: same process, same data, answers checked."""

import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np


@dataclass(frozen=True)
class Race:
    """One row of the table. Each contestant is a call without arguments that returns its answer."""

    title: str
    ours: Callable
    peers: dict[str, Callable]
    target: float
    tolerance: float = 1e-3  # the largest relative difference between our answer and a peer's


JOBS = {}


def job(name, *platforms):
    """Registers a generator of races under a name, for the platforms where it means something."""

    def register(races):
        JOBS[name] = races, platforms
        return races

    return register


def timed(call):
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return answer, time.perf_counter() - start


def measure(call, budget=3.0):
    """The answer, the first call's seconds, and the median of 3 to 25 warm calls (1 if slow)."""
    answer, first = timed(call)
    warm = [timed(call)[1]]
    while warm[0] < 20 and (len(warm) < 3 or (sum(warm) < budget and len(warm) < 25)):
        warm.append(timed(call)[1])
    return answer, first, statistics.median(warm)


def peak_memory(call):
    """The megabytes that one call takes beyond what is held already, as text."""
    device = jax.devices()[0]
    if before := device.memory_stats():  # a GPU's peak cannot be reset, so it may be an older one
        jax.block_until_ready(call())
        peak = device.memory_stats()["peak_bytes_in_use"]
        return f"≤{(peak - before['bytes_in_use']) / 1e6:.0f} MB"
    status = Path("/proc/self/status")
    if not status.exists():
        return "unknown"

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])

    status.with_name("clear_refs").write_text("5")  # resets the peak
    held = peak()
    jax.block_until_ready(call())
    return f"{(peak() - held) / 1e3:.0f} MB"


def difference(ours, theirs):
    ours, theirs = (
        np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(answer)])
        for answer in (ours, theirs)
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def seconds(value):
    return f"{value:.3g} s" if value >= 0.9995 else f"{value * 1e3:.3g} ms"


def run(name, race):
    """Prints the race's times and its ratio to the fastest peer. Returns whether answers agree."""
    answer, first, warm = measure(race.ours)
    print(f"job {name}: {race.title}")
    print(f"  {'jaxgd':<26} {seconds(warm):>9}   first call {seconds(first):>9}", end="")
    print(f"   memory {peak_memory(race.ours)}", flush=True)
    fastest, agree = np.inf, True
    for peer, call in race.peers.items():
        theirs, peer_first, peer_warm = measure(call)
        apart = difference(answer, theirs)
        fastest, agree = min(fastest, peer_warm), agree and apart <= race.tolerance
        print(
            f"  {peer:<26} {seconds(peer_warm):>9}   first call {seconds(peer_first):>9}"
            f"   answers differ by {apart:.0e}"
        )
    ratio = fastest / warm
    outcome = ("met" if ratio >= race.target else "MISSED") if agree else "ANSWERS DISAGREE"
    print(f"  ratio {ratio:.3g}x, target {race.target:g}x: {outcome}", flush=True)
    return agree
