"""Logprobs from plain torch in float32, with none of the kernels. Only one layer's weights are held at a time."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from moray.attention.backends import build_attention
from moray.attention.cache import allocate_cache
from moray.attention.state import StateCache
from moray.comm.tensor_parallel import SingleRank
from moray.engine.runner.inputs import Inputs
from moray.engine.setup.preflight import ResolvedConfig
from moray.eplb.placement import initial_placement
from moray.kernels.ops import Ops
from moray.messages.plan import StepPlan
from moray.messages.requests import PAGE_SIZE, Request
from moray.messages.sampling import SamplingParams
from moray.models.decoder import ForwardContext, Layer
from moray.models.loader.build import Builder, Shard
from moray.moe.experts.reference import TorchExperts
from moray.moe.layer import take_turns
from moray.moe.transports.local import Local
from moray.quant.tensor import Format
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence
from moray.scheduler.states import SPARE_SLOTS


class _LazyLayers(list[Layer]):
    """Builds each layer when the decoder comes to it."""

    def __init__(self, build: Builder) -> None:
        self._build = build

    def __iter__(self) -> Iterator[Layer]:
        return map(self._build.layer, range(self._build.spec.num_layers))


@torch.inference_mode()
def reference_scores(
    resolved: ResolvedConfig, sequences: list[list[int]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """For sequences of one length: the logprob of each token but the first, and the spread of its row's logprobs."""
    spec, lengths = resolved.spec, [len(tokens) - 1 for tokens in sequences]
    experts = replace(resolved.experts, dtype=torch.float32, activations=Format.PLAIN, static_scales=False)
    shard = Shard(initial_placement(spec.num_moe_layers, spec.routing.experts, 1), 0, device, experts, TorchExperts)
    weights = replace(resolved.weights, fp8_cache=False)  # its cache is float32, and has no scales
    build = Builder(weights, shard, Ops.twins())
    decoder = build.decoder(_LazyLayers(build))

    rows, attention_windows = sum(lengths), spec.attention.attention_windows
    pages = 1 + len(attention_windows) * (rows // PAGE_SIZE + len(sequences))
    slots = 1 + SPARE_SLOTS + len(sequences) if spec.state else 0
    scheduler = Scheduler(
        pages, rows, len(sequences), prefix_caching=False, attention_windows=attention_windows, state_slots=slots
    )
    for index, tokens in enumerate(sequences):
        # The sequences of one parent are scheduled in the order in which they were added.
        request = Request(str(index), tokens[:-1], lengths[index], 1, 0, frozenset(), SamplingParams(), parent="all")
        scheduler.add(Sequence(request))
    cache = allocate_cache(spec.attention, pages, torch.float32, device)
    attention = build_attention("torch", spec.attention, cache, pages, torch.float32, deterministic=False)
    states = StateCache(spec.state, slots, torch.float32, device) if spec.state else None
    staged = Inputs(attention, SingleRank(), states).stage(scheduler.schedule(), rows, graph=False)
    context = ForwardContext(staged.attention, [Local()] * spec.num_layers, SingleRank())
    nothing_sampled = torch.zeros(1, dtype=torch.int32, device=device)
    (hidden,) = take_turns([decoder.stages(staged.rows(nothing_sampled), context, StepPlan((rows,), rows))])
    chosen, spreads = [], []
    for tokens, part in zip(sequences, hidden.split(lengths), strict=True):
        logprobs = decoder.logits(part).log_softmax(1)
        chosen.append(logprobs.gather(1, torch.tensor(tokens[1:], device=device)[:, None])[:, 0])
        spreads.append(logprobs.std(1))
    return torch.stack(chosen).cpu(), torch.stack(spreads).cpu()
