"""The engine on a GPU: fused kernels, CUDA graphs, and two ranks that share the card."""

import pytest
import torch

from moray.moe.table import TRANSPORTS
from tests.checkpoints import FAMILIES, assert_within_bf16_error, random_prompt, write_tiny
from tests.hardware import need
from tests.ranks import Engines, request

pytestmark = pytest.mark.gpu
GPU = {"device": "cuda", "max_num_seqs": 24, "max_num_batched_tokens": 512, "moe_activations": "bf16"}


def count_compiles(engine):
    import triton

    engine.compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: engine.compiled.append(details["repr"])


def sweep(engines, folder):
    """Batches of many sizes, some with ranks idle, greedy and sampled, with and without filters."""
    sequences = []
    for size, length in ((1, 1), (1, 700), (2, 16), (3, 33), (7, 5), (17, 48), (40, 20)):
        requests = [
            request(random_prompt(length + seed, size), 6 + seed % 9, seed=seed, temperature=seed % 2, top_k=size // 7)
            for seed in range(size)
        ]
        results = engines.generate(requests)
        sequences += [(item.tokens + out.tokens, out.logprobs) for item, out in zip(requests, results, strict=True)]
    assert_within_bf16_error(folder, sequences)
    assert engines.call(lambda engine: engine.compiled) == []


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("gpt_oss_bf16", "deepseek_fp8")])
def test_one_rank_matches_transformers_and_compiles_nothing_once_ready(tiny, family):
    with Engines(tiny(family), after=count_compiles, **GPU) as engines:
        graphs = 6 + 7  # for decoding, and for steps with prompts
        assert (engines.info.summary["experts"], engines.info.summary["graphs"]) == ("moray", graphs)
        sweep(engines, tiny(family))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_ranks_match_transformers(tiny, transport):
    need(TRANSPORTS[transport])
    flags = GPU | {"all2all_backend": transport, "gpus_per_rank": 0.5, "all2all_max_tokens": 200}
    with Engines(tiny("gpt_oss"), 2, after=count_compiles, **flags) as engines:
        assert engines.info.summary["transport"] == transport and engines.info.summary["graphs"] >= 6 + 7
        sweep(engines, tiny("gpt_oss"))


def test_the_heaviest_requests_stay_inside_the_memory_budget(tmp_path):
    folder = write_tiny(tmp_path, "qwen3", vocab_size=151936, max_position_embeddings=32768)
    share = 0.1
    with Engines(folder, device="cuda", kv_cache_memory_bytes=None, gpu_memory_utilization=share) as engines:
        heavy = {"temperature": 1, "top_p": 0.9, "logprobs": 20, "prompt_logprobs": 20, "repetition_penalty": 1.1}
        engines.call(lambda _: torch.cuda.reset_peak_memory_stats())
        results = engines.generate([request(random_prompt(length), 8, **heavy) for length in [8191] + [3] * 255])
        peak, total = engines.call(lambda _: (torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]))
        peak += engines.call(lambda engine: engine.worker._cache.nbytes)  # torch does not count the KV cache
    assert len(results[0][0].prompt_logprobs) == 8190
    assert 0.5 * share * total < peak < share * total
