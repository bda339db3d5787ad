"""DeepSeek-V4 keeps the engine's promises, far past its window, its top-k and its 128-token groups."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from moray.attention import backends
from moray.bench import synth
from moray.config.engine import EngineConfig
from moray.engine.setup.estimate import estimate
from moray.errors import MorayError
from moray.models import decoder
from moray.models.registry import open_weights, read_spec
from moray.scheduler.pages import PagePool
from tests.checkpoints import (
    COMMON,
    DEEPSEEK_V4,
    assert_greedy_matches,
    assert_within_bf16_error,
    edit_tensors,
    oracle,
    random_prompt,
    reference_logprobs,
)
from tests.engine.standins import as_on_a_gpu
from tests.engine.test_recurrent_state import assert_same_bits_through_everything
from tests.eplb.shuffler import generate_while_shuffling
from tests.ranks import Engines, request

PROMPT = random_prompt(300)
ROOM = {"kv_cache_memory_bytes": 1 << 27}
TWO_SHARES = {"tensor_parallel_size": 2, "gpus_per_rank": 0.5, "all2all_backend": "alltoall", "enable_dbo": True}
TWO_SHARES |= {"dbo_prefill_token_threshold": 2}


@pytest.fixture
def folder(tiny):
    return tiny("deepseek_v4")


def scores(engines, prompt=PROMPT):
    ((output,),) = engines.generate([request(prompt, 0, prompt_logprobs=0)])
    return torch.tensor([entry.chosen for entry in output.prompt_logprobs])


def in_turn(engines):
    """Chunks of 29 end anywhere in a group. The hits end within a group of 128, and the last reply completes one."""
    prompts = [PROMPT, PROMPT[:180] + random_prompt(90), PROMPT[:250]]
    results = [engines.generate([request(prompt, 10)], 0)[0] for prompt in prompts]
    assert [result[0].cached_tokens for result in results] == [0, 176, 240]
    return list(zip(prompts, results, strict=True))


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, {}),
        (3, {"enable_dbo": True, "dbo_prefill_token_threshold": 2}),
        (2, {"tensor_parallel_size": 2, "after": as_on_a_gpu}),
    ],
    ids=["one", "three-in-micro-batches", "dp2-tp2-in-graphs"],
)
def test_chunk_borders_and_prefix_hits_within_a_group_match_transformers(folder, ranks, flags):
    with Engines(folder, ranks, max_num_batched_tokens=29, **ROOM, **flags) as engines:
        for prompt, result in in_turn(engines):
            assert_greedy_matches(oracle(folder), prompt, result.tokens, result.logprobs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("budget", "hopper", "layout"),
    [(29, True, {}), (1024, True, {}), (1024, False, {}), (128, True, TWO_SHARES)],
    ids=["short-chunks", "long-chunks", "triton", "tp2-in-micro-batches"],
)
def test_and_on_a_gpu(folder, budget, hopper, layout):
    def as_on_other_gpus(_):
        backends.hopper_obstacle = lambda *_: "this test is of Triton's kernels"

    flags = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": budget, **ROOM, **layout}
    with Engines(folder, before=None if hopper else as_on_other_gpus, **flags) as engines:
        pairs, prompts = in_turn(engines), [random_prompt(length) for length in (1, 120, 250, 380, 700)]
        pairs += zip(prompts, engines.generate([request(one, 150, temperature=1) for one in prompts]), strict=True)
    assert_within_bf16_error(folder, [(prompt + result.tokens, result.logprobs) for prompt, result in pairs])


def test_each_kind_of_entry_matters_from_where_it_begins(folder, tmp_path):
    """Or the other tests would pass without the indexer's choice, or without the entries of 128 tokens."""

    def mute(tensors):
        (name,) = [name for name in tensors if "2.attn.compressor" in name and "norm" in name]
        tensors[name].zero_()

    muted, found = edit_tensors(shutil.copytree(folder, tmp_path / "muted"), mute), []
    for model, flags in ((folder, {}), (folder, {"hf_overrides": {"index_topk": 999}}), (muted, {})):
        with Engines(model, **ROOM, **flags) as engines:
            found.append(scores(engines))
    for other, start in zip(found[1:], (4 * DEEPSEEK_V4["index_topk"] + 3, 127), strict=True):
        changes = (other - found[0]).abs()
        assert changes[:start].max() < 1e-4 and changes[start:].median() > 0.01


