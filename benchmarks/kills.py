"""Kills runs at random moments, some during a save, and checks that each resumes exactly."""

import argparse
import functools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

_random = np.random.default_rng(0)
X = _random.normal(size=(1000, 16)).astype(np.float32)
y = np.sin(X @ _random.normal(size=16) / 4).astype(np.float32)


def start(key):
    return {"hidden": jax.random.normal(key, (16, 32)) / 4, "out": jnp.zeros(32)}


def cost(params, X, y):
    return jnp.mean((jnp.tanh(X @ params["hidden"]) @ params["out"] - y) ** 2)


def run_sweep(steps, **options):
    """Has all that a resumed run could get wrong: shuffles, moments, pruning, a smaller batch."""
    over = {"learning_rate": np.geomspace(1e-4, 0.1, 7), "seed": [0, 1]}
    common = {"optimizer": optax.adam, "batch_size": 128, "steps": steps}
    return jaxgd.sweep(cost, start, X, y, over=over, prune=True, **common, **options)


def run_minimize(steps, **options):
    common = {"optimizer": optax.adam, "batch_size": 128, "steps": 3 * steps}
    return jaxgd.minimize(cost, start, X, y, **common, **options)


JOBS = {"sweep": run_sweep, "minimize": run_minimize}


def identical(ours, theirs):
    """Whether two results are the same in every bit: parameters, state, history and verdicts."""

    def bits(result):
        leaves, structure = jax.tree.flatten(result)
        arrays = map(np.asarray, leaves)
        return structure, [(array.dtype, array.shape, array.tobytes()) for array in arrays]

    return bits(ours) == bits(theirs)


def start_worker(job, steps, folder):
    """A process that saves after every chunk. Returns once it is under way."""
    command = [sys.executable, "-m", "benchmarks.kills", "--steps", str(steps)]
    command += ["--worker", job, str(folder)]
    worker = subprocess.Popen(command, cwd=Path(__file__).parents[1])
    while worker.poll() is None and not any(folder.glob("jaxgd-checkpoint-*")):
        time.sleep(0.002)
    return worker


def stopped_in_a_save(worker, folder, delay):
    """Stops the worker if it is saving, so that the save cannot end before the kill lands."""
    if not any(folder.glob("*-tmp*")):
        return False
    time.sleep(delay % 0.02 * random.random())  # so that it is not always the same moment
    worker.send_signal(signal.SIGSTOP)
    if worker.returncode is None:
        os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    if not (saving := any(folder.glob("*-tmp*"))):
        worker.send_signal(signal.SIGCONT)
    return saving


def kill(job, steps, folder, delay, saving):
    """Kills a worker after `delay` seconds, or in the first save after that. False if too late."""
    with start_worker(job, steps, folder) as worker:
        time.sleep(delay)
        while saving and worker.poll() is None and not stopped_in_a_save(worker, folder, delay):
            time.sleep(0.001)
        worker.kill()
    if worker.returncode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"the worker failed with status {worker.returncode}")
    return worker.returncode != 0


def trials(job, steps, count, seed):
    """For each kill: the share that was saved, if it cut a save short, and if all was exact."""
    chance, run = random.Random(f"{job} {seed}"), functools.partial(JOBS[job], steps)
    expected = run()
    began = time.perf_counter()
    run()
    span = 2 * (time.perf_counter() - began)
    while count:
        with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", jaxgd.CheckpointWarning)
            if not kill(job, steps, Path(name), chance.uniform(0, span), saving=count % 2):
                span /= 2
                continue
            saved = any(Path(name).glob("jaxgd-checkpoint-??????"))
            done = np.sum(jaxgd.load(name).steps) if saved else 0
            exact = identical(run(checkpoint=name), expected)
            cut_short = any("cut short" in str(warning.message) for warning in said)
        count -= 1
        yield done / np.sum(expected.steps), cut_short, exact


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        job, folder = arguments.worker
        JOBS[job](arguments.steps, checkpoint=folder, checkpoint_every=0)
        return
    results = []
    for job, count in (("sweep", (arguments.kills + 1) // 2), ("minimize", arguments.kills // 2)):
        for share, cut_short, exact in trials(job, arguments.steps, count, arguments.seed):
            moment = "during a save" if cut_short else "between saves"
            verdict = "identical" if exact else "DIFFERENT"
            print(f"{job:<9} killed {moment}, {share:4.0%} saved: {verdict}", flush=True)
            results.append((cut_short, exact))
    saving, exact = np.sum(results, axis=0)
    print(f"{exact} of {len(results)} resumed to the identical result; {saving} died in a save")
    sys.exit(int(exact < len(results)))


if __name__ == "__main__":
    main()
