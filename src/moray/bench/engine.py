"""Offline generation speed of the whole engine."""

import random
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

from moray.api.llm import LLM
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.hub import fetch
from moray.messages.sampling import SamplingParams
from moray.models.load import read_spec


class Workload(NamedTuple):
    requests: int
    prompt: int
    output: int

    @property
    def counted(self) -> int:
        """Output tokens, or prompt tokens where there is next to no output."""
        return self.requests * (self.output if self.output > 1 else self.prompt)


WORKLOADS = {
    "single": Workload(1, 128, 512),
    "batch32": Workload(32, 128, 512),
    "saturated": Workload(256, 512, 512),
    "prefill": Workload(64, 4096, 1),
}
REPEATS = 3


def bench_engine(config: EngineConfig, workloads: dict[str, Workload]) -> dict[str, Any]:
    """Random prompts at temperature 1 with no prefix cache; the median of three runs after a short one."""
    longest = max(workload.prompt + workload.output for workload in workloads.values())
    defaults: dict[str, Any] = {"max_model_len": longest, "enable_prefix_caching": False, "skip_tokenizer_init": True}
    ids = range(min(read_spec(fetch(config, weights=False)).vocab, 100_000))
    rng = random.Random(0)
    started = time.perf_counter()
    with LLM(**defaults | config.model_dump(exclude_unset=True)) as llm:
        start_up = time.perf_counter() - started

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
    name = Path(config.model).name
    return {"model": name, "backend": config.moe_backend, "start_up_s": round(start_up), "tokens_per_s": rates}
