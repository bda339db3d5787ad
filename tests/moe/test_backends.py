"""The choice of back ends, the commands that show and time them, and quantised dispatch through the engine."""

import json
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from moray.cli.main import main
from moray.config.engine import EngineConfig
from moray.doctor.facts import local_hardware
from moray.errors import MorayError
from moray.messages.hardware import Nic
from moray.messages.plan import StepPlan
from moray.moe import table
from moray.moe.backends import choose, resolve
from moray.moe.experts.base import ExpertSpec
from moray.moe.experts.reference import TorchExperts
from moray.moe.layer import MoeLayer
from moray.moe.routing import Router, RoutingSpec
from moray.moe.transports.base import BatchLayout
from moray.quant.tensor import Format
from tests.checkpoints import oracle, random_prompt, reference_logprobs
from tests.hardware import group_on, node
from tests.moe.standins import signatures
from tests.ranks import Engines, request

BF16 = ExpertSpec(2048, 768, torch.bfloat16)
BLOCK_FP8 = replace(BF16, weights=Format.FP8_BLOCK, activations=Format.FP8_GROUP)
ROW_FP8 = replace(BF16, weights=Format.FP8_ROW, activations=Format.FP8_ROW)
MXFP4, NVFP4 = replace(BF16, weights=Format.MXFP4, bias=True, clamp=7), replace(BF16, weights=Format.NVFP4)
STATIC_FP8 = replace(BF16, weights=Format.FP8_TENSOR, activations=Format.FP8_TENSOR, static_scales=True)
PPLX = ["pplx_kernels"]
BY_STEP = "deepep_low_latency+deepep_high_throughput"


