"""Each family against transformers, through the engine."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from moray.models.loader.weights import Weights
from moray.models.registry import read_spec
from moray.moe.routing import choose
from moray.quant.tensor import Format
from tests.checkpoints import (
    BLOCKS,
    COMMON,
    FAMILIES,
    assert_greedy_matches,
    assert_within_bf16_error,
    edit_tensors,
    oracle,
    random_prompt,
    reference_logprobs,
    write_tiny,
)
from tests.engine.standins import as_on_a_gpu
from tests.models.rounding import assert_within_fp8_error
from tests.ranks import Engines, request

PROMPTS = [random_prompt(length) for length in (1, 5, 16, 17, 70)]  # past gpt-oss's window, and on page bounds
BY_BLOCKS = [name for name, config in FAMILIES.items() if config["model_type"] in BLOCKS]


def check(engines, folder):
    results = engines.generate([request(prompt, 20) for prompt in PROMPTS])
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_greedy_matches(oracle(folder), prompt, result.tokens, result.logprobs)
    assert len({token for result in results for token in result.tokens}) > 20, "the model says too little to test"


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers(tiny, family, ranks):
    with Engines(tiny(family), ranks, moe_activations="bf16", max_num_batched_tokens=29) as engines:
        check(engines, tiny(family))


def test_fp8_activations_are_the_default_of_an_fp8_checkpoint_and_stay_close(tiny):
    folder, prompt = tiny("qwen3_fp8"), random_prompt(200)
    with Engines(folder, 2) as engines:
        assert engines.info.summary["activation_format"] == "fp8_group"
        ((output,),) = engines.generate([request(prompt, 0, prompt_logprobs=0)])
    assert_within_fp8_error(folder, prompt, [entry.chosen for entry in output.prompt_logprobs], Format.FP8_GROUP)


def test_transformers_reads_our_mxfp4_checkpoint_as_we_do(tiny):
    from transformers import AutoModelForCausalLM, Mxfp4Config

    theirs = AutoModelForCausalLM.from_pretrained(tiny("gpt_oss"), quantization_config=Mxfp4Config(dequantize=True))
    ours = oracle(tiny("gpt_oss")).state_dict()
    for name, tensor in theirs.state_dict().items():
        assert torch.equal(tensor.float(), ours[name]), name


@pytest.mark.parametrize("family", [name for name in FAMILIES if "quantization_config" not in FAMILIES[name]])
def test_opens_what_transformers_saves(tiny, family, tmp_path):
    """Its own spellings of the config, its own tensor names, float32, and several files."""
    oracle(tiny(family)).save_pretrained(tmp_path, max_shard_size="1MB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    with Engines(tmp_path) as engines:
        check(engines, tiny(family))


def test_qwen3_with_stacked_experts_and_unnormalised_weights(tmp_path):
    folder = write_tiny(tmp_path / "tiny", "qwen3", norm_topk_prob=False)
    oracle(folder).save_pretrained(tmp_path / "stacked", save_original_format=False)
    with Engines(tmp_path / "stacked", 2) as engines:
        check(engines, folder)


def test_gpt_oss_with_the_128_experts_and_four_choices_of_120b(tmp_path):
    folder = write_tiny(tmp_path, "gpt_oss", num_local_experts=128, num_experts_per_tok=4, intermediate_size=32)
    with Engines(folder, 3) as engines:
        check(engines, folder)


@pytest.mark.parametrize("layout", ["transformers' own", "early NVFP4"])
def test_kimi_k25_under_its_other_names(tiny, tmp_path, layout):
    def drop_model(tensors):
        for name in list(tensors):
            tensors[name.replace(".model.layers.", ".layers.")] = tensors.pop(name)

    if layout == "early NVFP4":
        edit_tensors(shutil.copytree(tiny("kimi_k25"), tmp_path, dirs_exist_ok=True), drop_model)
    else:
        oracle(tiny("kimi_k25")).save_pretrained(tmp_path, save_original_format=False)
    with Engines(tmp_path) as engines:
        check(engines, tiny("kimi_k25"))


def test_yarn_scales_only_the_rotated_part_of_a_head(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
    folder = write_tiny(tmp_path, "glm4", rope_scaling=yarn, partial_rotary_factor=0.25, use_qk_norm=False)
    with Engines(folder) as engines:
        check(engines, folder)


def test_a_norm_across_heads_gives_the_same_bits_in_any_batch(tiny):
    with Engines(tiny("minimax"), tensor_parallel_size=2, deterministic=True, enable_prefix_caching=False) as engines:
        (alone,) = engines.generate([request(PROMPTS[3])])
        *_, crowded, _ = engines.generate([request(prompt) for prompt in PROMPTS])
    assert crowded.logprobs == alone.logprobs
    assert_greedy_matches(oracle(tiny("minimax")), PROMPTS[3], alone.tokens, alone.logprobs)


def test_a_float32_router_keeps_its_precision_in_a_bfloat16_model(tiny):
    folder, x = tiny("minimax"), torch.randn(500, 128, generator=torch.Generator().manual_seed(0)).bfloat16()

    def route(engine):
        router = engine.runner.decoder.moe_layers[0].router
        routes = router(x, torch.tensor(len(x)))
        return router.spec, routes.slots.tolist(), routes.weights.tolist()

    with Engines(folder, dtype="bfloat16") as engines:
        (result,) = engines.generate([request(PROMPTS[4], 100)])
        spec, slots, weights = engines.call(route)
    assert_within_bf16_error(folder, [(PROMPTS[4] + result.tokens, result.logprobs)])
    stored, block = load_file(folder / "model.safetensors"), "model.layers.0.block_sparse_moe"
    experts, expected = choose(
        x.float() @ stored[f"{block}.gate.weight"].T, stored[f"{block}.e_score_correction_bias"], spec
    )
    assert slots == experts.tolist()
    torch.testing.assert_close(torch.tensor(weights), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", [*BY_BLOCKS, "minimax"])
def test_dummy_weights_need_only_the_config_and_agree_across_layouts(tiny, family, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny(family) / "config.json").read_bytes())
    results = []
    for ranks in (1, 2):
        with Engines(tmp_path, ranks, load_format="dummy", moe_activations="bf16") as engines:
            results += engines.generate([request(PROMPTS[2])])
    assert results[0].tokens == results[1].tokens
    assert results[0].logprobs == pytest.approx(results[1].logprobs, abs=1e-3)


@pytest.mark.parametrize("quantization", ["fp8", "mxfp4", "nvfp4"])
def test_quantisation_on_load_stays_near_the_original(tiny, quantization):
    folder, prompt = tiny("qwen3"), random_prompt(100)
    with Engines(folder, 2, quantization=quantization) as engines:
        assert engines.info.summary["weight_format"].startswith(quantization)
        ((output,),) = engines.generate([request(prompt, 0, prompt_logprobs=0)])
    expected = reference_logprobs(oracle(folder), prompt)[range(99), prompt[1:]]
    errors = (torch.tensor([entry.chosen for entry in output.prompt_logprobs]) - expected).abs()
    assert 1e-3 < errors.median() < 0.25


def test_a_rank_reads_only_its_own_experts(tiny):
    def spy(_):
        expert, Weights.asked = Weights.expert, []
        Weights.check = lambda _: None  # which looks at headers alone
        Weights.expert = lambda self, *where: Weights.asked.append(where) or expert(self, *where)

    with Engines(tiny("gpt_oss"), 3, before=spy) as engines:
        asked = [engines.call(lambda _: Weights.asked, rank) for rank in range(3)]
    assert asked == [[(layer, e) for layer in (0, 1) for e in own] for own in ((0, 1, 2), (3, 4, 5), (6, 7))]


@pytest.mark.parametrize(
    ("family", "dp_size", "tp_size"),
    [(family, 2, 2) for family in FAMILIES] + [(family, 1, 4) for family in (*BY_BLOCKS, "minimax")],
)
def test_tp_groups_match_transformers_and_dispatch_each_token_once(tiny, family, dp_size, tp_size):
    flags = {"tensor_parallel_size": tp_size, "moe_activations": "bf16", "max_num_batched_tokens": 29}
    with Engines(tiny(family), dp_size, after=as_on_a_gpu if tp_size == 2 else None, **flags) as engines:
        check(engines, tiny(family))
        routed = [engines.call(lambda e: int(e.runner.decoder.moe_layers[0].router.load.sum()), r) for r in range(4)]
        top_k = engines.call(lambda engine: engine.runner.decoder.spec.routing.top_k)
    assert sum(routed) == top_k * sum(len(prompt) + 19 for prompt in PROMPTS)
    assert min(routed) > 0


def test_minimax_may_give_its_rotary_dim_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(COMMON | FAMILIES["minimax"] | {"partial_rotary_factor": None}))
    assert read_spec(tmp_path).rotary_dim == 32


@pytest.mark.parametrize(("family", "expected"), [("qwen3", {2, 7}), ("minimax", {7})])
def test_the_generation_config_adds_end_tokens_or_replaces_a_stale_one(tmp_path, family, expected):
    (tmp_path / "config.json").write_text(json.dumps(COMMON | FAMILIES[family] | {"eos_token_id": 2}))
    assert read_spec(tmp_path).eos_ids == {2}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert read_spec(tmp_path).eos_ids == expected
