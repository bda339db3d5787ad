"""Offline generation speed of the whole engine."""

import gc
import random
import statistics
import time
from pathlib import Path
from typing import Any

from moray.bench.accuracy import check_sample, draw_sample
from moray.bench.workloads import Workload, longest_request
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.hub import fetch
from moray.llm import LLM
from moray.messages.sampling import SamplingParams
from moray.models.registry import read_spec
from moray.moe.table import ALL_TRANSPORTS


class WorkloadTimer:
    """Runs workloads on random prompts, at temperature 1 unless they say otherwise."""

    def __init__(self, llm: LLM, ids: range) -> None:
        self._llm, self._ids, self._rng = llm, ids, random.Random(0)

    def seconds(self, workload: Workload) -> float:
        prompts = [self._rng.choices(self._ids, k=request.prompt) for request in workload.requests]
        params = [
            SamplingParams(max_tokens=request.output, ignore_eos=True, detokenize=False, **workload.sampling)
            for request in workload.requests
        ]
        start = time.perf_counter()
        results = self._llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        for result, request in zip(results, workload.requests, strict=True):
            if len(result.outputs[0].token_ids) != request.output:
                raise MorayError(f"a request ended before its {request.output} tokens, so the time would mean nothing")
        return elapsed

    def rate(self, workload: Workload) -> float:
        """Tokens a second."""
        seconds = self.seconds(workload)
        if not workload.decode:
            return (workload.prompt_tokens if workload.only_prompts else workload.output_tokens) / seconds
        seconds -= self.seconds(workload.cut(1))
        if seconds <= 0:
            raise MorayError("a workload took no longer than its prompts alone; decode=true needs more output tokens")
        return (workload.output_tokens - len(workload.requests)) / seconds


def bench_flags(config: EngineConfig, workloads: dict[str, Workload]) -> dict[str, Any]:
    """The arguments of an `LLM` that is timed on these workloads."""
    longest = longest_request(workloads)
    defaults: dict[str, Any] = {"max_model_len": longest, "enable_prefix_caching": False, "skip_tokenizer_init": True}
    if config.all2all_backend != "auto":
        defaults["force_all2all"] = True  # or a lone rank would pass it by
    flags = defaults | config.model_dump(exclude_unset=True)
    max_model_len = flags["max_model_len"] or longest
    if max_model_len < longest:
        raise MorayError(f"the longest request has {longest} tokens, more than --max-model-len {max_model_len}")
    return flags


def prompt_ids(config: EngineConfig) -> range:
    return range(min(read_spec(fetch(config, weights=False), config.hf_overrides).vocab, 100_000))


def bench_engine(config: EngineConfig, workloads: dict[str, Workload], repeats: int) -> dict[str, Any]:
    """With no prefix cache; each rate is the median of the runs after a short one."""
    flags, ids = bench_flags(config, workloads), prompt_ids(config)
    started = time.perf_counter()
    with LLM(**flags) as llm:
        start_up = time.perf_counter() - started
        group = llm.status()["groups"][0]
        sample = draw_sample(llm, flags["max_model_len"] or longest_request(workloads), ids)
        timer = WorkloadTimer(llm, ids)
        gc.freeze()  # a full collection over torch's modules would add a quarter of a second to some run
        for workload in workloads.values():
            timer.seconds(workload.cut(8))
        rates = {
            name: round(statistics.median(timer.rate(workload) for _ in range(repeats)), 1)
            for name, workload in workloads.items()
        }
        gc.unfreeze()
    accuracy = check_sample(sample, EngineConfig.parse(flags))  # only now is the GPU's memory free for the reference
    names: dict[str, Any] = {
        "model": Path(config.model).name,
        "backend": config.moe_backend,
        "transport": group["transport"],
    }
    names["lone_rank_all2all"] = group["size"] == 1 and not ALL_TRANSPORTS[group["transport"]].single_rank
    return {**names, "start_up_s": round(start_up), "tokens_per_s": rates, **accuracy}
