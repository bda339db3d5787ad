"""One MoE block (router, experts and reduction) on a GPU: its time, the hardware's floor, and its error."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moray.bench.ceilings import Ceilings, measure_ceilings, seconds
from moray.errors import MorayError
from moray.models.registry import open_weights, read_spec
from moray.moe.batch import Routes, TokenMajor
from moray.moe.experts.base import Experts, ExpertSpec
from moray.moe.experts.formats import under_flags
from moray.moe.experts.fused import FusedExperts
from moray.moe.experts.reference import TorchExperts
from moray.moe.routing import Router, choose
from moray.quant.tensor import FP8, Format, QuantTensor

CALLS_PER_GRAPH = 8  # over different layers and inputs, so that weights come from memory and not from L2
TOLERANCE = 0.01
TOLERANCE_FP8 = 0.07  # each rounding to e4m3 adds about 2.6%, and gate and up both carry the first


@dataclass(frozen=True)
class Block:
    router: Router
    experts: Experts

    def __call__(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Routes]:
        routes = self.router(x, rows)
        return self.experts.forward(TokenMajor(QuantTensor.plain(x), routes.slots, routes.weights)), routes


@dataclass(frozen=True)
class Timing:
    microseconds: float
    inputs: Tensor  # [calls, tokens, hidden]
    routes: list[Routes]
    first_output: Tensor


def time_blocks(blocks: Sequence[Block], token_counts: Sequence[int]) -> dict[int, Timing]:
    """The median of 20 replays of a CUDA graph, per call.

    The sizes follow each other without a pause, since a card that has rested runs faster for a while.
    """
    captured = {}
    for tokens in token_counts:
        torch.manual_seed(tokens)
        pristine = torch.randn(CALLS_PER_GRAPH, tokens, blocks[0].router.weight.shape[1], device="cuda").bfloat16()
        inputs, rows = pristine.clone(), torch.tensor(tokens, dtype=torch.int32, device="cuda")
        blocks[0](inputs[0], rows)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output, first = blocks[0](inputs[0], rows)
            routes = [first, *(blocks[i % len(blocks)](inputs[i], rows)[1] for i in range(1, CALLS_PER_GRAPH))]
        captured[tokens] = graph, pristine, rows, Timing(0, inputs, routes, output)
    timings = {}
    for tokens, (graph, pristine, _, timing) in captured.items():
        samples = [seconds(graph.replay, before=partial(timing.inputs.copy_, pristine)) for _ in range(25)]
        timings[tokens] = replace(timing, microseconds=statistics.median(samples[5:]) * 1e6 / CALLS_PER_GRAPH)
    return timings


def floor_microseconds(spec: ExpertSpec, slots: Sequence[Tensor], ceilings: Ceilings) -> float:
    """The larger of the time to move what a call must, for the experts that it hit, and the time to multiply."""
    matrices = [(spec.inner, spec.hidden), (spec.inner, spec.hidden), (spec.hidden, spec.inner)]
    stored = [QuantTensor.empty(spec.weights, shape, spec.dtype, torch.device("meta")) for shape in matrices]
    expert_bytes = sum(part.nbytes for matrix in stored for part in matrix.parts)
    hit = statistics.mean(len(call.unique()) for call in slots)
    moved = hit * expert_bytes + 2 * len(slots[0]) * spec.hidden * spec.dtype.itemsize
    flops = 6 * slots[0].numel() * spec.hidden * spec.inner  # a multiply and an add for each of three matrices
    rate = ceilings.bf16_flops
    if spec.activations in FP8 and ceilings.fp8_flops:
        rate = ceilings.fp8_flops
    return max(moved / ceilings.bytes_per_s, flops / rate) * 1e6


def relative_error(timing: Timing, router: Router, reference: Experts) -> float:
    """Of the graph's first call, against float32 routing and experts with no activation rounded."""
    x = timing.inputs[0].float()
    experts, weights = choose(x @ router.weight.float().T, router.bias, router.spec)
    expected = reference.forward(TokenMajor(QuantTensor.plain(x), experts.int(), weights))
    return float((timing.first_output - expected).norm() / expected.norm())


def bench_layer(
    folder: Path, token_counts: Sequence[int], quantization: str | None, activations: str
) -> dict[str, Any]:
    model = read_spec(folder)
    spec = replace(under_flags(model.experts, quantization, activations), dtype=torch.bfloat16, other_layers=())
    if not torch.cuda.is_available():
        raise MorayError("moray bench layer needs an NVIDIA GPU")
    weights, device, count = open_weights(folder, model), torch.device("cuda"), model.routing.experts
    exact = replace(spec, dtype=torch.float32, activations=Format.PLAIN, static_scales=False)
    reference = TorchExperts(exact, count, device)
    usual = [layer for layer in range(model.num_moe_layers) if layer not in dict(model.experts.other_layers)]
    layers = [FusedExperts(spec, count, device) for _ in usual[:CALLS_PER_GRAPH]]
    blocks = []
    for layer, experts in zip(usual, layers, strict=False):
        for expert in range(count):
            for target in (experts, reference) if layer == usual[0] else (experts,):
                target.load({expert: weights.expert(layer, expert)})
        weight, bias = weights.router(layer)
        blocks.append(
            Block(Router(model.routing, weight.to(device, spec.dtype), bias, np.arange(count)[None]), experts)
        )

    ceilings = measure_ceilings()
    times, floors, errors = {}, {}, {}
    for tokens, timing in time_blocks(blocks, token_counts).items():
        times[tokens] = round(timing.microseconds, 1)
        floors[tokens] = round(floor_microseconds(spec, [routes.slots for routes in timing.routes], ceilings), 1)
        errors[tokens] = round(relative_error(timing, blocks[0].router, reference), 5)
    return {
        "model": folder.name,
        "backend": "moray",
        "kernels": [type(layers[0].kernels).__name__],
        "microseconds": times,
        "floor_microseconds": floors,
        "error": errors,
        "tolerance": TOLERANCE if spec.activations is Format.PLAIN else TOLERANCE_FP8,
        "weights": spec.weights.value,
        "activations": spec.activations.value,
        "layers": len(blocks),
        "device": torch.cuda.get_device_name(),
        "ceilings": asdict(ceilings),
    }


def faults(row: dict[str, Any]) -> list[str]:
    """Why a row of `bench_layer` cannot be believed."""
    found = []
    for tokens, time in row["microseconds"].items():
        floor, error = row["floor_microseconds"][tokens], row["error"][tokens]
        if time < floor:
            found.append(f"{row['model']} at {tokens} tokens took {time} us, less than the floor of {floor} us")
        if not error <= row["tolerance"]:  # NaN fails too
            found.append(f"{row['model']} at {tokens} tokens is off by {error}, more than {row['tolerance']}")
    return found
