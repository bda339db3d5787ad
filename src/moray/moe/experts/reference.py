"""Experts in plain torch: the CPU back end, and the twin of the kernels."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from moray.kernels.dense.matmul import invariant_matmul, matmul
from moray.kernels.pointwise import sigmoid, silu
from moray.moe.batch import Batch, ExpertMajor, TokenMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.experts.store import ExpertStore, check_batch
from moray.quant.quantise import quantise
from moray.quant.tensor import FP4, FP8, Format, QuantTensor
from moray.quant.widen import widen_to_fp8

Runs = list[tuple[int, int]]
"""(slot, rows) for each stretch of rows, in order."""


class TorchExperts:
    def __init__(self, spec: ExpertSpec, slots: int, device: torch.device) -> None:
        self.spec, self.slots = spec, slots
        self.store = store = ExpertStore(spec, slots, device)
        self._weights = [[_slot_of(weights, slot) for slot in range(slots)] for weights in (store.gate_up, store.down)]
        self._multiply = invariant_matmul if spec.deterministic else matmul

    def load(self, experts: Mapping[int, ExpertWeights]) -> None:
        self.store.load(experts)

    def record(self, slot: int) -> list[Tensor]:
        return self.store.record(slot)

    def warm_up_sizes(self, max_rows: int) -> list[int]:
        return []

    def forward(self, batch: Batch) -> Tensor:
        check_batch(self.spec, self.slots, batch)
        return self._expert_major(batch) if isinstance(batch, ExpertMajor) else self._token_major(batch)

    def _token_major(self, batch: TokenMajor) -> Tensor:
        """The indices are worked out in NumPy, whose calls cost a fraction of torch's."""
        device, slots = batch.slots.device, batch.slots.cpu().numpy().ravel()
        out = torch.zeros(batch.x.shape, device=device)
        if runs := _runs(np.bincount(slots[slots >= 0]).tolist()):
            top_k = batch.slots.shape[1]
            local_pairs = sum(count for _, count in runs)
            pairs = slots.argsort(kind="stable")[-local_pairs:]  # by slot; other ranks' (-1) sort first
            back = pairs.argsort()  # a CPU adds in the order given, and this is the routing order
            indices = np.stack([pairs, pairs // top_k, back, pairs[back] // top_k])
            chosen, sources, order, targets = torch.from_numpy(indices).to(device)
            x, weights = self._inputs(batch.x, sources, runs), batch.weights.take(chosen).unsqueeze(1)
            if self.spec.weight_on_input:
                terms = self._run((x * weights).to(x.dtype), runs).float()
            else:
                terms = self._run(x, runs) * weights
            out.index_add_(0, targets, terms.index_select(0, order))
        return out.to(self.spec.dtype)

    def _expert_major(self, batch: ExpertMajor) -> Tensor:
        out = torch.empty(batch.x.shape, dtype=self.spec.dtype, device=batch.counts.device)
        counts = batch.counts.clamp(max=out.shape[1])
        if runs := _runs(counts.tolist()):
            rows = (torch.arange(out.shape[1], device=out.device) < counts[:, None]).flatten().nonzero()[:, 0]
            out.flatten(0, 1)[rows] = self._run(self._inputs(batch.x, rows, runs), runs)
        return out

    def _inputs(self, x: QuantTensor, rows: Tensor, runs: Runs) -> Tensor:
        """The chosen rows as the first GEMM sees them. Rows that arrive in its format are not rounded again."""
        if x.format is Format.PLAIN:
            return self._round(x.codes.flatten(0, -2).index_select(0, rows).to(self.spec.dtype), runs, 0)
        index = (rows // x.shape[1], rows % x.shape[1]) if len(x.shape) == 3 else (rows,)
        x = QuantTensor(x.format, *(_rows_of(part, x.shape[:-1], index) for part in x.parts))
        if x.format is self.spec.activations and not self.spec.static_scales:
            return x.dequantise()
        return self._round(x.dequantise(self.spec.dtype), runs, 0)

    def _round(self, x: Tensor, runs: Runs, gemm: int) -> Tensor:
        """Through the activations' format and back. Quantised values come back in float32, which holds them."""
        format, static = self.spec.activations, self.store.static_scales
        if format is Format.PLAIN:
            return x
        x = x.to(self.spec.dtype)
        if static is None:
            return quantise(x, format).dequantise()
        parts = zip(runs, x.split([count for _, count in runs]), strict=True)
        return torch.cat([quantise(part, format, static[slot, gemm]).dequantise() for (slot, _), part in parts])

    def _run(self, x: Tensor, runs: Runs) -> Tensor:
        store, clamp = self.store, self.spec.clamp
        gate, up = self._project(x, runs, self._weights[0], store.gate_up_bias).chunk(2, -1)
        if clamp is None:
            inner = silu(gate) * up
        else:
            gate = gate.clamp(max=clamp)
            inner = gate * sigmoid(self.spec.slope * gate) * (up.clamp(-clamp, clamp) + self.spec.offset)
        return self._project(self._round(inner, runs, 1), runs, self._weights[1], store.down_bias).to(self.spec.dtype)

    def _project(self, x: Tensor, runs: Runs, weights: list[Tensor | QuantTensor], bias: Tensor | None) -> Tensor:
        """Each run of rows times its slot's weights."""
        results = []
        for (slot, _), rows in zip(runs, x.split([count for _, count in runs]), strict=True):
            if isinstance(matrix := weights[slot], QuantTensor):
                if matrix.format in FP4 and self.spec.activations in FP8:
                    matrix = widen_to_fp8(matrix)
                matrix = matrix.dequantise().flatten(0, 1)
            results.append(self._multiply(rows, matrix if matrix.dtype == x.dtype else matrix.to(x.dtype)))
            if bias is not None:
                results[-1] += bias[slot].flatten()
        return torch.cat(results)


def _runs(counts: list[int]) -> Runs:
    return [(slot, count) for slot, count in enumerate(counts) if count > 0]


def _slot_of(weights: QuantTensor, slot: int) -> Tensor | QuantTensor:
    """A view, made once because a single token's step is so short. Unquantised halves come as one matrix."""
    return weights.codes[slot].flatten(0, 1) if weights.format is Format.PLAIN else weights.select(slot)


def _rows_of(part: Tensor, shape: tuple[int, ...], index: tuple[Tensor, ...]) -> Tensor:
    """Of codes or scales. A scale that rows share is repeated for each."""
    part = torch.atleast_1d(part)
    return part.expand(*shape, part.shape[-1])[index]
