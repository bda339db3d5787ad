"""How much memory is left for the KV cache."""

from pathlib import Path

import psutil
import torch

GIB = 1 << 30
OVERHEAD = 2 * GIB  # one rank's CUDA context, its kernels, and the buffers of attention and NCCL
STANDBY_BYTES = 3 * GIB // 4  # the CUDA context and the kernels of a standby process
MARGIN = 1.25  # on scratch memory, for the allocator's fragmentation
HOST_SHARE = 0.5  # of the free memory of a machine, which other programs use too
CGROUP = Path("/sys/fs/cgroup")


def gpu_room(share: float, scratch: int, cache: int = 0) -> int:
    """For a rank that may use this share of its card, and needs `scratch` bytes for its steps and its graphs.

    It holds `cache` bytes that torch does not count.
    """
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    allowed = int(total * share) - torch.cuda.memory_reserved() - cache - OVERHEAD
    return min(allowed, free - OVERHEAD // 2) - scratch


def host_room(ranks: int) -> int:
    """For each of this many ranks on the machine, within the container's limit if there is one."""
    free = psutil.virtual_memory().available
    if (CGROUP / "memory.max").exists() and (limit := (CGROUP / "memory.max").read_text().strip()).isdigit():
        usage = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int(limit) - int(usage["anon"]))  # mapped checkpoints can be paged out
    return int(free * HOST_SHARE / ranks)
