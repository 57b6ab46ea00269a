"""States and errors that belong to a device, and not to whatever it was working on."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """Torch reports a full CPU, and cuBLAS a full GPU, by a plain RuntimeError."""
    signs = ("DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED", "CUDA_ERROR_OUT_OF_MEMORY")
    plain = type(error).__name__ in ("RuntimeError", "CUDADriverError") and any(sign in str(error) for sign in signs)
    return plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


def is_device_fault(error: BaseException) -> bool:
    """Whether this process's memory or GPU has failed it."""
    return is_out_of_memory(error) or isinstance(error, torch.AcceleratorError)


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device is being recorded as a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
