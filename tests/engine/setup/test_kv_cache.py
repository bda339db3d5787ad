"""The KV cache's type and size, through the engine."""

import pytest
import torch

from moray.config.engine import EngineConfig
from moray.engine.setup import kv_cache
from moray.engine.setup.estimate import estimate
from moray.engine.setup.preflight import preflight_here
from moray.errors import MorayError
from tests.checkpoints import oracle, random_prompt, reference_logprobs
from tests.engine.test_gpu import GPU, count_compiles
from tests.ranks import Engines, request

PROMPTS = [random_prompt(length) for length in (1, 17, 70, 300)]


def median_error(folder, results):
    errors = []
    for prompt, result in zip(PROMPTS, results, strict=True):
        exact = reference_logprobs(oracle(folder), (prompt + result.tokens)[:-1], 12)[range(12), result.tokens]
        errors.append((torch.tensor(result.logprobs) - exact).abs())
    return float(torch.cat(errors).median())


def test_fp8_holds_more_tokens_as_the_dry_run_says_and_stays_close(tiny):
    folder = tiny("gpt_oss")
    flags = {"kv_cache_memory_bytes": 1 << 18, "max_num_batched_tokens": 24, "device": "cpu"}
    with Engines(folder, kv_cache_dtype="fp8", **flags) as engines:
        tokens = engines.info.summary["kv_cache_tokens"]
        results = engines.generate([request(prompt, 12) for prompt in PROMPTS])
    assert tokens == (64 - 1 - 5) * 16  # pages of one layer: less the padding's, and the window's
    config = EngineConfig(model=str(folder), kv_cache_dtype="fp8", **flags).settle(0)
    assert estimate(config, 1 << 36).kv_tokens == tokens
    assert 1e-4 < median_error(folder, results) < 0.1


def test_a_request_may_end_between_the_scheduling_of_its_next_step_and_that_step(tiny):
    """As on a GPU, when a step's tokens have arrived before the next step is queued."""
    with Engines(tiny("gpt_oss"), after=lambda engine: setattr(engine, "eager_waits", False)) as engines:
        whole = engines.generate([request(prompt, 12) for prompt in PROMPTS[:3]])
        stop = whole[1].tokens[4]
        requests = [request(prompt, 12, stop_ids=[stop] * (index == 1)) for index, prompt in enumerate(PROMPTS[:3])]
        first, stopped, last = engines.generate(requests)
    assert stopped.tokens == whole[1].tokens[: whole[1].tokens.index(stop) + 1]
    assert (first.tokens, last.tokens) == (whole[0].tokens, whole[2].tokens)


def test_a_replacement_exceeds_its_share_of_the_card_to_hold_the_longest_request(tiny, monkeypatch):
    resolved = preflight_here(EngineConfig(model=str(tiny()), device="cpu", max_model_len=1024).settle(0))
    needed = kv_cache.smallest_cache(resolved, 1024)
    arguments = resolved, torch.device("cuda"), 1, 0

    def on_a_card_with(pages):
        monkeypatch.setattr(kv_cache, "gpu_room", lambda share, _: int(share * pages * kv_cache.page_bytes(resolved)))

    on_a_card_with(needed.pages)
    with pytest.raises(MorayError, match="one request needs 1024"):
        kv_cache.cache_size(*arguments)
    assert kv_cache.replacement_cache_size(*arguments) == needed
    on_a_card_with(needed.pages - 1)
    with pytest.raises(MorayError, match="one request needs 1024"):
        kv_cache.replacement_cache_size(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek", "llama4"])
def test_fp8_on_a_gpu_stays_close_and_compiles_nothing_once_ready(tiny, family):
    with Engines(tiny(family), after=count_compiles, kv_cache_dtype="fp8", **GPU) as engines:
        results = engines.generate([request(prompt, 12) for prompt in PROMPTS])
        assert engines.call(lambda engine: engine.compiled) == []
    assert median_error(tiny(family), results) < 0.1
