"""A projection of DeepSeek-R1's decode speed on many GPUs, from one rank's kernels timed on this one.

    python -m moray.bench.projection deepseek-ai/DeepSeek-R1

Only the config is read. The time of the all2all is not measured: it is what DeepEP's authors publish.
"""

import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moray.bench.ceilings import seconds
from moray.comm.replica import Alone
from moray.config.engine import EngineConfig
from moray.engine.graphs import GraphPool
from moray.engine.inputs import Inputs
from moray.engine.kv import demand, make_attention, make_scheduler
from moray.engine.overlap import take_turns
from moray.engine.preflight import preflight
from moray.eplb.placement import initial_placement
from moray.kernels.ops import Ops
from moray.messages.plan import StepPlan
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.models.build import Builder, Shard
from moray.models.checkpoint import DummyCheckpoint
from moray.models.decoder import Layer, Links
from moray.moe.transports.base import TransportSpec
from moray.moe.transports.rehearsal import Rehearsal
from moray.scheduler.sequence import Sequence

TOKENS, CONTEXT = 128, 1024
ALL2ALL_MICROSECONDS = {8: 77 + 114, 16: 118 + 195, 32: 155 + 273, 64: 173 + 314}
"""Low-latency dispatch and combine of 128 tokens a rank, by ranks: DeepEP's README, for H800s at 400 Gb/s."""


class _Drawn(DummyCheckpoint):
    """Matrices are drawn on the GPU, and are quantised wherever R1's are."""

    def has(self, name: str) -> bool:
        return name.endswith("weight_scale_inv") and "lm_head" not in name

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, *, row: int | None = None
    ) -> Tensor:
        if len(shape) < 2 or "scale" in name:
            return super().read(name, shape, dtype, row=row) * (0 if "bias" in name else 1)  # so that routing is even
        return (torch.randn(shape, device="cuda") * (0.1 if dtype else 0.02)).to(dtype or torch.bfloat16)


@torch.inference_mode()
def project(model: str) -> dict[str, Any]:
    flags = {"load_format": "dummy", "max_num_seqs": TOKENS, "max_num_batched_tokens": TOKENS * CONTEXT}
    config = EngineConfig.parse({"model": model, "device": "cuda", "max_model_len": 2 * CONTEXT, **flags}).settle(1)
    blueprint, device = preflight(config, check=False), torch.device("cuda:0")
    spec, weights = blueprint.spec, replace(blueprint.weights, source=_Drawn(0))

    def builder(ranks: int) -> Builder:
        placement = initial_placement(spec.layers, spec.routing.experts, ranks)
        shard = Shard(placement, 0, device, blueprint.experts, blueprint.backends.experts.load())
        return Builder(weights, shard, Ops.on(device))

    decoder, pages = builder(1).decoder([]), 1 + TOKENS * demand(blueprint).pages(2 * CONTEXT)
    attention, scheduler = make_attention(blueprint, decoder, pages), make_scheduler(blueprint, pages)
    attention.cache.normal_()
    for index in range(TOKENS):
        prompt = torch.randint(spec.vocab, (CONTEXT,)).tolist()
        scheduler.add(Sequence(Request(str(index), prompt, CONTEXT, 1, 0, frozenset(), SamplingParams())))
    last_rows = [chunk._replace(start=chunk.end - 1) for chunk in scheduler.schedule()]
    staged = Inputs(attention, Alone()).stage(last_rows, TOKENS, graph=True)
    rows, plan = staged.rows(torch.zeros(1, dtype=torch.int32, device=device)), StepPlan((TOKENS,), TOKENS, graph=True)

    def time(layers: list[Layer], slots: int) -> float:
        """Of the layers and the head. Each token's experts are folded onto this rank's, which is an even share."""
        wire = TransportSpec(spec.hidden, spec.routing.top_k, slots, TOKENS, blueprint.experts.dtype)
        links, cut = (
            Links(staged.attention, [Rehearsal(wire, 1, 1)] * len(layers), Alone()),
            replace(decoder, layers=layers),
        )
        return _microseconds(lambda: cut.logits(*take_turns([cut.stages(rows, links, plan)])))

    ends = time([], 1)
    dense = (time([builder(1).layer(0)] * 2, 1) - ends) / 2
    found = {}
    for ranks, all2all in ALL2ALL_MICROSECONDS.items():
        sparse = (time([builder(ranks).layer(spec.moe_layers[0])] * 2, spec.routing.experts // ranks) - ends) / 2
        step = (ends + dense * (spec.depth - spec.layers) + (sparse + all2all) * spec.layers) / 1e6
        found[ranks] = {
            "layer_us": round(sparse),
            "step_ms": round(step * 1e3, 1),
            "tokens_per_s": round(TOKENS / step),
        }
    return {"device": torch.cuda.get_device_name(), "head_us": round(ends), "dense_us": round(dense), "ranks": found}


def _microseconds(work: Callable[[], Tensor]) -> float:
    replay = GraphPool().capture(work)
    return statistics.median(seconds(replay, before=replay) for _ in range(11)) * 1e6


if __name__ == "__main__":
    print(json.dumps(project(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
