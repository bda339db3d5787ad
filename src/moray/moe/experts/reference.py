"""Experts in plain torch: the CPU back end, and the twin of the kernels."""

import torch
from torch import Tensor

from moray.moe.batch import Batch, ExpertMajor, TokenMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.experts.store import ExpertStore, check_batch
from moray.quant.quantise import quantise
from moray.quant.tensor import FOUR_BIT, FP8, Format, QuantTensor
from moray.quant.widen import widen_to_fp8

_FEW_ROWS = range(4, 49)  # where the CPU's BLAS is faster with the weights on the left

Runs = list[tuple[int, int]]
"""(slot, rows) for each stretch of rows, in order."""


class TorchExperts:
    def __init__(self, spec: ExpertSpec, slots: int, device: torch.device) -> None:
        self.spec, self.slots = spec, slots
        self.store = ExpertStore(spec, slots, device)

    def load(self, slot: int, weights: ExpertWeights) -> None:
        self.store.load(slot, weights)

    def record(self, slot: int) -> list[Tensor]:
        return self.store.record(slot)

    def warm_up_sizes(self, max_rows: int) -> list[int]:
        return []

    def forward(self, batch: Batch) -> Tensor:
        check_batch(self.spec, self.slots, batch)
        return self._expert_major(batch) if isinstance(batch, ExpertMajor) else self._token_major(batch)

    def _token_major(self, batch: TokenMajor) -> Tensor:
        out = torch.zeros(batch.x.shape, device=batch.slots.device)
        slots, pairs = batch.slots.flatten().sort(stable=True)
        present, counts = slots.unique_consecutive(return_counts=True)
        runs = [(slot, count) for slot, count in zip(present.tolist(), counts.tolist(), strict=True) if slot >= 0]
        if runs:
            pairs = pairs[-sum(count for _, count in runs) :]
            rows, weights = pairs // batch.slots.shape[1], batch.weights.flatten()[pairs, None]
            x = self._inputs(batch.x, rows, runs)
            if self.spec.weight_on_input:
                out.index_add_(0, rows, self._run((x * weights).to(x.dtype), runs).float())
            else:
                out.index_add_(0, rows, self._run(x, runs) * weights)
        return out.to(self.spec.dtype)

    def _expert_major(self, batch: ExpertMajor) -> Tensor:
        out = torch.zeros(batch.x.shape, dtype=self.spec.dtype, device=batch.counts.device)
        counts = batch.counts.clamp(max=out.shape[1])
        runs = [(slot, count) for slot, count in enumerate(counts.tolist()) if count > 0]
        if runs:
            rows = (torch.arange(out.shape[1], device=out.device) < counts[:, None]).flatten().nonzero()[:, 0]
            out.flatten(0, 1)[rows] = self._run(self._inputs(batch.x, rows, runs), runs).to(out.dtype)
        return out

    def _inputs(self, x: QuantTensor, rows: Tensor, runs: Runs) -> Tensor:
        """The chosen rows as the first GEMM sees them. Rows that arrive in its format are not rounded again."""
        if x.format is self.spec.activations is not Format.PLAIN and not self.spec.static_scales:
            return x.dequantise().flatten(0, -2)[rows]
        return self._round(x.dequantise(self.spec.dtype).flatten(0, -2)[rows], runs, 0)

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
        gate, up = self._project(x, runs, store.gate_up, store.gate_up_bias).chunk(2, -1)
        if clamp is None:
            inner = torch.nn.functional.silu(gate) * up
        else:
            gate = gate.clamp(max=clamp)
            inner = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-clamp, clamp) + 1)
        return self._project(self._round(inner, runs, 1), runs, store.down, store.down_bias)

    def _project(self, x: Tensor, runs: Runs, weights: QuantTensor, bias: Tensor | None) -> Tensor:
        """Each run of rows times its slot's `[halves, rows, cols]` weights."""
        out = x.new_empty(len(x), weights.shape[1] * weights.shape[2])
        counts = [count for _, count in runs]
        for (slot, count), rows, result in zip(runs, x.split(counts), out.split(counts), strict=True):
            stored = weights.select(slot)
            if stored.format in FOUR_BIT and self.spec.activations in FP8:
                stored = widen_to_fp8(stored)
            matrix = stored.dequantise(x.dtype).flatten(0, 1)
            if count in _FEW_ROWS and x.is_cpu:
                result.copy_((matrix @ rows.T).T)
            else:
                torch.mm(rows, matrix.T, out=result)
            if bias is not None:
                result += bias[slot].flatten()
        return out
