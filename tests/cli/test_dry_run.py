"""`moray serve --dry-run`: its plans for real models' configs, and the files that it checks."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from moray.bench.synth import GPT_OSS_20B
from moray.cli.main import main
from moray.engine.setup.memory import MARGIN
from moray.eplb.files import write_placement, write_trace
from moray.eplb.placement import initial_placement
from moray.models.registry import FAMILIES
from tests.checkpoints import COMMON, DEEPSEEK, DEEPSEEK_V2, FP8, GLM4_LITE, edit_tensors
from tests.hardware import node
from tests.models.cut import FP8_DYNAMIC
from tests.ranks import Engines

GIB = 1 << 30
DEEPEP = "deepep_low_latency+deepep_high_throughput"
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
    """The report, and the complaint if there is one. `model` is a config, a folder or a Hub id."""

    def run(model, *flags):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path
        try:
            complaint = main(["serve", str(model), "--dry-run", *map(str, flags)])
        except SystemExit as ended:
            complaint = ended.code
        printed = capsys.readouterr().out
        return json.loads(printed) if printed and "--json" in flags else printed, complaint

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
        (FP8, 1, 1),
        (FP8 | {"modules_to_not_convert": ["self_attn", "model.layers.0.mlp.gate"]}, 2, 1),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]}, 2, 9 / 16),
        (FP8_DYNAMIC | {"ignore": [r"re:language_model\..*(gate|up|down)_proj"]}, 1, 2),
    ],
)
def test_dense_weights_follow_the_ignore_list(dry_run, quantization, bytes_of_attention, bytes_of_mlps):
    config = R1 | {"num_hidden_layers": 4, "vocab_size": 1024, "quantization_config": quantization}
    attention = 4 * (7168 * (1536 + 576 + 128 * 128) + 1536 * 128 * 192 + 512 * 128 * 256)
    mlps, rest = 3 * 7168 * (3 * 18432 + 2048), (2 * 1024 + 256) * 7168
    expected = attention * bytes_of_attention + mlps * bytes_of_mlps + 2 * rest
    assert dry_run(config, "--card-gib", 80, "--json")[0]["bytes"]["dense"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("entries", "message"), [("lm_head", "a list of names"), (["re:("], "malformed")])
def test_a_bad_ignore_list_is_refused(dry_run, entries, message):
    assert message in dry_run(R1 | {"quantization_config": FP8 | {"ignore": entries}}, "--card-gib", 80)[1]


@pytest.mark.parametrize(
    ("flags", "replicas"), [(["--card-gib", 80], 8), (["--no-rdma", "-tp", 2], 4), (["--gpus-per-node", 2], 2)]
)
def test_the_plan_fills_the_described_node_as_a_start_there_would(dry_run, flags, replicas):
    assert dry_run(OSS_120B, *flags, "--json")[0]["data_parallel_size"] == replicas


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


@pytest.mark.parametrize("flags", [["--device", "cuda"], ["--card-gib", "79.6"]])
def test_a_laptop_without_any_gpu_library_plans_for_a_cluster(tmp_path, flags):
    (tmp_path / "config.json").write_text(json.dumps(R1))
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['triton', 'flashinfer', 'deep_ep', 'nvshmem']));"
        "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '';"
        "from moray.cli.main import main; main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", program, "serve", tmp_path, "--dry-run", "--json", "-dp", "32", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
    report = json.loads(done.stdout)
    expected = {"transport": DEEPEP, "expert_kernels": "hopper", "attention": "hopper_mla", "passed_over": {}}
    assert (
        report.items() >= (expected | {"ranks_per_node": [8] * 4, "graphs": 51, "largest_graph_tokens": 2048}).items()
    )
    assert report["not_checked"].keys() == {"weights", "tokenizer"}


@pytest.mark.parametrize(
    ("flags", "spread", "reason"),
    [
        (["--no-rdma"], "8 + 8 + 8 + 8", "it needs RDMA between nodes"),
        (["--gpus-per-node", 4], " + ".join("4" * 8), "it needs 8 ranks a node"),
        (["--gpus-per-node", 6], "6 + 6 + 6 + 6 + 6 + 2", "it needs 8 ranks a node"),
    ],
)
def test_auto_passes_over_deepep_where_naming_it_is_refused(dry_run, flags, spread, reason):
    text, complaint = dry_run(R1, "-dp", 32, *flags)
    assert not complaint and "Transport    alltoall" in text and f"ranks on each: {spread}\n" in text
    assert f"Passed over  {DEEPEP}: {reason}" in text
    _, complaint = dry_run(R1, "-dp", 32, *flags, "--all2all-backend", "deepep_low_latency")
    assert f"--all2all-backend deepep_low_latency cannot run: {reason}" in complaint


def test_the_kernels_follow_the_compute_capability(dry_run):
    flags = "-dp", 1, "--json"
    hopper, blackwell = (dry_run(OSS_120B, "--compute-capability", number, *flags)[0] for number in (9.0, 10.0))
    assert (hopper["expert_kernels"], hopper["attention"], hopper["largest_graph_tokens"]) == ("hopper", "hopper", 2048)
    assert (blackwell["expert_kernels"], blackwell["attention"]) == ("triton", "triton")
    assert "a GPU has 10.0" in blackwell["passed_over"]["hopper"] and blackwell["largest_graph_tokens"] == 256


@pytest.mark.parametrize(
    ("model", "kernel", "reason"),
    [
        (
            GLM4_LITE | {"qk_nope_head_dim": 192, "v_head_dim": 256},
            "hopper_mla_expanded",
            "keys of 192 and values of 256",
        ),
        (DEEPSEEK_V2 | {"qk_nope_head_dim": 128, "v_head_dim": 128}, "hopper_router", "by their best one"),
    ],
)
def test_a_kernel_that_does_not_take_the_model_is_passed_over_aloud(dry_run, model, kernel, reason):
    report, _ = dry_run(COMMON | model, "--card-gib", 80, "-dp", 1, "--json")
    assert report["attention"] == "hopper_mla" and list(report["passed_over"]) == [kernel]
    assert reason in report["passed_over"][kernel]


def test_a_machine_with_gpus_plans_for_itself_unless_told_otherwise(dry_run, monkeypatch):
    monkeypatch.setattr("moray.doctor.facts.gather", lambda: node(4, without=["deep_ep"]))
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=140 * GIB))
    report, _ = dry_run(OSS_120B, "--json")
    assert (report["ranks_per_node"], report["memory_bytes"]) == ([4], 140 * GIB)
    assert "deep_ep is not installed" in report["passed_over"][DEEPEP]
    report, _ = dry_run(OSS_120B, "--gpus-per-node", 2, "--json")
    assert (report["ranks_per_node"], report["transport"]) == ([2], DEEPEP)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--card-gib", "nan"], "--card-gib must be above 0"),
        (["--gpus-per-node", 0], "--gpus-per-node must be from 1"),
        (["--compute-capability", 90], "such as 9.0"),
        (["--no-rdma", "--device", "cpu"], "--no-rdma describes a GPU cluster"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(dry_run, flags, message):
    assert message in dry_run(R1, *flags)[1]


def test_the_cluster_flags_need_a_dry_run():
    with pytest.raises(SystemExit, match="--gpus-per-node goes with --dry-run"):
        main(["serve", "model", "--gpus-per-node", "4"])


@pytest.mark.parametrize(("dp_size", "tp_size", "least"), [(16, 1, 4), (8, 2, 8)])
def test_r1_leaves_a_useful_cache_on_sixteen_cards_of_80_gb(dry_run, dp_size, tp_size, least):
    report, _ = dry_run(R1, "--card-gib", 79.6, "-dp", dp_size, "-tp", tp_size, "--json")
    assert report["fits"] and report["bytes"]["kv_cache"] > least * GIB


def test_tp_splits_all_dense_weights_but_the_first_projection_of_attention(dry_run):
    whole, part = (dry_run(R1, "--card-gib", 80, "-dp", 32 // tp, "-tp", tp, "--json")[0]["bytes"] for tp in (1, 8))
    unsplit = 61 * 7168 * (1536 + 576) + 58 * 256 * 7168 * 2  # and the routers
    assert part["dense"] - unsplit == pytest.approx((whole["dense"] - unsplit) / 8, rel=0.02)


def test_graphs_take_their_memory_from_the_kv_cache(dry_run):
    flags = "--card-gib", 79.6, "-dp", 32, "--eplb-config.num-redundant-experts", 32, "--json"
    graphs, eager = dry_run(R1, *flags)[0], dry_run(R1, *flags, "--enforce-eager")[0]
    batch = 32 * 9 * 256 * (7168 + 2048 + 2 * 7168)  # FP8 in and through, and BF16 out
    assert batch < graphs["bytes"]["graphs"] / MARGIN < 1.1 * batch
    assert eager["graphs"] == eager["bytes"]["graphs"] == 0
    assert eager["bytes"]["kv_cache"] - graphs["bytes"]["kv_cache"] == graphs["bytes"]["graphs"]


def test_a_placement_file_sets_the_slots(dry_run, tmp_path):
    write_placement(path := tmp_path / "placement.json", initial_placement(58, 256, 16, 128))
    flags = "--card-gib", 79.6, "-dp", 16, "--json"
    report, complaint = dry_run(R1, *flags, "--eplb-config.placement-file", path)
    assert report["slots"] == 24 and report["bytes"]["experts"] == 2 * report["bytes"]["redundant"]
    assert f"an expert group of {report['ranks_that_fit']} ranks would" in complaint


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    """A whole checkpoint of two layers of eight experts, as the working folder."""
    monkeypatch.chdir(shutil.copytree(tiny("qwen3"), tmp_path / "model"))
    return tmp_path / "model"


def writes(name, text):
    return lambda folder: (folder / name).write_text(text)


def loses_a_tensor(folder):
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))


def has_only_pickles(folder):
    for path in folder.glob("*.safetensors"):
        path.rename(path.with_suffix(".bin"))


PLACEMENT, TRACE = ["--eplb-config.placement-file", "saved"], ["--eplb-config.trace-file", "saved"]


@pytest.mark.parametrize(
    ("spoil", "flags", "message"),
    [
        (None, PLACEMENT, "cannot read saved"),
        (lambda _: write_placement("saved", initial_placement(2, 8, 4, 0)), PLACEMENT, "places experts on 4 ranks"),
        (lambda _: write_placement("saved", initial_placement(3, 8, 2, 0)), PLACEMENT, "is for 3 layers"),
        (None, ["--eplb-config.trace-file", "absent/trace.npz"], "cannot write absent/trace.npz"),
        (writes("saved", "notes"), TRACE, "saved is not a trace"),
        (lambda _: write_trace("saved", np.ones((1, 2, 9), np.int64)), TRACE, "the trace of another model"),
        (None, ["--chat-template", "absent.jinja"], "the chat template absent.jinja cannot be read"),
        (writes("chat_template.jinja", "{% for"), [], "the chat template has a fault on line 1"),
        (lambda folder: (folder / "tokenizer.json").unlink(), [], "tokenizer.json"),
        (writes("tokenizer.json", "{"), [], "tokenizer.json is damaged"),
        (writes("tokenizer_config.json", "["), [], "tokenizer_config.json cannot be read as JSON"),
        (None, ["--tool-call-parser", "mistral"], "its tokenizer has no [TOOL_CALLS] token"),
        (writes("generation_config.json", '{"top_p": 7}'), [], "--generation-config vllm ignores this file"),
        (writes("model.safetensors", "cut"), [], "model.safetensors is damaged or incomplete"),
        (loses_a_tensor, [], "lacks the tensor model.norm.weight"),
        (has_only_pickles, [], "Pickled checkpoints"),
    ],
)
def test_a_file_that_would_stop_the_start_stops_the_dry_run(dry_run, model, spoil, flags, message):
    if spoil:
        spoil(model)
    assert message in dry_run(model, "--device", "cpu", "-dp", 2, *flags)[1]


def test_a_whole_checkpoint_leaves_nothing_unchecked_and_nothing_written(dry_run, model):
    before = set(model.iterdir())
    report, complaint = dry_run(model, "--device", "cpu", *TRACE, "--json")
    assert (report["not_checked"], complaint, set(model.iterdir())) == ({}, None, before)


def test_a_config_alone_says_what_is_unchecked_and_checks_the_rest(dry_run, tmp_path):
    text, complaint = dry_run(OSS_120B, "--card-gib", 80, "--tool-call-parser", "openai")
    assert not complaint and "Not checked  weights" in text and "has no tokenizer.json" in text
    flags = "--card-gib", 80, "--load-format", "dummy", "--skip-tokenizer-init", "--json"
    assert dry_run(OSS_120B, *flags)[0]["not_checked"] == {}
    assert "cannot be read" in dry_run(OSS_120B, "--card-gib", 80, "--chat-template", tmp_path / "absent")[1]


def test_a_hub_model_downloads_no_weights_and_cached_ones_are_checked(dry_run, model, tmp_path, monkeypatch):
    asked = set()

    def snapshot(*_, allow_patterns, **__):
        asked.update(allow_patterns)
        return model

    monkeypatch.setattr("moray.hub.snapshot_download", snapshot)
    flags = "some/model", "--device", "cpu", "--download-dir", tmp_path / "cache", "--json"
    loses_a_tensor(model)
    assert "lacks the tensor" in dry_run(*flags)[1]
    half_fetched = {"weight_map": {"one": "model.safetensors", "other": "model-2.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(half_fetched))
    assert dry_run(*flags)[0]["not_checked"].keys() == {"weights"}
    assert "tiktoken.model" in asked and not any("safetensors" in pattern for pattern in asked)


def test_every_published_config_gets_a_plan_or_a_refusal_by_name(dry_run, test_data):
    planned = set()
    for path in sorted(test_data.glob("real/*/config.json")):
        kind = json.loads(path.read_text())["model_type"]
        ranks = 8 if kind == "mixtral" else 16 if "Scout" in path.parent.name else 32  # no more than its experts
        if re.fullmatch(r"zai-org--GLM-5[.\d]*", path.parent.name):  # 1.5 TB in BF16
            ranks = 64
        tp_size = 2 if "V4-Pro" in path.parent.name else 1  # whose dense weights alone take 27 GiB or more
        report, complaint = dry_run(path.parent, "--card-gib", 79.6, "-dp", ranks, "-tp", tp_size, "--json")
        if kind in FAMILIES:
            assert not complaint and report["fits"] and report["graphs"], path
            planned.add(kind)
        else:
            assert f"is not supported with model_type {kind!r}" in complaint, path
    assert planned >= FAMILIES.keys() - {"glm4_moe_lite", "granitemoe", "llama4_text", "qwen3_5_moe_text"}
