"""The check that an engine which was timed also computed the right thing."""

import random
from typing import Any, NamedTuple

import torch

from moray.bench.reference import reference_scores
from moray.config.engine import EngineConfig
from moray.engine.setup.preflight import preflight
from moray.errors import MorayError
from moray.llm import LLM
from moray.messages.groups import BackendNames
from moray.messages.sampling import SamplingParams
from moray.quant.tensor import Format

REQUESTS, PROMPT, OUTPUT = 12, 150, 32
TOLERANCES = {"median": 0.1, "99th percentile": 0.5}
TOLERANCES_FP8 = {"median": 0.2, "99th percentile": 0.8}
"""Of a logprob's error, as a share of the spread of all logprobs in its row. An unrelated model is off by about 1."""


class ScoredSample(NamedTuple):
    """Requests of one length. The first ran alone, and the rest together."""

    sequences: list[list[int]]
    logprobs: list[list[float]]
    """Of every token but the first."""
    prompt_length: int


def draw_sample(llm: LLM, max_model_len: int, ids: range) -> ScoredSample:
    rng, output_length = random.Random(1), min(OUTPUT, max_model_len // 2)
    prompt_length = min(PROMPT, max_model_len - output_length)
    prompts = [rng.choices(ids, k=prompt_length) for _ in range(REQUESTS)]
    settings: dict[str, Any] = {"max_tokens": output_length, "ignore_eos": True, "detokenize": False, "logprobs": 0}
    params = [SamplingParams(**settings, prompt_logprobs=0, seed=seed) for seed in range(REQUESTS)]
    results = llm.generate(prompts[:1], params[:1], use_tqdm=False)
    results += llm.generate(prompts[1:], params[1:], use_tqdm=False)
    sequences, logprobs = [], []
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        sequences.append(prompt + output.token_ids)
        rows = [row for row in result.prompt_logprobs or [] if row] + (output.logprobs or [])
        logprobs.append([row[token].logprob for token, row in zip(sequences[-1][1:], rows, strict=True)])
    return ScoredSample(sequences, logprobs, prompt_length)


def check_sample(sample: ScoredSample, config: EngineConfig) -> dict[str, float]:
    """Raises unless the logprobs are near the reference's, in each of the four kinds of step."""
    # The reference runs no back end, but named experts may have a format of activations of their own.
    backends = BackendNames(
        "local", config.moe_backend.replace("auto", "torch"), "torch", hopper=False, reformable=True
    )
    resolved = preflight(config.settle(torch.cuda.device_count()), backends, check=False)
    on_gpu = resolved.config.device == "cuda" and torch.cuda.is_available()  # the ranks may be on other machines
    expected, spreads = reference_scores(resolved, sample.sequences, torch.device("cuda" if on_gpu else "cpu"))
    errors = (torch.tensor(sample.logprobs) - expected).abs() / spreads
    prefill, decode = errors.tensor_split([sample.prompt_length], 1)
    kinds = {
        "a lone prompt": prefill[:1],
        "a batch of prompts": prefill[1:],
        "a lone request's decoding": decode[:1],
        "a batch's decoding": decode[1:],
    }
    tolerances = TOLERANCES if resolved.experts.activations is Format.PLAIN else TOLERANCES_FP8

    def worst(statistic: str, share: float) -> float:
        found = {kind: float(rows.quantile(share)) for kind, rows in kinds.items() if rows.numel()}
        for kind, error in found.items():
            if not error <= tolerances[statistic]:  # NaN fails too
                raise MorayError(
                    f"the engine's logprobs are off by {error:.3f} of their spread in {kind}, "
                    f"where the {statistic} may be {tolerances[statistic]}"
                )
        return round(max(found.values()), 5)

    return {
        "logprob_error": worst("median", 0.5),
        "tolerance": tolerances["median"],
        "logprob_error_p99": worst("99th percentile", 0.99),
        "tolerance_p99": tolerances["99th percentile"],
    }
