"""A rank's KV cache and recurrent states: their sizes, what reads them, and the scheduler that hands them out."""

from typing import NamedTuple

import torch
from torch import Tensor

from moray.attention.backends import build_attention
from moray.attention.cache import FP8, AttentionBackend, allocate_cache
from moray.attention.state import StateCache
from moray.config.engine import EngineConfig
from moray.engine.setup.drafts import draft_slots
from moray.engine.setup.memory import GIB, gpu_room, host_room
from moray.engine.setup.preflight import ResolvedConfig
from moray.errors import MorayError
from moray.messages.requests import PAGE_SIZE
from moray.scheduler.demand import Demand
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.states import SNAPSHOT_EVERY, SPARE_SLOTS

FEWEST_SLOTS = 2 + SPARE_SLOTS  # with the null slot, and one sequence's


class CacheSize(NamedTuple):
    pages: int  # including the padding page
    state_slots: int  # including the null slot; 0 for a model without recurrent state


def cache_dtype(resolved: ResolvedConfig) -> torch.dtype:
    return FP8 if resolved.config.kv_cache_dtype == "fp8" else resolved.experts.dtype


def page_bytes(resolved: ResolvedConfig) -> int:
    """A draft model's cache has a page for each of the target's."""
    caches = [resolved.attention]
    if resolved.drafter:
        caches.append(resolved.drafter.spec.attention.shard(resolved.config.tensor_parallel_size))
    return sum(cache.page_bytes(cache_dtype(resolved)) for cache in caches)


def demand(resolved: ResolvedConfig) -> Demand:
    return Demand(resolved.attention.attention_windows, resolved.config.token_budget)


def make_attention(
    resolved: ResolvedConfig, device: torch.device, pages: int, cache: Tensor | None = None
) -> AttentionBackend:
    """With its kernels compiled, but for those that the first step of padding compiles."""
    spec, config = resolved.attention, resolved.config
    if cache is None:
        cache = allocate_cache(spec, pages, cache_dtype(resolved), device)
    sequences = config.max_num_seqs + config.tensor_parallel_size  # a graph's rows are rounded up to whole ranks
    step_pages = sequences * min(demand(resolved).pages(resolved.max_length), pages)
    name, dtype, mla = resolved.attention_backend, resolved.experts.dtype, resolved.spec.latent
    dims = (mla.qk_nope_head_dim, mla.v_head_dim) if mla else (0, 0)
    return build_attention(
        name,
        spec,
        cache,
        step_pages,
        dtype,
        deterministic=config.deterministic,
        mla_head_dims=dims,
        max_length=resolved.max_length,
    )


def make_states(resolved: ResolvedConfig, device: torch.device, slots: int) -> StateCache | None:
    spec, deterministic = resolved.state, resolved.config.deterministic
    return StateCache(spec, slots, resolved.experts.dtype, device, deterministic=deterministic) if spec else None


def smallest_cache(resolved: ResolvedConfig, tokens: int) -> CacheSize:
    """For one request of so many tokens."""
    return CacheSize(demand(resolved).pages(tokens) + 1, FEWEST_SLOTS if resolved.state else 0)


def divide(resolved: ResolvedConfig, room: int) -> CacheSize:
    """States get half of these bytes, which suits requests whose pages weigh as much as a state.

    They get up to three quarters if `--max-num-seqs` needs that, and never the pages of one longest request.
    """
    config, size = resolved.config, page_bytes(resolved)
    if not resolved.state:
        return CacheSize(room // size, 0)
    slot = resolved.state.slot_bytes(resolved.experts.dtype)
    beside_longest = room - smallest_cache(resolved, resolved.max_length).pages * size
    running = (FEWEST_SLOTS - 1 + config.sequences + draft_slots(config)) * slot
    share = max(room // 2, min(running, room * 3 // 4, beside_longest))
    if config.max_model_len:  # otherwise the limit on a request's length gives way
        share = min(share, beside_longest)
    slots = (share if config.enable_prefix_caching else min(share, running)) // slot
    slots = max(slots, FEWEST_SLOTS)
    return CacheSize((room - slots * slot) // size, slots)


def cache_size(
    resolved: ResolvedConfig, device: torch.device, node_ranks: int, scratch: int, lent: int = 0
) -> CacheSize:
    """`lent` bytes of its room are taken for now, by the experts of lost ranks."""
    return _checked_size(resolved, device, _room(resolved.config, device, node_ranks, scratch, lent))


def replacement_cache_size(
    resolved: ResolvedConfig, device: torch.device, node_ranks: int, scratch: int, lent: int = 0
) -> CacheSize:
    """Requests of `max_model_len` have been admitted already, so it may exceed its share to hold one.

    That length may have been cut to what the first rank's cache held, to the page. And a CPU rank's share follows the
    free memory of the moment, some of which a survivor is about to give back.
    """
    size = _size_in(resolved, _room(resolved.config, device, node_ranks, scratch, lent))
    if _holds_a_request(resolved, size):
        return size
    if device.type == "cuda":
        whole_card = resolved.config.model_copy(update={"gpu_memory_utilization": 1.0})
        _checked_size(resolved, device, _room(whole_card, device, node_ranks, scratch, lent))
    return smallest_cache(resolved, resolved.max_length)


def _room(config: EngineConfig, device: torch.device, node_ranks: int, scratch: int, lent: int) -> int:
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes
    if device.type == "cuda":
        return gpu_room(config.gpu_memory_utilization / config.ranks_per_gpu, scratch) + lent
    return host_room(node_ranks)


def _size_in(resolved: ResolvedConfig, room: int) -> CacheSize:
    config = resolved.config
    pages, slots = divide(resolved, room)
    if not config.kv_cache_memory_bytes:  # more than every sequence at full length would never be used
        pages = min(pages, config.max_num_seqs * demand(resolved).pages(resolved.max_length) + 1)
        each = 4 + resolved.max_length // SNAPSHOT_EVERY  # its own, and its snapshots: of a branch, prompt and reply
        slots = min(slots, FEWEST_SLOTS + config.max_num_seqs * each + draft_slots(config))
    return CacheSize(pages, slots)


def _holds_a_request(resolved: ResolvedConfig, size: CacheSize) -> bool:
    return size.pages >= smallest_cache(resolved, resolved.config.max_model_len or PAGE_SIZE).pages


def _checked_size(resolved: ResolvedConfig, device: torch.device, room: int) -> CacheSize:
    config, size = resolved.config, _size_in(resolved, room)
    if _holds_a_request(resolved, size):
        return size
    if config.kv_cache_memory_bytes:
        remedy = "raise --kv-cache-memory-bytes"
    elif device.type == "cuda":
        remedy = "raise --gpu-memory-utilization, lower --max-num-batched-tokens, use more GPUs"
    else:
        remedy = "free some memory"
    tokens = demand(resolved).tokens(size.pages - 1)
    beside = f" beside {size.state_slots} recurrent states" if size.state_slots else ""
    raise MorayError(
        f"the KV cache has room for {tokens} tokens{beside} ({max(room, 0) / GIB:.2f} GiB), and "
        f"one request needs {config.max_model_len or PAGE_SIZE}: {remedy}, or lower --max-model-len"
    )


def make_scheduler(resolved: ResolvedConfig, pages: int, state_slots: int = 0) -> Scheduler:
    config, attention_windows = resolved.config, resolved.attention.attention_windows
    return Scheduler(
        pages,
        config.token_budget,
        config.max_num_seqs,
        prefix_caching=config.enable_prefix_caching,
        attention_windows=attention_windows,
        global_priority=config.scheduling_policy == "priority",
        state_slots=state_slots,
    )
