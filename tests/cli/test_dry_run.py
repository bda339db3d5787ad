"""`moray serve --dry-run` on the configs of real models, with no weights beside them."""

import json

import pytest

from moray.bench.synth import GPT_OSS_20B
from moray.cli.main import main
from tests.checkpoints import COMMON, DEEPSEEK, FP8
from tests.models.cut import FP8_DYNAMIC
from tests.ranks import Engines

R1 = COMMON | DEEPSEEK | {
    "hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128,
    "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 3,
    "intermediate_size": 18432, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_group": 8, "topk_group": 4,
    "num_experts_per_tok": 8, "vocab_size": 129280, "max_position_embeddings": 163840, "quantization_config": FP8,
}  # fmt: skip
OSS_120B = GPT_OSS_20B | {
    "num_hidden_layers": 36, "num_local_experts": 128, "layer_types": ["sliding_attention", "full_attention"] * 18,
    "quantization_config": {"quant_method": "mxfp4"},
}  # fmt: skip


@pytest.fixture
def dry_run(tmp_path, capsys):
    """The report, and the complaint if there is one."""

    def run(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            complaint = main(["serve", str(tmp_path), "--dry-run", *map(str, flags)])
        except SystemExit as ended:
            complaint = ended.code
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed, complaint

    return run


def test_gpt_oss_120b_fits_one_card(dry_run):
    report, complaint = dry_run(OSS_120B, "--card-gib", 79.6, "-dp", 1, "--json")
    assert (report["fits"], report["weight_format"], report["moe_backend"], complaint) == (True, "mxfp4", "moray", None)
    assert report["bytes"]["experts"] == pytest.approx(36 * 128 * 3 * 2880**2 * 17 / 32, rel=0.01)
    assert "128 slots a rank for 128 experts" in dry_run(OSS_120B, "--card-gib", 79.6, "-dp", 1)[0]


def test_deepseek_r1_says_how_many_ranks_it_needs(dry_run):
    flags = ["--card-gib", 79.6, "-tp", 2, "--all2all-backend", "alltoall", "--json"]
    report, complaint = dry_run(R1, *flags, "-dp", 4)
    enough = report["ranks_that_fit"]
    assert not report["fits"] and f"an expert group of {enough} ranks would" in complaint
    assert report["bytes"]["experts"] == pytest.approx(58 * 32 * 3 * 7168 * 2048, rel=0.01)
    assert [dry_run(R1, *flags, "-dp", ranks // 2)[0]["fits"] for ranks in (enough - 2, enough)] == [False, True]


@pytest.mark.parametrize(
    ("quantization", "bytes_of_attention", "bytes_of_mlps"),
    [
        (FP8, 33 / 32, 33 / 32),
        (FP8 | {"modules_to_not_convert": ["self_attn", "model.layers.0.mlp.gate"]}, 2, 33 / 32),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]}, 2, 9 / 16),
        (FP8_DYNAMIC | {"ignore": [r"re:language_model\..*(gate|up|down)_proj"]}, 1, 2),
    ],
)
def test_dense_weights_follow_the_ignore_list(dry_run, quantization, bytes_of_attention, bytes_of_mlps):
    config = R1 | {"num_hidden_layers": 4, "vocab_size": 1024, "quantization_config": quantization}
    attention = 4 * (7168 * (1536 + 576 + 128 * 128) + 1536 * 128 * 192)
    mlps, rest = 3 * 7168 * (3 * 18432 + 2048), 4 * 512 * 128 * 256 + (2 * 1024 + 256) * 7168
    expected = attention * bytes_of_attention + mlps * bytes_of_mlps + 2 * rest
    assert dry_run(config, "--card-gib", 80, "--json")[0]["bytes"]["dense"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("entries", "message"), [("lm_head", "a list of names"), (["re:("], "malformed")])
def test_a_bad_ignore_list_is_refused(dry_run, entries, message):
    assert message in dry_run(R1 | {"quantization_config": FP8 | {"ignore": entries}}, "--card-gib", 80)[1]


def test_a_card_too_small_for_the_dense_weights(dry_run):
    assert "nor would more ranks" in dry_run(R1, "--card-gib", 24, "-dp", 8)[1]


def test_the_weights_are_what_a_rank_really_holds(dry_run, tiny):
    config = json.loads((tiny("qwen3") / "config.json").read_text())
    report, _ = dry_run(config, "--device", "cpu", "-dp", 2, "--eplb-config.num-redundant-experts", 2, "--json")

    def held(engine):
        layers = engine.runner.decoder.moe_layers
        return sum(part.nbytes for layer in layers for slot in range(5) for part in layer.experts.record(slot))

    with Engines(tiny("qwen3"), 2, eplb_config={"num_redundant_experts": 2}) as engines:
        assert engines.call(held) == report["bytes"]["experts"] + report["bytes"]["redundant"]
    hidden, layer = 256, 2 * 256 * 256 + 2 * 128 * 256 + 8 * 256 + 2 * 256 + 2 * 64
    assert report["bytes"]["dense"] == 4 * (2 * 272 * hidden + hidden + 2 * layer + 32)
    assert report["bytes"]["experts"] == 4 * report["bytes"]["redundant"]
