"""From the setting `device` to the one that a process uses."""

import torch

from fedsketch.errors import FedsketchError


def pick_device(name: str, local_rank: int = 0) -> torch.device:
    """Processes on one machine take its GPUs in turn, unless `name` says which. The first keeps torch's current one.

    The choice becomes the current device, or anything that asks for plain "cuda" would open a context on card 0.
    """
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and gpus == 0):
        return torch.device("cpu")
    in_turn = 0 if not gpus else local_rank % gpus if local_rank else torch.cuda.current_device()
    index = int(name.partition(":")[2] or in_turn)
    if index >= gpus:
        raise FedsketchError(f"device {name} is not available: torch sees {gpus} CUDA device(s)")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