def choose_on(hardware, spec=BF16, top_k=8, **flags):
    ranks = len(hardware.ranks)
    config = EngineConfig.parse({"model": "m", "device": "cuda", "data_parallel_size": ranks} | flags).settle(ranks)
    choice, passed_over = choose(config, spec, top_k, hardware)
    assert choice == resolve(config, choice.spec, top_k, choice.transport.name, choice.experts.name)
    return choice, choice.wire(config, choice.spec, top_k, 128 // ranks), passed_over


def pick(spec=BF16, ranks=8, capability=90, without=(), failed=None, **flags):
    """Chooses on nodes of eight GPUs that have every library but those in `without`."""
    nodes = [node(min(ranks - first, 8), capability, without=without, built=PPLX) for first in range(0, ranks, 8)]
    hardware = local_hardware("cpu", ranks) if flags.get("device") == "cpu" else group_on(*nodes, failed=failed)
    return choose_on(hardware, spec, **flags)[:2]


@pytest.mark.parametrize(
    ("given", "transport", "format"),
    [
        ({}, BY_STEP, "plain"),
        ({"spec": BLOCK_FP8}, BY_STEP, "fp8_group"),
        ({"spec": BLOCK_FP8, "dispatch_format": "bf16"}, BY_STEP, "plain"),
        ({"spec": BLOCK_FP8, "ranks": 1}, "local", "plain"),
        ({"ranks": 1, "dispatch_format": "mxfp8"}, "local", "mxfp8"),
        ({"spec": ROW_FP8}, BY_STEP, "plain"),  # rounding per group first would change the result
        ({"spec": ROW_FP8, "all2all_backend": "nvshmem"}, "nvshmem", "fp8_row"),
        ({"spec": ROW_FP8, "dispatch_format": "fp8"}, BY_STEP, "fp8_group"),
        ({"dispatch_format": "mxfp8"}, "deepep_high_throughput", "mxfp8"),
        ({"dispatch_format": "nvfp4"}, "deepep_high_throughput", "nvfp4"),
        ({"dispatch_format": "nvfp4", "capability": 100}, BY_STEP, "nvfp4"),
        ({"dispatch_format": "fp8", "failed": {BY_STEP: "it hung"}}, "deepep_high_throughput", "fp8_group"),
        ({"top_k": 12}, "deepep_high_throughput", "plain"),
        ({"moe_backend": "flashinfer_cutlass"}, "deepep_high_throughput", "plain"),
        ({"spec": NVFP4, "moe_backend": "flashinfer_cutedsl", "capability": 100}, "deepep_low_latency", "plain"),
        ({"spec": STATIC_FP8, "all2all_backend": "pplx"}, "pplx", "plain"),
        ({"spec": STATIC_FP8, "all2all_backend": "pplx", "dispatch_format": "fp8"}, "pplx", "fp8_tensor"),
        ({"dispatch_format": "fp8_tensor"}, "deepep_high_throughput", "fp8_tensor"),
        ({"without": ["deep_ep"], "spec": ROW_FP8}, "pplx", "fp8_row"),
        ({"without": ["pplx_kernels"], "ranks": 3}, "naive", "plain"),
        ({"without": ["deep_ep", "pplx_kernels"], "ranks": 16}, "alltoall", "plain"),
        ({"deterministic": True, "spec": BLOCK_FP8}, "deepep_low_latency", "plain"),
        ({"deterministic": True, "spec": BLOCK_FP8, "dispatch_format": "fp8"}, "alltoall", "fp8_group"),
        ({"deterministic": True, "device": "cpu", "ranks": 2}, "alltoall", "plain"),
    ],
)
def test_what_auto_picks(given, transport, format):
    choice, wire = pick(**given)
    assert (choice.transport.name, wire.format) == (transport, format)


NEW_NVSHMEM = {"nvidia-nvshmem-cu13": "3.5.19"}
EFA = (Nic("rdmap0", "efa", True, "/dev/infiniband/uverbs0", "open"),)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([node(1), node(1)], "it needs all ranks on one node, and they are spread as 1 + 1"),
        ([node(4), node(4)], "it needs all ranks on one node, and they are spread as 4 + 4"),
        ([node(4)] * 4, "it needs 8 ranks a node, and they are spread as 4 + 4 + 4 + 4"),
        ([node(6)] * 4, "it needs 8 ranks a node, and they are spread as 6 + 6 + 6 + 6"),
        ([node(), node(4), node(4)], "it needs 8 ranks a node, and they are spread as 8 + 4 + 4"),
        ([node(peer_access=False)], "it needs peer access, and GPU 0 cannot address GPU 1"),
        ([node(), node(peer_access=False)], "GPU 0 cannot address GPU 1 on 10.0.0.2"),
        ([node(rdma=False)] * 2, "it needs RDMA between nodes, and there is no RDMA device"),
        ([node(16, rdma=False)], "there is no RDMA device"),  # DeepEP takes these for two nodes
        ([node(), node(nics=EFA)], "needs an mlx5 NIC, and rdmap0 has the efa driver on 10.0.0.2"),
        ([node(peer_mapping_override=False)] * 2, "does not let GPUs drive the NIC"),
        ([node(gpudirect_rdma=False)] * 2, "neither nvidia-peermem nor dma-buf"),
        ([node(versions=NEW_NVSHMEM)] * 2, "wrong queue pairs under NVSHMEM 3.5.19"),
        ([node(memlock=65536)] * 2, "at most 64 KiB may be locked"),
        ([node(), node(without=["deep_ep"])], "deep_ep is not installed on 10.0.0.2"),
        ([node(versions={"sgl-deep-ep": "0.1.2"}), node()], "different versions of deep_ep: 0.1.2, another build"),
    ],
)
def test_on_a_layout_that_deepep_cannot_take_auto_passes_over_it_and_its_name_is_refused(nodes, reason):
    choice, _, passed_over = choose_on(group_on(*nodes))
    assert choice.transport.name == ("naive" if choice.ranks <= 8 else "alltoall")
    assert reason in passed_over[BY_STEP] and reason in passed_over["deepep_high_throughput"]
    for name in ("deepep_high_throughput", "deepep_low_latency"):
        with pytest.raises(MorayError, match=f"{name} cannot run: .*{re.escape(reason)}.* alltoall with moray"):
            choose_on(group_on(*nodes), all2all_backend=name)


@pytest.mark.parametrize("nodes", [[node(4, rdma=False)], [node(versions=NEW_NVSHMEM, memlock=1)], [node()] * 4])
def test_deepep_asks_nothing_of_the_network_on_one_node_and_crosses_full_nodes(nodes):
    choice, _, passed_over = choose_on(group_on(*nodes))
    assert (choice.transport.name, passed_over) == (BY_STEP, {})


