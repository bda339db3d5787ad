"""Logprobs from plain torch in float32, with none of the kernels. Only one layer's weights are held at a time."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from moray.attention.cache import allocate_cache
from moray.attention.reference import TorchAttention
from moray.comm.tensor_parallel import Alone
from moray.engine.runner.inputs import Inputs
from moray.engine.setup.preflight import Blueprint
from moray.eplb.placement import initial_placement
from moray.kernels.ops import Ops
from moray.messages.plan import StepPlan
from moray.messages.requests import PAGE_SIZE, Request
from moray.messages.sampling import SamplingParams
from moray.models.decoder import Layer, Links
from moray.models.loader.build import Builder, Shard
from moray.moe.experts.reference import TorchExperts
from moray.moe.layer import take_turns
from moray.moe.transports.local import Local
from moray.quant.tensor import Format
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence


class _Streamed(list[Layer]):
    def __init__(self, build: Builder) -> None:
        self._build = build

    def __iter__(self) -> Iterator[Layer]:
        return map(self._build.layer, range(self._build.spec.depth))


@torch.inference_mode()
def reference_logprobs(blueprint: Blueprint, sequences: list[list[int]], last: int, device: torch.device) -> Tensor:
    """`[sequences, last, vocab]`: the distributions from which each sequence's last tokens were drawn."""
    spec, lengths = blueprint.spec, [len(tokens) - 1 for tokens in sequences]
    experts = replace(blueprint.experts, dtype=torch.float32, activations=Format.PLAIN, static_scales=False)
    shard = Shard(initial_placement(spec.layers, spec.routing.experts, 1), 0, device, experts, TorchExperts)
    build = Builder(blueprint.weights, shard, Ops.twins())
    decoder = build.decoder(_Streamed(build))

    rows, reaches = sum(lengths), spec.attention.reaches
    pages = 1 + len(reaches) * (rows // PAGE_SIZE + len(sequences))
    scheduler = Scheduler(pages, rows, len(sequences), prefix_caching=False, reaches=reaches)
    for index, tokens in enumerate(sequences):
        scheduler.add(Sequence(Request(str(index), tokens[:-1], lengths[index], 1, 0, frozenset(), SamplingParams())))
    attention = TorchAttention(spec.attention, allocate_cache(spec.attention, pages, torch.float32, device))
    staged = Inputs(attention, Alone()).stage(scheduler.schedule(), rows, graph=False)
    links = Links(staged.attention, [Local()] * spec.depth, Alone())
    nothing_sampled = torch.zeros(1, dtype=torch.int32, device=device)
    (hidden,) = take_turns([decoder.stages(staged.rows(nothing_sampled), links, StepPlan((rows,), rows))])
    ends = torch.cat([part[-last:] for part in hidden.split(lengths)])
    return decoder.logits(ends).log_softmax(1).view(len(sequences), last, -1).cpu()
