"""Count-sketch operations, each as a torch reference, a CPU kernel and a CUDA kernel; and noise. Private."""

from fedsketch.kernels.dispatch import accumulate, backend, checked_on, fold, medians, sketch, unfold, unsketch, zeros
from fedsketch.kernels.hashing import RotatedHash, derive
from fedsketch.kernels.reference import median
from fedsketch.kernels.top_k import at_least, largest, require_finite, top_k

__all__ = [
    "RotatedHash",
    "accumulate",
    "at_least",
    "backend",
    "checked_on",
    "derive",
    "fold",
    "largest",
    "median",
    "medians",
    "require_finite",
    "sketch",
    "top_k",
    "unfold",
    "unsketch",
    "zeros",
]
