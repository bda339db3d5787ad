"""A rank's KV cache: its size, the attention that reads it, and the scheduler that hands out its pages."""

import torch

from moray.attention.cache import Attention, allocate_cache
from moray.attention.reference import TorchAttention
from moray.engine.memory import GIB, gpu_room, host_room
from moray.engine.preflight import Blueprint
from moray.errors import MorayError
from moray.messages.requests import PAGE_SIZE
from moray.models.decoder import Decoder
from moray.scheduler.scheduler import Scheduler, pages_for


def make_attention(blueprint: Blueprint, decoder: Decoder, pages: int) -> Attention:
    spec, embedding = blueprint.attention, decoder.embedding
    cache = allocate_cache(spec, pages, embedding.dtype, embedding.device)
    if not cache.is_cuda:
        return TorchAttention(spec, cache)
    from moray.attention.flashinfer import FlashInferAttention, FlashInferLatentAttention

    config = blueprint.config
    step_pages = (config.max_num_seqs + config.tensor_parallel_size) * min(pages_for(blueprint.max_length), pages)
    return (FlashInferLatentAttention if spec.latent else FlashInferAttention)(spec, cache, step_pages)


def cache_pages(blueprint: Blueprint, device: torch.device, node_ranks: int, scratch: int) -> int:
    """Including the padding page."""
    config = blueprint.config
    page_bytes = blueprint.attention.page_bytes(blueprint.experts.dtype)
    if config.kv_cache_memory_bytes:
        room, remedy = config.kv_cache_memory_bytes, "raise --kv-cache-memory-bytes"
    elif device.type == "cuda":
        room = gpu_room(config.gpu_memory_utilization / config.ranks_per_gpu, scratch)
        remedy = "raise --gpu-memory-utilization, lower --max-num-batched-tokens, use more GPUs"
    else:
        room, remedy = host_room(node_ranks), "free some memory"
    if not config.kv_cache_memory_bytes:  # more than every sequence at full length would never be used
        room = min(room, (config.max_num_seqs * pages_for(blueprint.max_length) + 1) * page_bytes)
    pages, needed = room // page_bytes, pages_for(config.max_model_len or PAGE_SIZE) + 1
    if pages < needed:
        raise MorayError(
            f"the KV cache has room for {max(pages - 1, 0) * PAGE_SIZE} tokens ({max(room, 0) / GIB:.2f} GiB), and "
            f"one request needs {config.max_model_len or PAGE_SIZE}: {remedy}, or lower --max-model-len"
        )
    return pages


def make_scheduler(blueprint: Blueprint, pages: int) -> Scheduler:
    config = blueprint.config
    return Scheduler(pages, config.token_budget, config.max_num_seqs, prefix_caching=config.enable_prefix_caching)