def few_pages(engine):
    """So that sequences are preempted, while the prefix cache keeps its room."""

    class Squeezed(PagePool):
        free = property(lambda pool: PagePool.free.fget(pool) - pool.size + 38)

    engine.scheduler.pool.__class__ = Squeezed


def test_prefix_hits_preemption_chunk_borders_and_a_killed_rank_change_no_bit(folder):
    def prepare(engine):
        few_pages(engine)
        as_on_a_gpu(engine)

    assert_same_bits_through_everything(folder, prepare)


@pytest.mark.gpu
def test_nor_do_they_on_a_gpu(folder):
    sequences = assert_same_bits_through_everything(folder, few_pages, device="cuda", max_num_seqs=8)
    assert_within_bf16_error(folder, sequences)


def test_experts_move_meanwhile_and_the_table_by_token_id_counts_towards_their_load(folder):
    prompts = [random_prompt(40, seed) for seed in range(2)]
    with Engines(folder, 2, enable_eplb=True, eplb_config={"num_redundant_experts": 2}) as engines:
        scores(engines, PROMPT[:50])
        load = engines.call(lambda engine: engine.runner.decoder.moe_layers[0].router.load.tolist())
        results = list(generate_while_shuffling(engines, prompts, 8, placements=3))
    assert load == oracle(folder).model.layers[0].mlp.gate.tid2eid[PROMPT[:50]].flatten().bincount().tolist()
    for index, result in results:
        assert_greedy_matches(oracle(folder), prompts[index], result.tokens, result.logprobs)
    assert results


def test_rejected_drafts_leave_no_trace_in_the_entries_and_eagle3_is_refused(folder):
    speculation = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
    prompt = random_prompt(245)
    with Engines(folder, speculative_config=speculation, after=as_on_a_gpu, **ROOM) as engines:
        (result,) = engines.generate([request(prompt, 40)])
        assert engines.call(lambda engine: engine.totals.draft_tokens) > 40
    assert_greedy_matches(oracle(folder), prompt, result.tokens, result.logprobs)
    config = EngineConfig(model=str(folder), device="cpu", speculative_config={"method": "eagle3", "model": "x"})
    with pytest.raises(MorayError, match="eagle3 takes no model with several residual streams"):
        estimate(config.settle(0), 1 << 36)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_fp8_cache_stays_near_and_holds_what_the_dry_run_says(folder, device):
    flags = {"kv_cache_dtype": "fp8", "device": device, "kv_cache_memory_bytes": 1 << 24, "max_num_batched_tokens": 64}
    with Engines(folder, **flags) as engines:
        found, tokens = scores(engines), engines.info.summary["kv_cache_tokens"]
    assert 1e-3 < (found - reference_logprobs(oracle(folder), PROMPT)[range(299), PROMPT[1:]]).abs().median() < 0.15
    assert estimate(EngineConfig(model=str(folder), **flags).settle(1), 1 << 36).kv_tokens == tokens


SMALL = {"hidden_size": 256, "n_routed_experts": 8, "moe_intermediate_size": 128, "vocab_size": 272, "index_topk": 8}
SMALL |= {"q_lora_rank": 128, "num_attention_heads": 4, "o_groups": 2, "o_lora_rank": 128, "index_n_heads": 32}


def write_rank(folder, monkeypatch, fmt="fp8", **sizes):
    """`synth`'s, with each kind of layer, and with attention and experts strong enough to matter."""
    monkeypatch.setitem(synth.MODELS, "v4-flash-rank", synth.V4_FLASH_RANK | sizes)
    monkeypatch.setattr(synth, "ATTENTION_GAIN", 2.0)
    monkeypatch.setattr(synth, "V4_EXPERT_GAIN", 1.0)
    synth.write_checkpoint("v4-flash-rank", folder, fmt, 3)
    return folder


