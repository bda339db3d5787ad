"""A KV cache that lends the memory of its last pages to the experts of lost ranks, until those are replaced."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moray.attention.cache import AttentionBackend, AttentionSpec
from moray.attention.hopper import HopperAttention
from moray.attention.sparse import SparseAttention
from moray.engine.setup.elastic import ElasticMemory
from moray.engine.setup.kv_cache import CacheSize, cache_dtype, make_attention, make_states, page_bytes, smallest_cache
from moray.engine.setup.preflight import ResolvedConfig
from moray.scheduler.scheduler import Scheduler

SHARES = (0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.94, 0.97, 1)
"""Of its pages, to which it can shrink."""
COPY_BYTES = 128 << 20


class LendingCache:
    """It begins as small as it can be. Recurrent states, and what else lies under the page table, keep their size."""

    def __init__(self, resolved: ResolvedConfig, device: torch.device, size: CacheSize) -> None:
        self.size, self._device, self._page_bytes = size, device, page_bytes(resolved)
        # A TP group's other ranks have no scheduler that could tell them which pages to copy.
        self._may_copy = resolved.config.tensor_parallel_size == 1
        fewest = smallest_cache(resolved, min(resolved.max_length, resolved.config.token_budget)).pages
        self._levels = sorted({min(max(int(share * size.pages), fewest), size.pages) for share in SHARES})
        shape, dtype = resolved.attention.cache_shape(size.pages), cache_dtype(resolved)
        stripes = _stripes(resolved.attention, shape, hopper=resolved.attention_backend == "hopper")
        width = math.prod(shape) * dtype.itemsize // (stripes * size.pages)
        self._memory = ElasticMemory(stripes, width, self._levels, device)
        self.attention = make_attention(resolved, device, size.pages, self._memory.tensor.view(dtype).view(shape))
        self.draft_bytes = size.pages * (self._page_bytes - resolved.attention.page_bytes(dtype))
        self.states = make_states(resolved, device, size.state_slots)

    @property
    def nbytes(self) -> int:
        """What it holds now, outside torch's allocator."""
        return self._memory.nbytes(self._memory.level)

    @property
    def lent_bytes(self) -> int:
        return self._lent_at(self._memory.level)

    @property
    def lendable_bytes(self) -> int:
        return self._lent_at(0)

    def lend(self, nbytes: int, scheduler: Scheduler, others: Sequence[AttentionBackend]) -> None:
        """Be as large as leaves so many bytes. No step may be under way. `others` share its page numbers."""
        level = max((level for level in range(len(self._levels)) if self._lent_at(level) >= nbytes), default=0)
        if self._levels[level] != scheduler.pool.size + 1:
            tensors = [paged for attention in (self.attention, *others) for paged in _by_page(attention)]
            complete = sum(tensor[:1].nbytes for tensor in tensors) == self._page_bytes
            moves = scheduler.resize(self._levels[level], movable=self._may_copy and complete)
            places = torch.tensor(list(moves.items()), dtype=torch.int64, device=self._device).view(-1, 2)
            for some in places.split(max(COPY_BYTES // self._page_bytes, 1)):
                for tensor in tensors:
                    tensor[some[:, 1]] = tensor[some[:, 0]]
        if self._device.type == "cuda" and level != self._memory.level:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        self._memory.go_to(level)

    def _lent_at(self, level: int) -> int:
        return self._memory.nbytes(len(self._levels) - 1) - self._memory.nbytes(level)


def _stripes(spec: AttentionSpec, shape: Sequence[int], *, hopper: bool) -> int:
    """The runs of memory that each have a part of every page. Hopper's GQA kernels keep keys and values in one."""
    return shape[0] if hopper else math.prod(shape[: spec.page_axis])


def _by_page(attention: AttentionBackend) -> list[Tensor]:
    """Views of its caches, with the page as their first dimension."""
    spec, cache = attention.spec, attention.cache
    stripes = _stripes(spec, cache.shape, hopper=isinstance(attention, HopperAttention))
    tensors = [cache.view(torch.uint8).view(stripes, cache.shape[spec.page_axis], -1).movedim(1, 0)]
    if isinstance(attention, SparseAttention):
        tensors.append(attention.keys.view(torch.uint8).movedim(1, 0))
    return tensors
