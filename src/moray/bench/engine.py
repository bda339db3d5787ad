"""Offline generation speed of the whole engine."""

import random
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from moray.bench.reference import reference_logprobs
from moray.bench.workloads import Workload
from moray.config.engine import EngineConfig
from moray.engine.setup.preflight import preflight
from moray.errors import MorayError
from moray.hub import fetch
from moray.llm import LLM
from moray.messages.groups import BackendNames
from moray.messages.sampling import SamplingParams
from moray.models.registry import read_spec
from moray.quant.tensor import Format

REPEATS = 3
CHECKED = Workload(12, 150, 8)
"""One of these requests runs alone, and the rest together."""
TOLERANCE, TOLERANCE_FP8 = 0.1, 0.2
"""Of the median error of a logprob, as a share of the spread of all logprobs. An unrelated model is off by about 1."""


def check_logprobs(llm: LLM, config: EngineConfig, ids: range) -> dict[str, float]:
    """Raises unless the engine's logprobs for the tokens that it draws are near those of the reference."""
    assert config.max_model_len
    rng, last = random.Random(1), min(CHECKED.output, config.max_model_len - 1)
    length = min(CHECKED.prompt, config.max_model_len - last)
    prompts = [rng.choices(ids, k=length) for _ in range(CHECKED.requests)]
    params = SamplingParams(temperature=1.0, max_tokens=last, ignore_eos=True, detokenize=False, logprobs=0)
    outputs = [result.outputs[0] for batch in (prompts[:1], prompts[1:]) for result in llm.generate(batch, params)]
    found = [
        [logprobs[token].logprob for token, logprobs in zip(output.token_ids, output.logprobs or [], strict=True)]
        for output in outputs
    ]

    # The reference runs no back end, but named experts may have a format of activations of their own.
    backends = BackendNames(
        "local", config.moe_backend.replace("auto", "torch"), "torch", hopper=False, reformable=True
    )
    resolved = preflight(config.settle(torch.cuda.device_count()), backends, check=False)
    sequences = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
    on_gpu = resolved.config.device == "cuda" and torch.cuda.is_available()  # the ranks may be on other machines
    expected = reference_logprobs(resolved, sequences, last, torch.device("cuda" if on_gpu else "cpu"))
    torch.cuda.empty_cache()
    chosen = expected.gather(2, torch.tensor(sequences)[:, -last:, None])[..., 0]
    errors = (torch.tensor(found) - chosen).abs() / expected.std(2)
    error = max(float(errors[:1].median()), float(errors[1:].median()))
    tolerance = TOLERANCE if resolved.experts.activations is Format.PLAIN else TOLERANCE_FP8
    if not error <= tolerance:
        raise MorayError(f"the engine's logprobs are off by {error:.3f} of their spread, more than {tolerance}")
    return {"logprob_error": round(error, 5), "tolerance": tolerance}


def bench_engine(config: EngineConfig, workloads: dict[str, Workload]) -> dict[str, Any]:
    """Random prompts at temperature 1 with no prefix cache; the median of three runs after a short one."""
    longest = max(workload.prompt + workload.output for workload in workloads.values())
    defaults: dict[str, Any] = {"max_model_len": longest, "enable_prefix_caching": False, "skip_tokenizer_init": True}
    flags = defaults | config.model_dump(exclude_unset=True)
    ids = range(min(read_spec(fetch(config, weights=False)).vocab, 100_000))
    rng = random.Random(0)
    started = time.perf_counter()
    with LLM(**flags) as llm:
        start_up = time.perf_counter() - started
        accuracy = check_logprobs(llm, EngineConfig.parse(flags), ids)

        def seconds(requests: int, prompt: int, output: int) -> float:
            prompts = [rng.choices(ids, k=prompt) for _ in range(requests)]
            params = SamplingParams(temperature=1.0, max_tokens=output, ignore_eos=True, detokenize=False)
            start = time.perf_counter()
            results = llm.generate(prompts, params)
            elapsed = time.perf_counter() - start
            if any(len(result.outputs[0].token_ids) != output for result in results):
                raise MorayError(f"a request ended before its {output} tokens, so the time would mean nothing")
            return elapsed

        for requests, prompt, output in workloads.values():
            seconds(requests, prompt, min(output, 8))
        rates = {
            name: round(workload.counted / statistics.median(seconds(*workload) for _ in range(REPEATS)), 1)
            for name, workload in workloads.items()
        }
    names = {"model": Path(config.model).name, "backend": config.moe_backend}
    return {**names, "start_up_s": round(start_up), "tokens_per_s": rates, **accuracy}
