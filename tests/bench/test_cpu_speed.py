"""One CPU rank against transformers' `generate`, on real weights. It needs a quiet machine."""

import statistics
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

import moray
from moray.actors.cluster.connection import cores
from tests.checkpoints import random_prompt

PROMPT, OUTPUT = 32, 32


@pytest.mark.slow
@pytest.mark.granite
def test_granite_generates_at_least_as_fast_as_in_transformers(granite):
    torch.set_num_threads(cores())
    model = AutoModelForCausalLM.from_pretrained(granite, dtype=torch.float32)
    params = moray.SamplingParams(temperature=0, max_tokens=OUTPUT, ignore_eos=True, detokenize=False)

    def theirs(prompts):
        ids = torch.tensor(prompts)
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=OUTPUT, max_new_tokens=OUTPUT)

    def rate(generate, prompts):
        start = time.perf_counter()
        generate(prompts)
        return len(prompts) * OUTPUT / (time.perf_counter() - start)

    ratios = []
    with moray.LLM(granite, device="cpu", enable_prefix_caching=False, kv_cache_memory_bytes=1 << 28) as llm:
        sides = [lambda prompts: llm.generate(prompts, params), theirs]
        for count in (1, 16):
            prompts = [random_prompt(PROMPT, seed, 40_000) for seed in range(count)]
            runs = [[rate(side, prompts) for side in sides] for _ in range(3)]
            ours, other = map(statistics.median, zip(*runs, strict=True))
            print(f"{count} requests: {ours:.1f} tokens a second, and {other:.1f} in transformers; {runs}")
            ratios.append(ours / other)
    assert min(ratios) >= 1
