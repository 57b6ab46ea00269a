"""Every GPU test and benchmark, in one command. `--data-dir DIR` says where Fashion-MNIST is.

Results go under $OUT, or else results/gpu. Neither Flower nor MPI is needed.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

from fedsketch.reports.folder import fresh_folder


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device")
    out = Path(os.environ.get("OUT", "results/gpu"))
    training = ["--task=fashion-mnist", "--device=cuda", f"--out={out / fresh_folder().name}", *sys.argv[1:]]
    steps = [
        ["pytest", "-q", "-m", "gpu"],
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
    failed = [" ".join(step) for step in steps if subprocess.run([sys.executable, "-m", *step]).returncode]
    sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
