"""Seconds a round of one client-level private job on Flower's simulation, on pfl and on the local engine. For Linux.

The Fashion-MNIST MLP: 1,000 clients of 60 examples, 50 a round, one local epoch in batches of 10, clipping, central
Gaussian noise, and a test score every 10 rounds. The time is the mean after round 10, on the CPU. pfl needs an
environment of its own, with `pip install pfl torch`. The larger population repeats the same 60,000 images.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from experiments.common import Row, machine, plot_bars, write_csv
from experiments.scale import job
from fedsketch.engines.flower.launcher import QUIET
from fedsketch.tasks import fashion_mnist

_LEAST_ACCURACY = 0.3  # three times chance
_PFL_ROUNDS, _FLOWER_ROUNDS = 30, 20  # their cohorts have one size, so fewer rounds give a steady mean
_OURS = {"fresh": "fedsketch", "none": "fedsketch uncompressed"}


def figures(log: Row, began: float) -> Row:
    """Refuses the time of a contender that did not learn."""
    ends, accuracies = log["ends"], log["accuracies"]
    if accuracies[-1] < _LEAST_ACCURACY:
        raise SystemExit(f"a contender did not train: its accuracy is {accuracies[-1]:.1%} after {len(ends)} rounds")
    return {
        "rounds": len(ends),
        "seconds_a_round": (ends[-1] - ends[job.SCORE_EVERY - 1]) / (len(ends) - job.SCORE_EVERY),
        "seconds_to_first_round": ends[0] - began,
        "accuracy_at_round_20": accuracies[1],
        "last_accuracy": accuracies[-1],
    } | {key: value for key, value in log.items() if key not in ("ends", "accuracies")}


def measure(name: str, clients: int, command: list[object], folder: Path, threads: int) -> Row:
    """In a process of its own."""
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    env = os.environ | QUIET | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": str(threads)}
    env |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    (folder / "log.json").unlink(missing_ok=True)
    began = time.time()
    done = subprocess.run(list(map(str, command)), env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stdout[-4000:]}")
    row = Row(contender=name, clients=clients) | figures(json.loads((folder / "log.json").read_text()), began)
    memory = f", {row['peak_mib']:.0f} MiB beyond the data and imports" if "peak_mib" in row else ""
    print(
        f"{name:23}{clients:8,} clients {1e3 * row['seconds_a_round']:7.1f} ms a round, start-up "
        f"{row['seconds_to_first_round']:4.1f} s, accuracy {row['accuracy_at_round_20']:.1%} at round 20{memory}",
        flush=True,
    )
    return row


def compare(rows: list[Row]) -> None:
    """Against each peer's fastest configuration, and against the smaller population."""
    for name in _OURS.values():
        small, large = (row for row in rows if row["contender"] == name)
        for peer in ("flower", "pfl"):
            if times := [row["seconds_a_round"] for row in rows if row["contender"].startswith(peer)]:
                small[f"times_faster_than_{peer}"] = ratio = min(times) / small["seconds_a_round"]
                print(f"{name}: {ratio:.1f}x faster a round than {peer}")
        slower, larger = (large[key] / small[key] for key in ("seconds_a_round", "peak_mib"))
        print(f"{name}: with {large['clients']:,} clients, {slower:.2f}x the time and {larger:.2f}x the memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pfl-python", type=Path, help="a Python that has pfl; without it pfl is not run")
    parser.add_argument("--no-flower", action="store_true")
    parser.add_argument("--rounds", type=int, choices=range(20, 1001, 10), metavar="20,30,...", default=50)
    parser.add_argument("--population", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="cores for each contender")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--out", type=Path, default=Path("results"))
    arguments = parser.parse_args()
    cores, rounds, rows = arguments.threads, arguments.rounds, list[Row]()
    torch.set_num_threads(cores)

    with tempfile.TemporaryDirectory(prefix="fedsketch-") as name:
        folder, tensors = Path(name), []
        for images, labels in fashion_mnist.load(arguments.data_dir):
            tensors += [fashion_mnist.scale(torch.tensor(images).float()), torch.tensor(labels).long()]
        job.Data.save(folder, *tensors)
        for method, label in _OURS.items():
            for clients in (job.CLIENTS, arguments.population):
                command = [sys.executable, "-m", "experiments.scale.on_local", folder, rounds, method, clients]
                rows.append(measure(label, clients, command, folder, cores))
        if python := arguments.pfl_python:
            script = ["-m", "experiments.scale.on_pfl", folder, min(rounds, _PFL_ROUNDS)]
            torchrun = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", cores]
            rows.append(measure("pfl, threads", job.CLIENTS, [python, *script], folder, cores))
            if cores > 1:
                rows.append(measure("pfl, processes", job.CLIENTS, [python, *torchrun, *script], folder, 1))
        else:
            print("pfl is not run: give --pfl-python")
        if not arguments.no_flower:
            command = [sys.executable, "-m", "experiments.scale.on_flower", folder, _FLOWER_ROUNDS, cores]
            rows.append(measure("flower", job.CLIENTS, command, folder, 1))

    compare(rows)
    rows = [row | machine(torch.device("cpu")) for row in rows]
    write_csv(arguments.out / "scale.csv", rows)
    shown = [row | {"population": f"{row['clients']:,} clients"} for row in rows]
    plot_bars(arguments.out / "scale.png", shown, "population", "contender", ["seconds_a_round"])


if __name__ == "__main__":
    main()
