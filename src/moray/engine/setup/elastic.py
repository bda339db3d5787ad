"""Memory at a fixed address, parts of which can be given back and taken again."""

import mmap
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from moray.comm.driver import bytes_at, call_driver, cuda_driver

GPU_GRANULE = 2 << 20
MOST_GRANULES = 1 << 17


class AddressRange(Protocol):
    def commit(self, start: int, size: int) -> None: ...

    def release(self, start: int, size: int) -> None:
        """Exactly what one `commit` took."""

    def tensor(self) -> Tensor:
        """All its bytes, once the first are committed."""


class ElasticMemory:
    """Stripes of equally many pages, end to end. At each level, so many leading pages of every stripe have memory."""

    def __init__(self, stripes: int, page_bytes: int, levels: Sequence[int], device: torch.device) -> None:
        """`levels` rise to the pages of a whole stripe. It begins at the first."""
        stride = levels[-1] * page_bytes
        granule = GPU_GRANULE if device.type == "cuda" else mmap.PAGESIZE
        granule *= -(-stripes * stride // (granule * MOST_GRANULES))
        offsets = np.arange(0, stripes * stride, granule) % stride
        first_pages = np.where(offsets + granule > stride, 0, offsets // page_bytes)
        needed_from = np.searchsorted(levels, first_pages, side="right")  # the lowest level that needs each granule
        starts = np.flatnonzero(np.diff(needed_from, prepend=-1)).tolist()
        self._runs: list[list[tuple[int, int]]] = [[] for _ in levels]
        for start, stop in zip(starts, [*starts[1:], len(offsets)], strict=True):
            self._runs[needed_from[start]].append((start * granule, (stop - start) * granule))
        size = len(offsets) * granule
        self._range: AddressRange = _GpuRange(size, device) if device.type == "cuda" else _HostRange(size)
        self.level = -1
        self.go_to(0)
        self.tensor = self._range.tensor()[: stripes * stride]

    def nbytes(self, level: int) -> int:
        return sum(size for runs in self._runs[: level + 1] for _, size in runs)

    def go_to(self, level: int) -> None:
        """Pages beyond it lose their contents. The device must have no more work with them."""
        while self.level > level:
            for run in self._runs[self.level]:
                self._range.release(*run)
            self.level -= 1
        while self.level < level:
            self.level += 1
            for run in self._runs[self.level]:
                self._range.commit(*run)


class _HostRange:
    def __init__(self, size: int) -> None:
        self._map = mmap.mmap(-1, size, mmap.MAP_PRIVATE)

    def commit(self, start: int, size: int) -> None:
        """The system does that, at the first write."""

    def release(self, start: int, size: int) -> None:
        self._map.madvise(mmap.MADV_DONTNEED, start, size)

    def tensor(self) -> Tensor:
        return torch.frombuffer(self._map, dtype=torch.uint8)


class _GpuRange:
    """It lasts as long as the process."""

    def __init__(self, size: int, device: torch.device) -> None:
        driver = cuda_driver()
        self._size, self._device = size, device
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = torch.cuda.current_device() if device.index is None else device.index
        self._address = int(call_driver("cuMemAddressReserve", size, GPU_GRANULE, 0, 0))

    def commit(self, start: int, size: int) -> None:
        handle = call_driver("cuMemCreate", size, self._kind, 0)
        call_driver("cuMemMap", self._address + start, size, 0, handle, 0)
        call_driver("cuMemRelease", handle)  # the mapping holds it from here on
        call_driver("cuMemSetAccess", self._address + start, size, [self._access], 1)

    def release(self, start: int, size: int) -> None:
        call_driver("cuMemUnmap", self._address + start, size)

    def tensor(self) -> Tensor:
        return bytes_at(self._address, self._size, self._device)
