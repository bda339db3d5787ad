"""Compiling every kernel, and measuring a step's scratch memory, without the help of any other rank."""

from array import array
from collections.abc import Callable

import torch

from moray.attention.backends import HOPPER_MLA, HOPPER_SPARSE
from moray.attention.mla import HopperMla
from moray.attention.mla_plan import PASS_KEYS
from moray.config.engine import EngineConfig
from moray.engine.runner.graphs import Value, graph_buckets
from moray.engine.runner.runner import Runner
from moray.engine.runner.step_planner import StepPlanner
from moray.engine.sampling.sampler import SCORED_ROWS, Sampler
from moray.engine.setup.capture import step_planner
from moray.engine.setup.memory import MARGIN
from moray.engine.setup.preflight import ResolvedConfig
from moray.messages.plan import StepPlan
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.models.decoder import Decoder
from moray.models.mixers.compressed import CompressedSpec
from moray.models.mixers.sparse_mla import SparseMlaSpec
from moray.moe.backends import MoeChoice
from moray.moe.transports.base import TransportSpec
from moray.scheduler.pages import PADDING_PAGE, pages_for
from moray.scheduler.sequence import Chunk, Sequence


def compile_ahead(resolved: ResolvedConfig) -> None:
    """On Hopper: has nvcc work on all that the rank will want at once, and while its weights load."""
    from moray.kernels import nvcc
    from moray.kernels.attention import hopper as attention_hopper
    from moray.kernels.mla import absorbed, expanded, heads
    from moray.kernels.moe import tiles
    from moray.kernels.sparse import hopper as sparse
    from moray.kernels.streams import hopper as streams

    config, experts, attention = resolved.config, resolved.experts, resolved.attention
    builds: list[nvcc.Build] = [("moe/router.cu", ()), ("dense/tiled.cu", ()), ("sampling/refine.cu", ())]
    if not config.deterministic:
        builds.append(("dense/dense.cu", ()))
        if resolved.spec.streams:
            builds.append((streams.SOURCE, ()))
    variant = tiles.choose_variant(experts.weights, experts.activations)
    if variant and resolved.backends.expert_kernels(1) == "hopper":
        builds.append(("moe/experts.cu", variant.defines))
        if light := tiles.light_variant(variant, experts.hidden):
            builds.append(("moe/experts.cu", light.defines))
    fp8_cache = config.kv_cache_dtype == "fp8"
    if resolved.attention_backend == "hopper":
        builds.append(("attention/attention.cu", attention_hopper.defines(attention.head_dim, fp8_cache)))
    elif resolved.attention_backend == HOPPER_MLA:
        builds.append(("mla/absorbed.cu", absorbed.defines(fp8_cache)))
        builds.append((heads.SOURCE, ()))
        if not config.deterministic:
            builds.append((expanded.SOURCE, ()))
    elif resolved.attention_backend == HOPPER_SPARSE and isinstance(mla := resolved.spec.latent, SparseMlaSpec):
        builds.append((sparse.ATTEND, sparse.attend_defines(attention.head_dim, fp8_cache)))
        builds.append((sparse.INDEXER, sparse.indexer_defines(mla.indexer.heads, fp8_cache)))
        builds.append((heads.SOURCE, ()))
    elif resolved.attention_backend == HOPPER_SPARSE and isinstance(mixer := resolved.spec.mixers[0], CompressedSpec):
        builds.append((sparse.ATTEND, sparse.attend_defines(attention.head_dim, fp8_cache, turning=True)))
        builds.append((sparse.INDEXER, sparse.indexer_defines(mixer.index_heads, fp8_cache)))
    nvcc.build_ahead(builds)


