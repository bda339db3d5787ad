"""Compiling every kernel, and measuring a step's scratch memory, without the help of any other rank."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moray.config.engine import EngineConfig
from moray.engine.runner import Runner
from moray.engine.sampler import SCORED_ROWS, Sampler, Scores
from moray.messages.plan import StepPlan
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.moe.batch import Routes, TokenMajor
from moray.moe.transports.base import TransportSpec
from moray.quant.tensor import QuantTensor
from moray.scheduler.sequence import Sequence

MARGIN = 1.25  # for the allocator's fragmentation


@dataclass(frozen=True)
class _Echo:
    """Hands the experts as many rows as a whole group would send, all of them for this rank."""

    spec: TransportSpec
    ranks: int

    def dispatch(self, x: Tensor, routes: Routes, plan: StepPlan) -> Callable[[], tuple[TokenMajor, int]]:
        x, slots, weights = (part.repeat(self.ranks, 1) for part in (x, routes.slots % self.spec.slots, routes.weights))
        return lambda: (TokenMajor(QuantTensor.plain(x), slots, weights), len(routes.slots))

    def combine(self, y: Tensor, handle: int) -> Callable[[], Tensor]:
        return lambda: y[:handle]


def warm_up(runner: Runner, wire: TransportSpec, config: EngineConfig) -> int:
    """The bytes that the largest step needs beyond the weights. `runner` is a throwaway with a one-page cache."""
    if runner.device.type == "cpu":
        return 0
    decoder, budget = runner.decoder, config.token_budget
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()

    moe = decoder.layers[0].moe
    for rows in moe.experts.warm_up_sizes(max(budget, wire.capacity * config.group_size)):
        real = torch.tensor(rows, dtype=torch.int32, device=runner.device)
        moe(decoder.embedding[:1].repeat(rows, 1), real, _Echo(wire, 1), StepPlan((rows,), rows))
    runner.transport = _Echo(wire, config.group_size)
    hidden = runner.forward([], budget, StepPlan((budget,), wire.capacity))

    sampler, rows = Sampler(decoder, runner.sampled), len(runner.sampled)
    logits = decoder.logits(hidden[:1].expand(max(rows, SCORED_ROWS), -1))
    Scores.of(logits, runner.sampled[:1].expand(len(logits)), 1)
    everything = SamplingParams(top_p=0.5, repetition_penalty=2, logit_bias={0: 1}, logprobs=1)
    mask = np.full(-(-decoder.spec.vocab // 32), -1, np.int32)
    for params, masks in ((SamplingParams(), {}), (everything, dict.fromkeys(range(rows), mask))):
        sequence = Sequence(Request("", [0], 1, 1, 0, frozenset(), params))
        sampler.sample(logits[:rows], [sequence] * rows, masks).wait()
    for layer in decoder.layers:
        layer.moe.router.load.zero_()
    return int((torch.cuda.max_memory_allocated() - resting) * MARGIN)
