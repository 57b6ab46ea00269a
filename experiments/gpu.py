"""The doctor, then every GPU test and benchmark, in one command.

`--data-dir DIR` says where Fashion-MNIST is. Results go under $OUT, or else results/gpu.
Neither Flower nor MPI is needed.
"""

import os
import subprocess
import sys
import time
from pathlib import Path


def _fails(*step: str) -> bool:
    """Each step has a process of its own, so a missing package or a crashed kernel stops only that one."""
    return subprocess.run([sys.executable, *step]).returncode != 0


def main() -> None:
    failed = ["doctor"] * _fails("-m", "fedsketch.commands.doctor")
    if _fails("-c", "import torch; raise SystemExit(not torch.cuda.is_available())"):
        sys.exit("torch sees no CUDA device")
    out = Path(os.environ.get("OUT", "results/gpu"))
    training = ["--task=fashion-mnist", "--device=cuda", f"--out={out}/run-{time.time_ns()}", *sys.argv[1:]]
    steps = [
        ["pytest", "-q", "-m", "gpu", "--continue-on-collection-errors"],
        ["fedsketch", "run", *training],
        ["torch.distributed.run", "--nproc_per_node=gpu", "examples/several_devices.py"],
        ["experiments.sketch_speed", f"--out={out}"],
        ["experiments.sketch_speed", f"--out={out}", "--d=124439808", "--c=2480000"],
        ["experiments.sketch_scaling", f"--out={out}"],
        ["experiments.sketch_accuracy", f"--out={out}", *sys.argv[1:]],
        ["experiments.noise_speed", f"--out={out}"],
        ["experiments.strict_speed", f"--out={out}", *sys.argv[1:]],
        ["experiments.layer_speed", f"--out={out}"],
        ["experiments.step_speed", f"--out={out}", "--architecture", "resnet18", "bert-base", "gpt2"],
    ]
    failed += [" ".join(step) for step in steps if _fails("-m", *step)]
    sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
