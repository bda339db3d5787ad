"""A model with sparse attention keeps the engine's promises. test_families.py holds it against transformers."""

import json

import pytest
import torch

from moray.bench import synth
from moray.config.engine import EngineConfig
from moray.engine.setup.estimate import estimate
from moray.errors import MorayError
from moray.models.registry import read_spec
from tests.checkpoints import (
    COMMON,
    GLM5,
    assert_greedy_matches,
    assert_within_bf16_error,
    oracle,
    random_prompt,
    write_tiny,
)
from tests.engine.standins import as_on_a_gpu
from tests.engine.test_recurrent_state import assert_same_bits_through_everything, few_pages
from tests.eplb.shuffler import generate_while_shuffling
from tests.ranks import Engines, request

PROMPT = random_prompt(7 * GLM5["index_topk"])


def scores(folder, prompt=PROMPT, **flags):
    with Engines(folder, **flags) as engines:
        ((output,),) = engines.generate([request(prompt, 0, prompt_logprobs=0)])
    return torch.tensor([entry.chosen for entry in output.prompt_logprobs])


def test_the_choice_matters_from_the_top_k_on(tiny):
    """Or the other tests would pass with dense attention."""
    changes = (scores(tiny("glm5")) - scores(tiny("glm5"), hf_overrides={"index_topk": 999})).abs()
    assert changes[: GLM5["index_topk"]].max() < 1e-4 and changes[GLM5["index_topk"] :].median() > 0.05


def test_prefix_hits_preemption_chunk_borders_and_a_killed_rank_change_no_bit(tiny):
    def prepare(engine):
        few_pages(engine)
        as_on_a_gpu(engine)

    assert_same_bits_through_everything(tiny("glm5"), prepare)


@pytest.mark.gpu
def test_nor_do_they_on_a_gpu(tiny):
    sequences = assert_same_bits_through_everything(tiny("glm5"), few_pages, device="cuda", max_num_seqs=8)
    assert_within_bf16_error(tiny("glm5"), sequences)


def test_each_micro_batch_keeps_its_own_choice_and_a_prefix_brings_its_indexers_keys(tiny):
    folder, prompts = tiny("glm5"), [PROMPT[:70], PROMPT]
    with Engines(folder, 2, enable_dbo=True, dbo_prefill_token_threshold=2) as engines:
        results = [engines.generate([request(prompt, 3)], 0)[0] for prompt in prompts]
    assert [result[0].cached_tokens for result in results] == [0, 64]
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy_matches(oracle(folder), prompt, result.tokens, result.logprobs)


def test_experts_move_meanwhile(tiny):
    folder, prompts = tiny("deepseek_v32"), [random_prompt(40, seed) for seed in range(2)]
    with Engines(folder, 2, enable_eplb=True, eplb_config={"num_redundant_experts": 2}) as engines:
        results = list(generate_while_shuffling(engines, prompts, 8, placements=3))
    for index, result in results:
        assert_greedy_matches(oracle(folder), prompts[index], result.tokens, result.logprobs)
    assert results


def test_an_override_lets_layers_with_an_indexer_reuse_a_choice(tmp_path):
    folder = write_tiny(tmp_path, "glm5", indexer_types=None)
    with Engines(folder, hf_overrides={"index_topk_pattern": "FSF"}) as engines:
        (result,) = engines.generate([request(PROMPT, 5)])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"indexer_types": ["full", "shared", "full"]}))
    assert_greedy_matches(oracle(folder), PROMPT, result.tokens, result.logprobs)


@pytest.mark.parametrize(("kv_cache_dtype", "itemsize"), [("auto", 4), ("fp8", 1)])
def test_the_indexers_keys_count_towards_the_cache(tiny, kv_cache_dtype, itemsize):
    page = 16 * (3 * 576 + 2 * 128) * itemsize
    flags = {"kv_cache_memory_bytes": 50 * page, "kv_cache_dtype": kv_cache_dtype, "device": "cpu"}
    with Engines(tiny("glm5"), **flags) as engines:
        assert engines.call(lambda e: e.runner.attention.cache.nbytes + e.runner.attention.keys.nbytes) == 50 * page
        tokens = engines.info.summary["kv_cache_tokens"]
    assert estimate(EngineConfig(model=str(tiny("glm5")), **flags).settle(0), 1 << 36).kv_tokens == tokens


SMALL = {"hidden_size": 256, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SMALL |= {"intermediate_size": 256, "vocab_size": 272, "q_lora_rank": 256, "num_attention_heads": 4}


def write_rank(folder, monkeypatch, **sizes):
    """`synth`'s, in the published FP8, and with attention strong enough to matter."""
    sizes["num_key_value_heads"] = sizes.get("num_attention_heads", 64)
    monkeypatch.setitem(synth.MODELS, "glm5-rank", synth.GLM5_RANK | sizes)
    monkeypatch.setattr(synth, "ATTENTION_GAIN", 1.0)
    synth.write_checkpoint("glm5-rank", folder, "fp8", 2)
    return folder


def test_the_synthetic_rank_in_fp8(tmp_path, monkeypatch):
    folder = write_rank(tmp_path, monkeypatch, **SMALL, index_topk=20)
    with Engines(folder, moe_activations="bf16") as engines:
        (result,) = engines.generate([request(PROMPT, 5)])
    assert_greedy_matches(oracle(folder), PROMPT, result.tokens, result.logprobs)
    errors = (scores(folder, kv_cache_dtype="fp8") - scores(folder, moe_activations="bf16")).abs()
    assert 1e-3 < errors.median() < 0.15


@pytest.mark.gpu
def test_and_on_a_gpu_with_glm5s_heads_and_past_its_top_k(tmp_path, monkeypatch):
    folder = write_rank(tmp_path, monkeypatch, **SMALL | {"num_attention_heads": 64})
    flags = {"device": "cuda", "max_num_seqs": 4, "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 1 << 26}
    prompts = [random_prompt(2000), random_prompt(3200)]
    with Engines(folder, moe_activations="bf16", **flags) as engines:
        results = engines.generate([request(prompt, 150, temperature=1) for prompt in prompts])
    sequences = [(prompt + result.tokens, result.logprobs) for prompt, result in zip(prompts, results, strict=True)]
    assert_within_bf16_error(folder, sequences, "cuda")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"indexer_types": ["shared", "full", "full"]}, "indexer_types has the first layer reuse"),
        ({"indexer_types": ["full"]}, "indexer_types has 1 entries for 3 layers"),
        ({"index_topk_pattern": "FSX"}, "takes the letters F and S"),
        ({"index_topk_freq": 1}, "indexer_types and index_topk_freq give different layers an indexer"),
        ({"index_head_dim": 32}, "RoPE cannot rotate 64"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"index_kpool": 4}, "does not read.*index_kpool"),
    ],
)
def test_a_config_that_cannot_be_is_refused(tmp_path, keys, message):
    (tmp_path / "config.json").write_text(json.dumps(COMMON | GLM5 | keys))
    with pytest.raises(MorayError, match=message):
        read_spec(tmp_path)


def test_an_indexer_that_the_gpus_kernels_do_not_take_is_refused(tiny):
    config = EngineConfig(model=str(tiny("glm5")), device="cuda", hf_overrides={"index_n_heads": 12}).settle(1)
    with pytest.raises(MorayError, match="not 12 of size 128"):
        estimate(config, 1 << 36)