def warm_up(runner: Runner, backends: MoeChoice, wire: TransportSpec, config: EngineConfig) -> int:
    """The bytes that the largest step and the CUDA graphs need. `runner` has a dummy transport and one page."""
    if runner.device.type == "cpu":
        return 0
    from moray.kernels.dense.projector import WARM_UP_SIZES

    decoder, tp_group = runner.decoder, runner.tp_group
    budget = -(-config.token_budget // tp_group.size)
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()

    warm_up_experts(decoder, backends, wire, config)
    for rows in warm_up_rows(config):
        if isinstance(runner.attention, HopperMla):  # whose prompts have kernels and scratch memory of their own
            for start in (0, PASS_KEYS) if rows == budget else (0,):
                runner.forward([_prompt(start, rows * tp_group.size)], 0, StepPlan((rows,), wire.capacity))
        elif decoder.spec.state:  # likewise
            runner.forward([_prompt(0, rows * tp_group.size)], 0, StepPlan((rows,), wire.capacity))
        hidden = runner.forward([], 0, StepPlan((rows,), wire.capacity)).hidden
    for rows in WARM_UP_SIZES:
        decoder.logits(hidden[:1].expand(rows, -1), tp_group)

    Sampler(runner).warm_up(decoder.logits(hidden[:1].expand(max(runner.draws.sequences, SCORED_ROWS), -1), tp_group))
    eager = torch.cuda.max_memory_allocated() - resting
    planner = step_planner(config, backends, wire, graph_buckets(config, backends, runner.attention))
    graphs = _graph_bytes(runner, planner, wire)
    for layer in decoder.moe_layers:
        layer.router.load.zero_()
    return int((eager + graphs) * MARGIN) + runner.draws.nbytes


def warm_up_rows(config: EngineConfig) -> list[int]:
    """A rank's rows in one step for each dense kernel, which sees its TP group's. The last is the largest step."""
    from moray.kernels.dense.projector import WARM_UP_SIZES

    sizes = {min(size, config.token_budget) for size in (*WARM_UP_SIZES, config.token_budget)}
    return sorted({-(-size // config.tensor_parallel_size) for size in sizes})


def warm_up_experts(decoder: Decoder, backends: MoeChoice, wire: TransportSpec, config: EngineConfig) -> None:
    """One layer of each format, at each size that has kernels of its own."""
    most = max(-(-config.token_budget // config.tensor_parallel_size), wire.capacity * config.group_size)
    formats = [decoder.spec.experts.in_layer(layer).scheme for layer in range(len(decoder.moe_layers))]
    for moe in (decoder.moe_layers[formats.index(format)] for format in dict.fromkeys(formats)):
        for rows in moe.experts.warm_up_sizes(most):
            real = torch.tensor(rows, dtype=torch.int32, device=decoder.embedding.device)
            moe(decoder.embedding[:1].repeat(rows, 1), real, backends.dummy_transport(wire, 1), StepPlan((rows,), rows))


def _prompt(start: int, count: int) -> Chunk:
    """On the padding page."""
    end = start + count
    sequence = Sequence(Request("", [0] * end, end, 1, 0, frozenset(), SamplingParams()))
    sequence.tables, sequence.dropped = [array("i", [PADDING_PAGE]) * pages_for(end)], [0]
    return Chunk(sequence, start, end, False)


def _graph_bytes(runner: Runner, planner: StepPlanner, wire: TransportSpec) -> int:
    """Graphs are captured once the KV cache exists, into one pool that eager steps cannot use.

    The pool holds the largest graph's step. That is no share of a longer step's: an expert-major batch has one size.
    """
    shapes = planner.all_shapes()
    if not shapes:
        return 0
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    runner.planner = planner
    # A pair of transports has another batch for small steps, and the halves of a split step have one each.
    kinds = {(not shape.reach, shape.reach <= wire.small_steps, shape.split): shape for shape in reversed(shapes)}
    runner.capture_graphs(RunOnce(), lambda done: None, list(kinds.values()))
    return torch.cuda.max_memory_allocated() - resting


class RunOnce:
    """It allocates what a capture would."""

    def capture(self, step: Callable[[], Value]) -> Callable[[], Value]:
        result = step()
        return lambda: result

    def on_host(self, function: Callable[[], None]) -> None:
        return
