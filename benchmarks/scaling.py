"""Times sweeps on one, two and four CPU devices, and measures what checkpoints cost."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks.harness import measure, seconds, timed
from jaxgd.runtime.watchers import identity
from jaxgd.runtime.watchers.checkpoints import Checkpointer


def table(rows, columns):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, columns)).astype(np.float32)
    return X, np.float32(X @ random.normal(size=columns) + random.normal(size=rows) > 0)


def logistic(rows, columns):
    cost = functools.partial(jaxgd.costs.logistic, lam=rows / 100)
    return cost, jaxgd.Linear.zeros(columns), *jax.device_put(table(rows, columns))


def network(width, lanes, steps, **options):
    def start(key):
        return {"hidden": jax.random.normal(key, (64, width)) / 8, "out": jnp.zeros(width)}

    def cost(params, X, y):
        logits = jnp.tanh(X @ params["hidden"]) @ params["out"]
        return optax.sigmoid_binary_cross_entropy(logits, y).mean()

    options |= {"optimizer": optax.adam, "batch_size": 128, "steps": steps}
    rates = np.geomspace(1e-5, 0.1, lanes)
    return jaxgd.sweep(cost, start, *table(20_000, 64), learning_rate=rates, **options)


def jobs():
    tiny, middling, (cost, start, *data) = (
        logistic(50, 2),
        logistic(2000, 30),
        logistic(200_000, 50),
    )
    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    data = jax.device_put(data, rows)
    return {
        "256 rates, 50×2 logistic, 10,000 steps": lambda: jaxgd.sweep(
            *tiny, learning_rate=np.geomspace(1e-3, 1, 256), steps=10_000
        ),
        "64 rates, 2,000×30 logistic, to convergence": lambda: jaxgd.sweep(
            *middling, learning_rate=np.geomspace(0.05, 10, 64)
        ),
        "32 rates, network with Adam, 300 steps": lambda: network(64, 32, 300),
        "one run, 200,000×50 sharded rows, 50 steps": lambda: jaxgd.minimize(
            cost, start, *data, learning_rate=1.0, steps=50
        ),
    }


def scaling(counts):
    """JAX fixes its CPU devices at start-up, so each count has a process of its own."""
    command = [sys.executable, "-m", "benchmarks.scaling", "here"]
    columns = []
    for count in counts:
        environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu"}
        lines = subprocess.check_output(command, env=environment, text=True).splitlines()[1:]
        columns.append(dict(line.split("\t") for line in lines))
    print(f"{'CPU devices':<46}" + "".join(f"{count:>20}" for count in counts))
    for title in columns[0]:
        times = [float(column[title]) for column in columns]
        print(f"{title:<46}" + "".join(f"{seconds(t):>12} {times[0] / t:6.2f}x" for t in times))


def checkpoints(duration, width):
    """Times the checkpoints' own code, which two whole runs would lose in their noise."""
    run, spent = functools.partial(network, width, 32), []

    def clocked(method):
        def call(*args):
            answer, took = timed(lambda: method(*args))
            spent.append(took)
            return answer

        return call

    run(1)
    steps = int(200 * duration / (timed(lambda: run(201))[1] - timed(lambda: run(1))[1]))
    methods = {name: clocked(getattr(Checkpointer, name)) for name in ("resume", "save")}
    digests = mock.patch.object(identity, "identify", clocked(identity.identify))
    with (
        mock.patch.multiple(Checkpointer, **methods),
        digests,
        tempfile.TemporaryDirectory() as folder,
    ):
        _, whole = timed(lambda: run(steps, checkpoint=folder))
        added, parts = sum(spent), ", ".join(map(seconds, spent))
        *_, last = sorted(Path(folder).glob("jaxgd-checkpoint-*"))
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        _, again = timed(lambda: run(steps, checkpoint=folder))
    print(f"32 networks of width {width}, {steps:,} steps: {seconds(whole)}")
    print(f"  {int(last.name[-6:])} saves, and a folder of {size / 1e6:.1f} MB")
    print(f"  checkpoints took {seconds(added)}: {added / whole:.2%} of the run, target under 2%")
    print(f"  the digests, opening the folder, and each save: {parts}")
    print(f"  the same call again returned in {seconds(again)}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("part", choices=["devices", "checkpoints", "here"])
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 4], help="of devices")
    parser.add_argument("--seconds", type=float, default=100, help="of the run that is saved")
    parser.add_argument("--width", type=int, default=256, help="of the networks that are saved")
    arguments = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}")
    if arguments.part == "devices":
        scaling(arguments.counts)
    elif arguments.part == "checkpoints":
        checkpoints(arguments.seconds, arguments.width)
    else:
        for title, call in jobs().items():
            print(title, measure(call, budget=2.0)[2], sep="\t")


if __name__ == "__main__":
    main()
