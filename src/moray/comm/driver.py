"""Calls into CUDA's driver, for memory that torch's allocator cannot manage. They use the thread's current device."""

from typing import Any

import torch
from torch import Tensor


def cuda_driver() -> Any:
    from cuda.bindings import driver  # it comes with torch's CUDA builds

    return driver


def call_driver(name: str, *arguments: Any) -> Any:
    """The function's result, or a list if it has several."""
    error, *results = getattr(cuda_driver(), name)(*arguments)
    if error.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError(f"{name} ran out of GPU memory")
    if error.name != "CUDA_SUCCESS":
        raise RuntimeError(f"{name} failed with {error.name}")
    return results[0] if len(results) == 1 else results


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """The tensor does not own them."""
    tensor = torch.empty(0, dtype=torch.uint8, device=device)
    return tensor.set_(torch._C._construct_storage_from_data_pointer(address, tensor.device, size))
