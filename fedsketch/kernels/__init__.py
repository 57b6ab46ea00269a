"""Count-sketch operations, each as a torch reference, a CPU kernel and a CUDA kernel. Private."""

from fedsketch.kernels.dispatch import accumulate, backend, fold, sketch, unfold, unsketch
from fedsketch.kernels.hashing import RotatedHash, derive
from fedsketch.kernels.top_k import largest, top_k

__all__ = [
    "RotatedHash",
    "accumulate",
    "backend",
    "derive",
    "fold",
    "largest",
    "sketch",
    "top_k",
    "unfold",
    "unsketch",
]