@pytest.mark.parametrize(
    ("nodes", "taken", "size", "spread"),
    [((8,), 2, 8, [8]), ((8,), 8, 20, [8, 8, 4]), ((8, 4), 12, 16, [8, 4, 4]), ((4, 4), 8, 6, [4, 2])],
)
def test_a_resized_group_keeps_its_nodes_and_adds_more_like_the_last(nodes, taken, size, spread):
    hardware = group_on(*map(node, nodes))
    config = EngineConfig(model="m", device="cuda", data_parallel_size=size).settle(size)
    resized = replace(hardware, ranks=hardware.ranks[:taken]).resized(config)
    assert resized.ranks_per_node == spread
    assert len({(rank.node_id, rank.card) for rank in resized.ranks}) == size


def test_nvshmem_stays_on_one_node_and_pplx_takes_any_spread():
    with pytest.raises(MorayError, match=r"nvshmem cannot run: it needs all ranks on one node.* 8 \+ 8"):
        choose_on(group_on(node(), node()), all2all_backend="nvshmem")
    assert choose_on(group_on(node(16, rdma=False)), all2all_backend="nvshmem")[0].transport.name == "nvshmem"
    assert (
        choose_on(group_on(node(4, built=PPLX), node(4, nics=EFA, built=PPLX)), all2all_backend="pplx")[
            0
        ].transport.name
        == "pplx"
    )


@pytest.mark.parametrize(("spec", "unproven"), [(MXFP4, "flashinfer_trtllm"), (NVFP4, "flashinfer_cutedsl")])
def test_auto_takes_nothing_that_has_never_run(spec, unproven):
    choice, _, passed_over = choose_on(group_on(node(capability=100)), spec)
    assert (choice.experts.name, choice.expert_kernels(16)) == ("moray", "triton")
    assert list(passed_over) == [unproven] and "never run on real hardware" in passed_over[unproven]


def test_all_ranks_of_a_group_run_the_same_expert_kernels():
    def kernels(*capabilities, spec=BLOCK_FP8):
        hardware = group_on(*(node(capability=capability) for capability in capabilities))
        return choose_on(hardware, spec)[0].expert_kernels(8)

    assert [kernels(90, 90), kernels(90, 100), kernels(90, 80)] == ["hopper", "triton", "torch"]
    assert kernels(90, spec=STATIC_FP8) == "triton"


def test_blackwell_experts_say_which_activations_they_run():
    choice, wire = pick(replace(MXFP4, activations=Format.FP8_ROW), capability=100, moe_backend="flashinfer_trtllm")
    assert choice.spec.activations == wire.format == "mxfp8"
    choice, wire = pick(NVFP4, 1, 103, moe_backend="flashinfer_cutedsl")
    assert (choice.spec.activations, choice.transport.name, wire.layout) == ("nvfp4", "local", BatchLayout.EXPERT_MAJOR)


CUTEDSL = {"spec": NVFP4, "moe_backend": "flashinfer_cutedsl", "capability": 100}
EXACT = {"deterministic": True}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"spec": MXFP4, "moe_backend": "flashinfer_trtllm"},
            "10.0 to 10.3, and a GPU has 9.0. These can: torch, m",
        ),
        (CUTEDSL | {"capability": 120}, "a GPU has 12.0"),
        (CUTEDSL | {"moe_activations": "bf16"}, "as nvfp4 with nvfp4, not nvfp4 with plain"),
        (CUTEDSL | {"spec": replace(NVFP4, bias=True)}, "it has no biases"),
        (CUTEDSL | {"all2all_backend": "naive"}, "token-major batches.* deepep_low_latency with flashinfer_cutedsl"),
        (
            {"all2all_backend": "pplx", "dispatch_format": "nvfp4"},
            "not carry --dispatch-format nvfp4.* nvshmem with mo",
        ),
        ({"all2all_backend": "pplx", "without": ["pplx_kernels"]}, "pplx_kernels is not installed"),
        ({"all2all_backend": "nvshmem", "without": ["nvcc"]}, "it needs nvcc"),
        ({"all2all_backend": "deepep_low_latency", "ranks": 12}, "ranks, not 12"),
        ({"all2all_backend": "deepep_low_latency", "spec": replace(BF16, hidden=9216)}, "at most 8192 values"),
        ({"all2all_backend": "deepep_low_latency", "dispatch_format": "nvfp4"}, "NVFP4 dispatch rounds towards zero"),
        ({"all2all_backend": "deepep_low_latency", "failed": {"deep_ep": "it did not load"}}, "it did not load"),
        ({"all2all_backend": "nvshmem", "spec": replace(BF16, weight_on_input=True)}, "only when a token has one"),
        ({"dispatch_format": "mxfp8", "spec": replace(BF16, hidden=80)}, "multiple of 32.* another --dispatch-format"),
        (EXACT | {"all2all_backend": "naive"}, "sums on each rank.* can: alltoall with moray, deepep_low_latency with"),
        (EXACT | {"all2all_backend": "deepep_high_throughput", "ranks": 1}, "sums on each rank"),
        ({"all2all_backend": "nvshmem", "enable_dbo": True}, "one batch at a time.* can: naive with torch, alltoall"),
        (EXACT | {"all2all_backend": "pplx"}, "promises no order"),
        (EXACT | {"all2all_backend": "deepep_low_latency", "dispatch_format": "fp8"}, "fp8 under --deterministic"),
        (EXACT | {"moe_backend": "flashinfer_cutlass"}, "bits depend on the batch.* These can: moray$"),
        (EXACT | {"moe_backend": "torch"}, "bits depend on the batch"),
    ],
)
def test_a_refusal_gives_its_reason_and_what_would_work(given, message):
    with pytest.raises(MorayError, match=message):
        pick(**given)


