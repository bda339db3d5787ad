"""`python -m tests.kernels.cross_compile 90`: compile the Triton kernels for that architecture, without a card.

Moray's own code runs steps of real models on meta tensors, which have shapes and types but no storage. Every launch
that it makes is compiled instead of run, and printed as a line of JSON.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from moray.attention.backends import TRITON_SPARSE, build_attention
from moray.attention.cache import FP8, allocate_cache
from moray.attention.state import StateCache, StateSpec
from moray.attention.triton import TritonAttention
from moray.bench import synth
from moray.comm.tensor_parallel import SingleRank
from moray.engine.runner.inputs import Inputs
from moray.engine.sampling.draws import Draws
from moray.eplb.placement import initial_placement
from moray.kernels import bandwidth, chain, clock, hopper, quantise
from moray.kernels.compressed import fused as compressed
from moray.kernels.dense import gemm as dense_gemm
from moray.kernels.dense import norm
from moray.kernels.dense import rows as dense_rows
from moray.kernels.gates import fused as gates
from moray.kernels.gdn import fused as gdn
from moray.kernels.gdn.operands import DeltaWeights, DeltaWork
from moray.kernels.mla import fused
from moray.kernels.mla.operands import HeadWeights, PagedLatents, RowList
from moray.kernels.ops import Ops
from moray.kernels.sampling import drafts
from moray.kernels.sampling.draft_twins import DraftedRows, Verdicts
from moray.kernels.sparse import fused as sparse
from moray.kernels.sparse.operands import RowContexts
from moray.kernels.streams import fused as streams
from moray.messages.plan import StepPlan
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.models.decoder import ForwardContext
from moray.models.loader.build import Builder, Shard
from moray.models.registry import open_weights, read_spec
from moray.moe.experts.base import ExpertSpec
from moray.moe.experts.triton import TritonExperts
from moray.moe.layer import take_turns
from moray.moe.routing import Router, RoutingSpec
from moray.moe.transports import wire
from moray.moe.transports.base import BatchLayout, TransportSpec
from moray.moe.transports.local import Local
from moray.quant.rows import Fp8Rows, InputFormat
from moray.quant.tensor import Format
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence
from tests.models import cut

META, CUDA, BF16 = torch.device("meta"), torch.device("cuda"), torch.bfloat16
QUANTISED = {name: {"quantization_config": config} for name, config in synth.QUANTIZATION_CONFIGS.items()}


class Shapes:
    """A checkpoint without values."""

    def has(self, name):
        return False

    def release(self):
        pass

    def read(self, name, shape, dtype=None, *, row=None):
        return torch.empty(shape if row is None else shape[1:], dtype=dtype, device=META)


def pretend(capability):
    """Meta tensors pass for CUDA's, on a card that compiles and never launches. Nothing from csrc/ is built."""
    target = GPUTarget("cuda", capability, 32)
    card = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    driver.set_active(SimpleNamespace(**card))
    torch.cuda.get_device_capability = lambda device=None: divmod(capability, 10)
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
    torch.Tensor.pin_memory = lambda tensor: tensor
    norm.chained = fused.chained = dense_rows.chained = dense_gemm.chained = lambda device: chain.chained(CUDA)
    gdn.chained = sparse.chained = compressed.chained = streams.chained = fused.chained
    dense_gemm.is_hopper = lambda device: capability == 90
    hopper.is_hopper = lambda device: False
    wire.quantise = quantise.quantise
    run, seen = JITFunction.run, set()

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            sizes = {"cubin": len(kernel.asm["cubin"]), "shared": kernel.metadata.shared}
            found = {"kernel": f"{self.fn.__module__}.{self.fn.__name__}", "arch": kernel.metadata.target.arch}
            print(json.dumps(found | sizes), flush=True)

    JITFunction.run = compile_only


