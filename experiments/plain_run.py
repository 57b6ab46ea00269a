"""Ordinary PyTorch on all of Fashion-MNIST, with no privacy and no clients: the baseline of `whole_run`.

It imports nothing of fedsketch. The data lies in memory as tensors, and a batch is a slice of a permutation.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def network() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 512), nn.Tanh(), nn.Linear(512, 10))


def read(folder: Path, part: str, device: torch.device) -> tuple[Tensor, Tensor]:
    def values(name: str, header: int) -> np.ndarray:
        path = folder / f"{part}-{name}-ubyte"
        data = path.read_bytes() if path.exists() else gzip.decompress(path.with_suffix(".gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    images = torch.tensor(values("images-idx3", 16), dtype=torch.float32).view(-1, 784).div_(102).sub_(0.5)
    return images.to(device), torch.tensor(values("labels-idx1", 8), dtype=torch.int64).to(device)


def train(folder: Path, steps: int, size: int, eval_every: int, device: torch.device) -> list[dict[str, float]]:
    (images, labels), (test_images, test_labels) = (read(folder, part, device) for part in ("train", "t10k"))
    torch.manual_seed(0)
    model, history, order = network().to(device), [], torch.zeros(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(1, steps + 1):
        if len(order) < size:
            order = torch.randperm(len(labels), device=device)
        rows, order = order[:size], order[size:]
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - (step - 1) / steps)
        optimizer.zero_grad()
        F.cross_entropy(model(images.index_select(0, rows)), labels[rows]).backward()
        optimizer.step()
        if step % eval_every == 0 or step == steps:
            with torch.no_grad():
                logits = model(test_images)
                accuracy, loss = (logits.argmax(1) == test_labels).float().mean(), F.cross_entropy(logits, test_labels)
            history.append({"step": step, "accuracy": float(accuracy), "loss": float(loss)})
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("data", Path), ("steps", int), ("size", int), ("eval_every", int), ("device", torch.device)):
        parser.add_argument(name, type=kind)
    parser.add_argument("history", type=Path, help="a JSON file to write")
    args = parser.parse_args()
    args.history.write_text(json.dumps(train(args.data, args.steps, args.size, args.eval_every, args.device)))


if __name__ == "__main__":
    main()