def test_rounds_graphs_and_buffers_suit_the_transport():
    choice, wire = pick(ranks=16)
    assert (wire.capacity, wire.small_steps, choice.graph_rows(wire, 512)) == (2048, 256, 256)
    choice, wire = pick(ranks=16, all2all_backend="deepep_high_throughput")
    assert choice.graph_rows(wire, 512) == 0
    choice, wire = pick(all2all_backend="deepep_low_latency")
    assert (wire.capacity, choice.graph_rows(wire, 512)) == (1024, 512)
    assert choice.buffer_bytes(wire, 8) == 8 * 128 * 1024 * 2048
    config = EngineConfig(model="m", device="cuda", data_parallel_size=8).settle(8)
    wide = replace(BF16, hidden=7168)
    assert [choice.wire(config, wide, 8, slots).capacity for slots in (4, 16, 32, 48)] == [1024, 512, 256, 256]
    assert pick(all2all_backend="deepep_low_latency", all2all_max_tokens=4000)[1].capacity == 1024
    for exact, expected in ((False, (4096, 256)), (True, (576, 0))):
        wire = pick(replace(BF16, hidden=7168), all2all_backend="nvshmem", deterministic=exact)[1]
        assert (wire.capacity, wire.small_steps) == expected
    assert pick(ranks=16)[1].peak_capacity == 8192 and not pick(ranks=16, all2all_max_tokens=100)[1].peak_capacity
    assert pick(all2all_backend="nvshmem", all2all_max_tokens=4000)[1].capacity == 4000


@pytest.mark.parametrize("backend", ["auto", "nvshmem"])
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp8", "nvfp4"])
def test_the_dummy_transport_hands_the_experts_the_real_format_and_the_largest_batch(backend, format):
    spec = ExpertSpec(64, 32, torch.bfloat16)
    flags = {"all2all_backend": backend, "dispatch_format": format, "all2all_max_tokens": 300}
    flags["deterministic"] = backend == "nvshmem"
    choice, wire, _ = choose_on(group_on(node(16, 90 if backend == "nvshmem" else 100)), spec, **flags)
    experts, seen = TorchExperts(spec, wire.slots, torch.device("cpu")), []
    forward = experts.forward
    experts.forward = lambda batch: seen.append((batch.x.format, batch.x.shape)) or forward(batch)
    router = Router(RoutingSpec(128, 8, "sigmoid"), torch.randn(128, 64), None, np.arange(128).reshape(16, 8))
    x = torch.randn(301, 64).bfloat16()
    y = MoeLayer(router, experts)(x, torch.tensor(301), choice.dummy_transport(wire, 16), StepPlan((601,), 300))
    shapes = [(8, 4800, 64)] * 3 if backend == "nvshmem" else [(4800, 64), (16, 64), (0, 64)]
    assert (y.shape, seen) == (x.shape, [(table.DISPATCH_FORMATS[format], shape) for shape in shapes])


