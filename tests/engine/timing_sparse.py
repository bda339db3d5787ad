"""One GLM-5 rank against its limits, on a Hopper GPU: `python -m tests.engine.timing_sparse FOLDER`.

The folder is what `python -m moray.bench.synth glm5-rank` writes. Decodes find their contexts in the prefix cache, so
that all of them begin together. Those contexts hold normal random values, as this model's own would.
"""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import torch

from moray.bench.ceilings import measure_ceilings
from moray.models.decoder import Decoder
from tests.checkpoints import random_prompt
from tests.engine.timing_steps import STEPS, time_decode
from tests.ranks import Engines, request

LONG, SHORT, LONGEST = 32768, 2048, 131072
SETTLING = 24
DECODES = ((32, LONG), (32, SHORT), (128, SHORT))
PREFILLS = ((16, 4096), (1, LONG), (1, LONGEST))
SAMPLING = {"temperature": 1, "logprobs": None}
FLAGS = {"device": "cuda", "max_num_seqs": 128, "max_num_batched_tokens": 8192, "max_model_len": LONGEST + 16}


def floor(config, ceilings, rows, ends, sampled):
    """The seconds of a step whose rows are the last `rows` of sequences of these lengths.

    Each of its four parts takes the longer of its bytes over the bandwidth and its operations over the matrix rate.
    """
    hidden, heads, top_k = config["hidden_size"], config["num_attention_heads"], config["index_topk"]
    q_rank, rank, rope = config["q_lora_rank"], config["kv_lora_rank"], config["qk_rope_head_dim"]
    nope, value, layers = config["qk_nope_head_dim"], config["v_head_dim"], config["num_hidden_layers"]
    index_heads, index_dim, dense = config["index_n_heads"], config["index_head_dim"], config["first_k_dense_replace"]

    def part(size, operations, rate):
        return max(size / ceilings.bytes_per_s, operations / rate)

    projections = hidden * (q_rank + rank + rope + heads * value + index_dim + index_heads)
    projections += q_rank * (heads * (nope + rope) + index_heads * index_dim) + rank * heads * (nope + value)
    always = layers * projections + dense * 3 * hidden * config["intermediate_size"]
    expert = (layers - dense) * 3 * hidden * config["moe_intermediate_size"]
    held, used = (
        always + expert * (config["n_routed_experts"] + 1),
        always + expert * (config["num_experts_per_tok"] + 1),
    )
    head = config["vocab_size"] * hidden * bool(sampled)
    seconds = part(held, 2 * used * rows * len(ends), ceilings.fp8_flops)
    seconds += part(2 * head, 2 * head * sampled, ceilings.bf16_flops)

    seen = torch.tensor(ends)[:, None] - torch.arange(rows)
    attended, scored = int(seen.clamp(max=top_k).sum()), int(seen[seen > top_k].sum())
    read = sum(min(end, rows * top_k) for end in ends)
    attention = part(2 * read * (rank + rope), 2 * attended * heads * (2 * rank + rope), ceilings.bf16_flops)
    keys = sum(end for end in ends if end > top_k)
    indexer = part(2 * keys * index_dim, 2 * scored * index_heads * index_dim, ceilings.bf16_flops)
    return seconds + layers * (attention + indexer)


def prompts_of(count, length):
    return [random_prompt(length, 1000 * length + seed, vocab=100_000) for seed in range(count)]


def prefill(engines, prompts):
    """Its seconds."""
    requests = [request(prompt, 1, **SAMPLING) for prompt in prompts]
    start = time.perf_counter()
    engines.generate(requests)
    return time.perf_counter() - start


def fill_cache(engines, prompts):
    """Without running the model, which would take far longer than all the timing."""

    def no_layers(decoder, rows, *_):
        yield from ()
        return decoder.embedding[:1].repeat(len(rows.tokens), 1)

    def begin(engine):
        engine.shortcut = mock.patch.object(Decoder, "stages", no_layers)
        engine.shortcut.start()

    def end(engine):
        engine.shortcut.stop()
        engine.runner.attention.cache.normal_(), engine.runner.attention.keys.normal_()

    engines.call(begin)
    prefill(engines, prompts)
    engines.call(end)


def decode(engines, prompts):
    """The seconds of a step, once all these cached prompts are running."""
    requests = [request(prompt, 2 * STEPS, seed=index, **SAMPLING) for index, prompt in enumerate(prompts)]
    seconds, _ = time_decode(engines, requests, SETTLING)
    assert all(engines.outputs(one, 1)[0].cached_tokens > len(one.tokens) - 32 for one in requests)
    return seconds


def peak_bytes(_):
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def measure(engines):
    """By workload: a decode step's seconds; a prefill's seconds, and its bytes of scratch memory."""
    decodes, prefills = {}, {}
    for count, length in DECODES:
        prompts = prompts_of(count, length)
        fill_cache(engines, prompts)
        decodes[count, length] = decode(engines, prompts)
    prefill(engines, prompts_of(2, 5000))
    for count, length in PREFILLS:
        engines.call(peak_bytes)
        prefills[count, length] = prefill(engines, prompts_of(count, length)), engines.call(peak_bytes)
    return decodes, prefills


def report(config, ceilings, decodes, prefills):
    print(ceilings)
    for (count, length), step in decodes.items():
        least = floor(config, ceilings, 1, [length + SETTLING + STEPS // 2] * count, count)
        rates = f"{count / step:,.0f} tokens a second, limit {count / least:,.0f}: {least / step:.0%}"
        print(f"decode {count} x {length:,}: {step * 1000:.2f} ms a step, {rates}")
    for (count, length), (seconds, scratch) in prefills.items():
        least = floor(config, ceilings, length, [length] * count, count)
        rates = f"{count * length / seconds:,.0f} tokens a second, limit {count * length / least:,.0f}"
        print(f"prefill {count} x {length:,}: {rates}: {least / seconds:.0%}; {scratch >> 20:,} MiB of scratch memory")


def main(folder):
    with Engines(folder, **FLAGS, kv_cache_memory_bytes=10 << 30) as engines:
        found = measure(engines)
    report(json.loads(Path(folder, "config.json").read_text()), measure_ceilings(), *found)


if __name__ == "__main__":
    main(sys.argv[1])