@pytest.mark.parametrize(("fmt", "experts", "weights"), [("fp8", "fp4", "mxfp4"), ("nvfp4", "fp4", "nvfp4")])
def test_the_published_formats_under_deepseeks_own_names(tmp_path, monkeypatch, fmt, experts, weights):
    """transformers reads them by its own table of DeepSeek's names, and leaves none over."""
    folder = write_rank(tmp_path, monkeypatch, fmt, **SMALL, expert_dtype=experts)
    with Engines(folder, moe_activations="bf16", **ROOM) as engines:
        assert engines.info.summary["weight_format"] == weights
        (result,) = engines.generate([request(PROMPT[:140], 5)])
    assert_greedy_matches(oracle(folder), PROMPT[:140], result.tokens, result.logprobs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_side_stream_changes_no_bit(tmp_path, monkeypatch, device):
    folder, forks = write_rank(tmp_path, monkeypatch, **SMALL), set()

    def count_forks(_):
        def side_by_side(side, main, where, on_a_gpu=decoder.side_by_side):
            forks.add(where.type)
            return on_a_gpu(side, main, where) if device == "cuda" else (side(), main())

        decoder.side_by_side = side_by_side
        if device == "cpu":
            decoder.is_capturing, decoder._suits_side_stream = lambda _: True, lambda _: True

    def keep_forks(engine):
        engine.forks = forks

    flags = {"device": device, "deterministic": True, "max_num_seqs": 4, "max_num_batched_tokens": 32, **ROOM}
    found = []
    for more in ({"enforce_eager": True}, {"before": count_forks}):
        with Engines(folder, after=keep_forks, **flags, **more) as engines:
            results = engines.generate([request(random_prompt(length), 16) for length in (5, 118, 120)])
            found.append([(result.tokens, result.logprobs) for result in results])
            assert engines.call(lambda engine: engine.forks) == ({device} if "before" in more else set())
    assert found[0] == found[1]


def test_a_later_release_converted_to_fp8_as_sglangs_tools_leave_it(tmp_path, monkeypatch):
    """With DSpark's keys and tensors, a widened `wo_a` beside its old scales, and no `expert_dtype`."""
    folder, prompt = write_rank(tmp_path / "first", monkeypatch, **SMALL, expert_dtype="fp8"), PROMPT[:40]
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    for index, layer in enumerate(oracle(folder).model.layers):
        tensors[f"layers.{index}.attn.wo_a.weight"] = layer.self_attn.o_a_proj.weight.detach().bfloat16()
    save_file(tensors | {"mtp.2.markov_head.markov_w1.weight": torch.ones(4)}, tmp_path / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"dspark_block_size": 5, "dspark_markov_rank": 256}
    del config["expert_dtype"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(MorayError, match=r"experts are stored in FP8.*hf-overrides"):
        open_weights(tmp_path, read_spec(tmp_path)).check()
    with Engines(tmp_path, moe_activations="bf16", hf_overrides={"expert_dtype": "fp8"}) as engines:
        (result,) = engines.generate([request(prompt, 3)])
    assert_greedy_matches(oracle(folder), prompt, result.tokens, result.logprobs)


def test_a_table_that_names_an_expert_twice_or_none_is_refused(folder, tmp_path):
    for wrong in ([3, 3], [0, 8]):

        def spoil(tensors, wrong=wrong):
            next(tensor for name, tensor in tensors.items() if "tid2eid" in name)[7] = torch.tensor(wrong)

        edit_tensors(shutil.copytree(folder, tmp_path, dirs_exist_ok=True), spoil)
        with pytest.raises(MorayError, match=r"sends token 7 to .* not 2 different experts of 8"):
            open_weights(tmp_path, read_spec(tmp_path)).check()


@pytest.mark.parametrize(
    ("keys", "flags", "message"),
    [
        ({"compress_ratios": [0, 4]}, {}, "compress_ratios has 2 entries for 4 layers"),
        ({"compress_ratios": [0, 4, 64, 4]}, {}, "compress_ratios.2"),
        ({"compress_rates": {"compressed_sparse_attention": 8}}, {}, "does not read.*compress_rates"),
        ({"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]}, {}, "does not read.*mlp_layer_types"),
        ({"o_groups": 3}, {}, "4 heads do not make 3 equal groups"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor and qk_rope_head_dim disagree"),
        ({"scoring_func": "sigmoid"}, {}, "scoring_func"),
        ({}, {"tensor_parallel_size": 4}, "does not divide 2 groups of heads"),
        ({"hc_mult": 2}, {"device": "cuda"}, "GPUs take 4 residual streams"),
        ({"head_dim": 256}, {"device": "cuda"}, "not 64 of 256"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, keys, flags, message):
    (tmp_path / "config.json").write_text(json.dumps(COMMON | DEEPSEEK_V4 | keys))
    with pytest.raises(MorayError, match=message):
        estimate(EngineConfig(model=str(tmp_path), **{"device": "cpu"} | flags).settle(1), 1 << 36)
