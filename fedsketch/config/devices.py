"""From the setting `device` to the one that a process uses."""

import torch

from fedsketch.errors import FedsketchError


def pick_device(name: str, local_rank: int = 0) -> torch.device:
    """Processes on one machine take its GPUs in turn, unless `name` says which."""
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and gpus == 0):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or local_rank % max(gpus, 1))
    if index >= gpus:
        raise FedsketchError(f"device {name} is not available: torch sees {gpus} CUDA device(s)")
    return torch.device("cuda", index)