def run_model(config, sizes, *, activations=None, cache=BF16, dispatch=Format.PLAIN, deterministic=False, layer=0):
    """One MoE layer with its attention, the head and the sampler, for steps of these numbers of rows."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        spec = read_spec(Path(folder))
        weights = replace(open_weights(Path(folder), spec, dummy_seed=0), source=Shapes())
    experts = replace(
        spec.experts, dtype=BF16, activations=activations or spec.experts.activations, deterministic=deterministic
    )
    slots = spec.routing.experts
    shard = Shard(
        initial_placement(spec.num_moe_layers, slots, 1, 0), 0, META, experts, TritonExperts, 1, deterministic
    )
    build = Builder(weights, shard, Ops.on(CUDA, deterministic=deterministic))
    decoder = build.decoder([build.layer(spec.moe_layers[layer])])
    shape = spec.attention.in_cache(BF16, cache)
    kv = allocate_cache(shape, 16, cache, META)
    if spec.streams:
        attention = build_attention(TRITON_SPARSE, shape, kv, 16, BF16, deterministic=deterministic, max_length=8192)
    else:
        attention = TritonAttention(shape, kv, 16, deterministic=deterministic)
    for rows in sizes:
        layout = BatchLayout.EXPERT_MAJOR if deterministic else BatchLayout.TOKEN_MAJOR
        travel = TransportSpec(spec.hidden, spec.routing.top_k, slots, rows, BF16, dispatch, layout)
        staged = Inputs(attention, SingleRank()).stage(prompt(rows, shape), rows, graph=False)
        sampled = torch.empty(rows, dtype=torch.int32, device=META)
        context = ForwardContext(staged.attention, [Local(wire.Wire(travel, META))], SingleRank())
        (hidden,) = take_turns([decoder.stages(staged.rows(sampled), context, StepPlan((rows,), rows))])
        draws = Draws(decoder, 1)
        draws.draw(decoder.logits(hidden[:1]), torch.from_numpy(draws.pack([], 1)).to(META))


def prompt(length, attention):
    scheduler = Scheduler(4096, length, 1, prefix_caching=False, attention_windows=attention.attention_windows)
    scheduler.add(Sequence(Request("", [0] * length, length, 1, 0, frozenset(), SamplingParams())))
    return scheduler.schedule()


def run_the_rest():
    """What a step of one rank does not launch."""
    for format in (Format.FP8_BLOCK, Format.MXFP4, Format.NVFP4):  # --quantization
        quantise.quantise(torch.empty(2048, 7168, dtype=BF16, device=META), format)
    for format in wire.WIRE_FORMATS:  # --dispatch-format
        spec = TransportSpec(7168, 8, 8, 256, BF16, format)
        wire.Wire(spec, META).encode(torch.empty(256, 7168, dtype=BF16, device=META), None)
    static = ExpertSpec(4096, 14336, BF16, Format.FP8_TENSOR, Format.FP8_TENSOR, static_scales=True)  # Mixtral's
    TritonExperts(static, 8, META).compile()
    TritonExperts(ExpertSpec(7168, 2048, BF16, Format.FP8_BLOCK, Format.FP8_GROUP), 9, META).compile()
    counts = torch.empty(16, dtype=torch.int32, device=META)
    for dtype in (BF16, FP8):  # gpt-oss's rows, which DeepEP carries in a wider buffer
        wire.resize_rows(torch.empty(16, 512, 3072, dtype=dtype, device=META), counts, 2880)
    kimi, v2 = RoutingSpec(384, 8, "grouped"), RoutingSpec(160, 6, "softmax_topk", groups=8, top_groups=3)
    for routing, hidden in ((kimi, 7168), (v2, 5120)):
        weight, x = (torch.empty(rows, hidden, dtype=BF16, device=META) for rows in (routing.experts, 512))
        Router(routing, weight, None, initial_placement(1, routing.experts, 1, 0)[0])(x, counts[0])
    drafts.choose(counts, counts.view(4, 4), counts)
    drafts.accept(DraftedRows(counts.view(2, 8), counts, counts, counts), counts, Verdicts(*[counts] * 4))
    for sign in (-1, 1):
        clock.add_time(torch.empty((), dtype=torch.int64, device=META), sign)
    bandwidth.read_all(torch.empty(1 << 30, dtype=torch.int32, device=META), counts, 4096)


def run_hopper_mla():
    """The Triton kernels around csrc/mla/, for R1 in block FP8 with an FP8 cache."""

    def empty(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device=META)

    ops, to, ints = fused.FusedLatentOps(False), InputFormat(Format.FP8_GROUP), empty(100, dtype=torch.int32)
    cache, rotations = PagedLatents(empty(9, 16, 576, dtype=FP8)), empty(100, 2, 32, dtype=torch.float32)
    weights = HeadWeights(empty(128, 256, 512, dtype=torch.uint8), empty(128, 256, 4, dtype=torch.float32), 128)
    q, out = empty(100, 128, 192), Fp8Rows.empty(100, 128 * 128, to.format, META)
    ops.normalise(empty(100, 2112), (empty(1536), empty(512)), rotations, to, (cache, ints))
    ops.absorb(q, weights, rotations, empty(100, 128, 576), RowList(ints, ints[:1]))
    ops.project(empty(100, 128, 512), weights, out, RowList(ints, ints[:1]))
    ops.rotate(q, rotations)
    ops.gather(cache, ints, ints[:1], to, BF16)
    # DeepSeek-V2-Lite's queries have no latent, and GLM-4.7-Flash's heads are wider.
    ops.normalise(empty(100, 576), (empty(0), empty(512)), rotations, InputFormat(), (cache, ints))
    weights = HeadWeights(empty(20, 448, 512), None, 192)
    ops.absorb(empty(100, 20, 256), weights, rotations, empty(100, 20, 576), RowList(ints, ints[:1]))
    ops.project(empty(100, 20, 512), weights, empty(100, 20 * 256), RowList(ints, ints[:1]))


def run_gated_delta_net():
    """Qwen3.5-35B-A3B's, on a step with a prompt and a decoding sequence."""
    spec = StateSpec(1, 16, 32, 128, 128, 4)
    (states,) = StateCache(spec, 2, BF16, META).layers
    qkvz, ba = (torch.empty(100, width, dtype=BF16, device=META) for width in (12288, 64))
    weights = DeltaWeights(*(torch.empty(shape, device=META) for shape in ((4, 8192), 32, 32, 128)), 1e-6)
    entries = torch.empty(2, 4, dtype=torch.int32, device=META)
    for singles, *kind in ((entries, False), (entries[:0], True), (entries[:0], False, True)):
        work = DeltaWork(singles, entries, entries, *kind)
        gdn.gated_delta_net(qkvz, ba, weights, states, work, InputFormat(Format.FP8_GROUP))
    gates.by_column(qkvz, qkvz, InputFormat(Format.FP8_GROUP))
    gates.by_row(ba, ba, ba[0])


