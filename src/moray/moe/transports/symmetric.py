"""The adapter for nvshmem4py."""

from functools import cache

import nvshmem.core as nvshmem
import torch
import torch.distributed as dist
from cuda.core import Device
from torch import Tensor

from moray.comm.group import Group


@cache
def join(group: Group) -> None:
    """Collective. NVSHMEM starts once in a process, and is never finalised: that would wait for lost peers."""
    device = Device(group.device.index or 0)
    device.set_current()
    ids = [nvshmem.get_unique_id() if group.rank == 0 else None]
    group.call(dist.broadcast_object_list, ids, group=group.host, group_src=0)
    nvshmem.init(device=device, uid=ids[0], rank=group.rank, nranks=group.size, initializer_method="uid")


def has_joined() -> bool:
    return join.cache_info().currsize > 0


def map_heaps(group: Group, size: int) -> list[Tensor] | None:
    """Collective. Every rank's heap of zero bytes, or None on all ranks if any cannot reach another's."""
    join(group)
    mine = nvshmem.tensor((size,), dtype=torch.uint8, except_on_del=False)
    mine.zero_()[:1].cpu()  # done before any peer writes
    try:
        heaps = [mine if peer == group.rank else nvshmem.get_peer_tensor(mine, peer) for peer in range(group.size)]
    except nvshmem.NvshmemError:
        heaps = []
    return heaps if all(mapped for (mapped,) in group.share([len(heaps)])) else None
