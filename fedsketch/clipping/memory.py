"""How many examples a microbatch may hold."""

import os

import torch
from torch import Tensor, nn

# A CPU microbatch may take this many bytes, or this many times the model's: each pass reads all the weights.
_CPU_BUDGET, _CPU_BUDGET_IN_MODELS = 1 << 27, 3
_FIXED_SHARES = 8  # of a GPU's memory, of which a pass of fixed size takes one
SHARERS_VARIABLE = "FEDSKETCH_GPU_SHARERS"  # how many processes use a card. The engines that start them set it


def _sharers() -> int:
    text = os.environ.get(SHARERS_VARIABLE, "")
    return max(1, int(text)) if text.isdecimal() else 1


def share_of(device: torch.device) -> int:
    """The bytes of a GPU that this process may count on. It does not depend on what lies there now."""
    fraction = min(1 / _sharers(), torch.cuda.get_per_process_memory_fraction(device))
    return int(fraction * torch.cuda.get_device_properties(device).total_memory)


class SavedBytes:
    """A hook that counts what autograd saves in a forward pass, the weights apart."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}
        self._saved: dict[int, int] = {}

    def __call__(self, x: Tensor) -> Tensor:
        if x.layout == torch.strided and x.untyped_storage().data_ptr() not in self._weights:
            self._saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    @property
    def total(self) -> int:
        return sum(self._saved.values())

    def examples_that_fit(self, counted: int, values_held: int, device: torch.device, fixed: bool = False) -> int:
        """From a pass of `counted` examples, for each of which `values_held` more values are kept.

        A `fixed` answer does not depend on what else lies in memory, as private data does.
        """
        if device.type != "cuda":
            budget = max(_CPU_BUDGET, _CPU_BUDGET_IN_MODELS * sum(self._weights.values()))
        elif fixed:
            budget = min(torch.cuda.get_device_properties(device).total_memory // _FIXED_SHARES, share_of(device) // 2)
        else:
            within_reach = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            budget = (min(within_reach, share_of(device)) - torch.cuda.memory_allocated(device)) // 2
        return max(2, budget // (1 + 4 * values_held + self.total // counted))
