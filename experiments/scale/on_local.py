"""The job on the local engine, with its journal, checkpoints and reports. The times are those of its own events."""

import json
import re
import sys
import tempfile
from pathlib import Path

from experiments.events import scalars
from experiments.scale import job
from fedsketch import Task, __version__
from fedsketch.engines import local
from fedsketch.reports import folder as run_folder
from fedsketch.settings import Settings
from fedsketch.tasks.classification import cross_entropy, score


def task_for(data: job.Data, clients: int) -> Task:
    return Task(
        build_model=job.network,
        loss=cross_entropy,
        score=score,
        client_data=data.of,
        train_size=clients * job.EXAMPLES,
        clients=clients,
        test_data=(data.test_images, data.test_labels),
        model="mlp",
    )


def settings_for(rounds: int, method: str, out: Path) -> Settings:
    """The engine clips the mean of a client's gradients, which is its move over `reach`."""
    reach = job.LOCAL_LR * job.STEPS
    return Settings.model_validate(
        {"task": "fashion-mnist", "method": method, "rounds": rounds, "eval_every": job.SCORE_EVERY, "out": out}
        | {"unit": "client", "clients_per_round": job.COHORT, "noise_multiplier": job.NOISE_MULTIPLIER}
        | {"local_steps": job.STEPS, "local_batch_size": job.BATCH, "local_lr": job.LOCAL_LR, "device": "cpu"}
        | {"clip_norm": job.CLIP_NORM / reach, "lr": reach, "lr_schedule": "constant", "momentum": 0}
        | {"hash_rounds": 1}  # as with the peers, sampled clients get the weights
    )


def _mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(folder: Path, rounds: int, method: str, clients: int) -> None:
    data, log = job.Data(folder), job.Log()
    before = _mib("VmRSS")
    out = local.run(settings_for(rounds, method, Path(tempfile.mkdtemp(dir=folder))), task_for(data, clients)).out
    peak, events = _mib("VmHWM") - before, scalars(out)
    log.ends = [event.wall_time for event in events["seconds/server"]]
    log.accuracies = [event.value for event in events["test/accuracy"]]
    summary = json.loads((out / run_folder.SUMMARY).read_text(encoding="utf-8"))
    log.save(folder, version=__version__, peak_mib=peak, upload_bytes=summary["upload_bytes"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
