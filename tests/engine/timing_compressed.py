"""One DeepSeek-V4-Flash rank against its limits, on a Hopper GPU: `python -m tests.engine.timing_compressed FOLDER`.

The folder is what `python -m moray.bench.synth v4-flash-rank` writes.
"""

import json
import sys
import time
from pathlib import Path

import torch

from moray.bench.ceilings import measure_ceilings
from tests.checkpoints import random_prompt
from tests.engine.timing_steps import STEPS, time_decode
from tests.ranks import Engines, request

SETTLING = 16
DECODES = ((1, 1024), (32, 1024), (128, 1024))
PREFILLS = ((16, 4096), (1, 32768), (1, 131072))
SAMPLING = {"temperature": 1, "logprobs": None}
FLAGS = {"device": "cuda", "max_num_seqs": 128, "max_num_batched_tokens": 8192, "max_model_len": 131072 + 16}
FLAGS |= {"kv_cache_memory_bytes": 3 << 30, "enable_prefix_caching": False}


def floor(config, ceilings, count, rows, end):
    """The seconds of a step with the last `rows` of `count` sequences of that length.

    Each part takes the longer of its bytes over the bandwidth and its operations over the matrix rate. The experts
    count as far as even routing reaches them. Activations and residual streams count for nothing.
    """
    hidden, heads, dim, rank = (
        config[key] for key in ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank")
    )
    index_heads, index_dim, top_k = config["index_n_heads"], config["index_head_dim"], config["index_topk"]
    experts, chosen, tokens = config["n_routed_experts"], config["num_experts_per_tok"], count * rows
    expert, seen = 3 * hidden * config["moe_intermediate_size"], end - torch.arange(rows)

    def part(size, multiplications, rate=ceilings.bf16_flops):
        return max(size / ceilings.bytes_per_s, 2 * multiplications / rate)

    head, reached = config["vocab_size"] * hidden, experts * (1 - (1 - chosen / experts) ** tokens)
    seconds = part(2 * head, count * head)
    for ratio in config["compress_ratios"]:
        fp8 = hidden * (rank + dim) + rank * heads * dim + expert
        fp8 += config["o_lora_rank"] * (heads * dim + config["o_groups"] * hidden)
        plain = hidden * {0: 0, 4: 4 * (dim + index_dim) + index_heads, 128: 2 * dim}[ratio]
        entries = seen // ratio if ratio else 0 * seen
        if ratio == 4:
            fp8 += rank * index_heads * index_dim
            scored = int(entries[entries > top_k].sum())
            seconds += part(2 * count * (end // 4) * index_dim * bool(scored), count * scored * index_heads * index_dim)
            entries = entries.clamp(max=top_k)
        attended = int((entries + seen.clamp(max=config["sliding_window"])).sum())
        seconds += part(2 * count * min(attended, 2 * end) * dim, count * attended * heads * 2 * dim)
        seconds += part(fp8, tokens * fp8, ceilings.fp8_flops) + part(2 * plain, tokens * plain)
        seconds += part(reached * expert * 17 / 32, tokens * chosen * expert, ceilings.fp8_flops)
    return seconds


def prefill(engines, count, length):
    """Its seconds."""
    requests = [request(random_prompt(length, seed, 100_000), 1, **SAMPLING) for seed in range(count)]
    start = time.perf_counter()
    engines.generate(requests)
    return time.perf_counter() - start


def decode(engines, count, length, meanwhile=lambda: None):
    """The seconds of a step once all are running, and their mean length by then."""
    prompts = (random_prompt(length, seed, 100_000) for seed in range(count))
    requests = [request(prompt, 10 * STEPS, seed=seed, **SAMPLING) for seed, prompt in enumerate(prompts)]
    return time_decode(engines, requests, SETTLING, meanwhile)


def report(folder, engines, ceilings, meanwhile=lambda: None):
    config = json.loads(Path(folder, "config.json").read_text())
    print(ceilings)
    for count, length in DECODES:
        step, end = decode(engines, count, length, meanwhile)
        least = floor(config, ceilings, count, 1, end)
        rates = f"{count / step:,.0f} tokens a second, limit {count / least:,.0f}: {least / step:.0%}"
        print(f"decode {count} x {length:,}: {step * 1000:.2f} ms a step, {rates}", flush=True)
    for count, length in PREFILLS:
        seconds, least = prefill(engines, count, length), floor(config, ceilings, count, length, length)
        rates = f"{count * length / seconds:,.0f} tokens a second, limit {count * length / least:,.0f}"
        print(f"prefill {count} x {length:,}: {rates}: {least / seconds:.0%}", flush=True)


if __name__ == "__main__":
    with Engines(sys.argv[1], **FLAGS) as running:
        prefill(running, 4, 4096)
        report(sys.argv[1], running, measure_ceilings())
