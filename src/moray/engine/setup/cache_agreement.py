"""The size of a rank's KV cache, as agreed with the group that it joins."""

from moray.comm.group import Group
from moray.engine.setup.kv_cache import CacheSize, cache_size, replacement_cache_size
from moray.engine.setup.preflight import ResolvedConfig
from moray.messages.groups import RankAssignment


def agree_cache_size(
    resolved: ResolvedConfig, assignment: RankAssignment, group: Group, scratch: int, kept: CacheSize | None
) -> CacheSize:
    """Collective. `kept` is the size of the cache that the rank has already, if it has one.

    The ranks of a TP group have caches of one size. Where none has one yet, it is the smallest in the expert group.
    """
    measure = replacement_cache_size if assignment.committed else cache_size
    mine = kept or measure(resolved, group.device, assignment.node_ranks, scratch, assignment.lent_bytes)
    pages, slots, has_cache = zip(*group.share([*mine, kept is not None]), strict=True)
    if kept:
        return kept
    tp_size = assignment.config.tensor_parallel_size
    first = group.rank - group.rank % tp_size
    for rank in range(first, first + tp_size):
        if has_cache[rank]:
            return CacheSize(pages[rank], slots[rank])
    return CacheSize(min(pages), min(slots))