def prompt_logprobs(folder, ranks, **flags):
    with Engines(folder, ranks, **flags) as engines:
        ((output,),) = engines.generate([request(random_prompt(100), 0, prompt_logprobs=0)])
        return engines.info.summary["dispatch_format"], torch.tensor([entry.chosen for entry in output.prompt_logprobs])


def test_fp8_dispatch_to_fp8_experts_changes_nothing(tiny):
    (early, found), (late, expected) = (
        prompt_logprobs(tiny("qwen3_fp8"), 2, dispatch_format=f) for f in ("auto", "bf16")
    )
    assert (early, late) == ("fp8_group", "plain")
    assert torch.equal(found, expected)


def test_nvfp4_dispatch_at_dp2_tp2_is_that_of_one_rank(tiny, monkeypatch):
    folder, prompt = tiny("qwen3"), random_prompt(100)
    _, alone = prompt_logprobs(folder, 1, dispatch_format="nvfp4")
    monkeypatch.setenv("VLLM_DEEPEPLL_NVFP4_DISPATCH", "1")
    format, found = prompt_logprobs(folder, 2, tensor_parallel_size=2, all2all_backend="alltoall")
    exact = reference_logprobs(oracle(folder), prompt)[range(99), prompt[1:]]
    assert format == "nvfp4"
    assert (found - alone).abs().median() < 1e-4 < (found - exact).abs().median() < 0.3


def test_moray_backends_lists_all_and_says_why_not(capsys):
    main(["backends", "--device", "cpu", "--expert-parallel-size", "3", "--json"])
    found = json.loads(capsys.readouterr().out)
    rows = {row["name"]: row for row in found["transports"] + found["experts"]}
    assert list(rows) == [*table.TRANSPORTS, *table.EXPERTS]
    assert [name for name, row in rows.items() if row["usable"]] == ["naive", "alltoall", "torch"]
    exact = ["alltoall", "deepep_low_latency", "nvshmem", "torch", "moray"]
    assert [name for name, row in rows.items() if row["deterministic"]] == exact
    assert rows["deepep_low_latency"]["formats"] == ["bf16", "fp8", "fp8_group", "nvfp4"]
    main(["backends", "--device", "cpu", "--expert-parallel-size", "3"])
    text = capsys.readouterr().out
    assert all(name in text for name in rows) and "ranks, not 3" in text and "it needs GPUs" in text


def test_moray_backends_says_why_a_format_is_missing(capsys, monkeypatch):
    monkeypatch.setattr(table.TransportBackend, "lacks", lambda self, format: "too old" * (format is Format.NVFP4))
    main(["backends", "--device", "cpu"])
    assert "fp8_group, mxfp8\n  too old\nalltoall" in capsys.readouterr().out


def test_the_table_and_the_flags_name_the_same_back_ends():
    for field, names in (
        ("all2all_backend", table.TRANSPORTS),
        ("moe_backend", table.EXPERTS),
        ("dispatch_format", table.DISPATCH_FORMATS),
    ):
        assert set(EngineConfig.model_fields[field].annotation.__args__) == {"auto", *names}
    page = (Path(__file__).parents[2] / "docs" / "backends.md").read_text()
    assert all(f"`{name}`" in page for name in (*table.TRANSPORTS, *table.EXPERTS, *table.DISPATCH_FORMATS))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("backends --expert-parallel-size 0", "must be positive"),
        ("bench all2all --tokens 4 0", "--tokens must be positive"),
        ("bench all2all --top-k 9 --experts 8", "more than the 8 experts"),
        ("bench all2all --streams 3", "divide the 256 experts"),
        ("bench all2all --hidden 100 --dispatch-format nvfp4", "multiple of 16"),
        ("bench all2all", "needs a GPU"),
    ],
)
def test_bad_input_to_the_commands(words, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=message):
        main(words.split())


@pytest.mark.parametrize("library", signatures.FUNCTIONS)
def test_the_stand_ins_bind_the_signatures_of_the_installed_package(library):
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    (folder, *_), known = find_spec(library).submodule_search_locations, signatures.recorded(library)
    assert signatures.read(library, Path(folder)) in known.values(), f"record this build: {signatures.__doc__}"