def run_sparse_attention():
    """GLM-5's and DeepSeek-V3.2's, for a few rows and for many."""
    for heads, index_heads, dtype, rows in ((64, 32, BF16, 4), (128, 64, FP8, 512)):
        ops, words = sparse.FusedSparseOps(False), torch.empty(rows, 4, dtype=torch.int32, device=META)
        keys, latents = (torch.empty(16, width, dtype=dtype, device=META) for width in (128, 576))
        queries, qk = (
            torch.empty(rows, *shape, dtype=BF16, device=META) for shape in ((index_heads, 128), (heads + 1, 576))
        )
        contexts, floats = RowContexts(words, words[0], 4096, rows * 4096), torch.empty(rows, 2, 32, device=META)
        ops.store_keys(queries[:, 0], floats, floats, words[0], keys)
        chosen = ops.choose(queries, queries[:, 0], keys[None], contexts, 2048)
        ops.attend(qk[:, :-1], latents, chosen, 512, (0.1, 1.0))
    ops.attend(qk[:, :-1, :512].contiguous(), latents[:, :512].contiguous(), chosen, 512, (0.1, 1.0), floats)
    parts = torch.empty(2, 4, 64, 512, dtype=BF16, device=META)
    sparse.merge(parts, floats, Fp8Rows.empty(4, 64 * 512, Format.FP8_GROUP, META), floats)


def main():
    pretend(int(sys.argv[1]))
    layer_types = {"layer_types": ["sliding_attention", "full_attention"] * 12}
    run_model(synth.GPT_OSS_20B | layer_types | QUANTISED["mxfp4"], [1, 8192])
    run_model(synth.QWEN3_30B_A3B | QUANTISED["fp8"], [1, 8192], cache=FP8, dispatch=Format.FP8_GROUP)
    run_model(synth.QWEN3_30B_A3B, [1])
    run_model(cut.SCOUT | {"quantization_config": cut.FP8_DYNAMIC}, [100])
    r1 = cut.R1 | QUANTISED["nvfp4"]
    run_model(r1, [1, 8192], activations=Format.PLAIN, dispatch=Format.NVFP4, deterministic=True)
    v4 = synth.V4_FLASH_RANK | QUANTISED["fp8"] | {"num_hidden_layers": 2, "compress_ratios": [4, 128]}
    run_model(v4, [1])
    run_model(v4, [1], cache=FP8, layer=1)
    run_hopper_mla()
    run_gated_delta_net()
    run_sparse_attention()
    run_the_rest()


if __name__ == "__main__":
    with torch.inference_mode():
        main()
