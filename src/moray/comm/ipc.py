"""GPU memory that other processes of the node can map, by CUDA IPC. A mapping outlasts the process that shared it."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from moray.comm.driver import bytes_at, call_driver, cuda_driver

HANDLE_BYTES = 64


class SharedBlock(NamedTuple):
    """A whole allocation of the driver's, which may hold many of torch's."""

    handle: bytes
    address: int
    """In the process that shares it."""
    size: int


def allocate(size: int, device: torch.device) -> Tensor:
    """Bytes that can be shared whatever the settings of torch's allocator. They last until `free`."""
    return bytes_at(int(call_driver("cuMemAlloc", size)), size, device)


def free(allocated: Tensor) -> None:
    call_driver("cuMemFree", allocated.data_ptr())


def share(storage: torch.UntypedStorage) -> SharedBlock:
    """The block in which it lies."""
    start, size = map(int, call_driver("cuMemGetAddressRange", storage.data_ptr()))
    handle = call_driver("cuIpcGetMemHandle", start)
    return SharedBlock(ctypes.string_at(handle.getPtr(), HANDLE_BYTES), start, size)


def map_block(block: SharedBlock, device: torch.device) -> Tensor:
    """Its bytes, until `unmap`. They may be on another GPU that this one can address."""
    driver = cuda_driver()
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), block.handle, HANDLE_BYTES)
    flags = int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    return bytes_at(int(call_driver("cuIpcOpenMemHandle", handle, flags)), block.size, device)


def unmap(mapped: Tensor) -> None:
    """Once the device has no more work with it."""
    call_driver("cuIpcCloseMemHandle", mapped.data_ptr())
