"""Random experts in every format, and a reference that shares no code with the package."""

import math
from dataclasses import dataclass

import torch

from moray.moe.batch import ExpertMajor, TokenMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.quant.tensor import Format, QuantTensor

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
E4M3 = [
    sign * (math.nan if code == 127 else code / 512 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10))
    for sign in (1, -1)
    for code in range(128)
]
WHOLE = 1 << 30
SHARING = {
    "fp8_tensor": (WHOLE, WHOLE), "fp8_row": (1, WHOLE), "fp8_group": (1, 128), "fp8_block": (128, 128),
    "mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16),
    **{f"{kind}_g{size}": (1, size) for kind in ("int4", "uint4") for size in (32, 64, 128)},
}  # fmt: skip


def decode(q):
    """One matrix in float32, by table look-up."""
    if q.format == "plain":
        return q.codes.float()
    device = q.codes.device
    e4m3, codes = torch.tensor(E4M3, device=device), q.codes.view(torch.uint8).int()
    if "4" in q.format:
        col = torch.arange(codes.shape[1] * 2, device=device)
        values = codes[:, col // 2] // 16 ** (col % 2) % 16
        values = values if "int4" in q.format else torch.tensor(E2M1, device=device)[values]
    else:
        values = e4m3[codes]
    if q.format == "nvfp4":
        scales = e4m3[q.scales.view(torch.uint8).int()] * q.global_scale
    else:
        scales = 2.0 ** (q.scales.float() - 127) if q.format.startswith("mx") else q.scales.float()
    row, col = (torch.arange(n, device=device) // g for n, g in zip(values.shape, SHARING[q.format], strict=True))
    if "int4" in q.format:
        values = values - (q.zeros[:, col].int() if q.format.startswith("u") else 8)
    return values * scales[row][:, col]


def random_matrix(format, rows, cols, device, gain=1.0):
    """Random codes, with a different scale in every block, for outputs of about `gain` times the inputs."""
    std, name = gain * cols**-0.5, format.value
    if name == "plain":
        return QuantTensor.plain((torch.randn(rows, cols, device=device) * std).bfloat16())
    shape = [-(-n // g) for n, g in zip((rows, cols), SHARING[name], strict=True)]
    spread = 2 ** (torch.rand(shape, device=device) * 3 - 2)
    if "4" in name:
        codes, size = torch.randint(256, (rows, cols // 2), dtype=torch.uint8, device=device), 3
    else:
        codes, size = (torch.randn(rows, cols, device=device) * 64).clamp(-448, 448).to(torch.float8_e4m3fn), 64
    if name == "nvfp4":
        overall = torch.tensor(std / size / 128, device=device)
        return QuantTensor(format, codes, (spread * 128).to(torch.float8_e4m3fn), overall)
    scales = spread * std / size
    if "int4" in name:  # some tools give scales a sign
        scales = (scales / 2 * torch.randn(shape, device=device).sign()).bfloat16()
        zeros = torch.randint(16, shape, dtype=torch.uint8, device=device) if name.startswith("u") else None
        return QuantTensor(format, codes, scales, zeros=zeros)
    return QuantTensor(format, codes, (scales.log2().round() + 127).byte() if name.startswith("mx") else scales)


def random_expert(spec, device, gains=(2.0, 0.5)):
    """Gate and up differ fourfold, so that one's scale cannot pass for the other's."""
    boost = 1 if spec.clamp is None else 3  # reach the clamp
    sizes = ((spec.inner, spec.hidden, gains[0] * boost), (spec.inner, spec.hidden, gains[1] * boost))
    sizes += ((spec.hidden, spec.inner, 1.0),)
    matrices = [random_matrix(spec.weights, rows, cols, device, gain) for rows, cols, gain in sizes]
    biases = [torch.randn(rows, device=device).bfloat16() if spec.bias else None for rows, _, _ in sizes]
    scales = [(1 + torch.rand((), device=device)) * peak / 448 if spec.static_scales else None for peak in (6, 64)]
    return ExpertWeights(*matrices, *biases, *scales)


def one_expert(spec, weights, x):
    def project(rows, matrix, bias):
        return rows @ decode(matrix).T + (0 if bias is None else bias.float())

    gate, up = project(x, weights.gate, weights.gate_bias), project(x, weights.up, weights.up_bias)
    if spec.clamp is None:
        return project(gate * gate.sigmoid() * up, weights.down, weights.down_bias)
    gate, up = gate.clamp(max=spec.clamp), up.clamp(-spec.clamp, spec.clamp)
    return project(gate * (spec.slope * gate).sigmoid() * (up + spec.offset), weights.down, weights.down_bias)


@dataclass
class Layer:
    spec: ExpertSpec
    device: torch.device
    weights: list

    @staticmethod
    def random(spec, slots, device):
        torch.manual_seed(0)
        gains = ((2.0, 0.5), (0.5, 2.0))
        return Layer(spec, device, [random_expert(spec, device, gains[slot % 2]) for slot in range(slots)])

    def build(self, cls):
        experts = cls(self.spec, len(self.weights), self.device)
        for slot, weights in enumerate(self.weights):
            for part in experts.record(slot):
                part.view(-1).view(torch.uint8).fill_(255)  # NaN in every float type
            experts.load({slot: weights})
        return experts

    def token_major(self, tokens, top_k=2, absent=0.25, poison=math.nan):
        slots = torch.rand(tokens, len(self.weights), device=self.device).argsort(1)[:, :top_k].int()
        slots[1:][torch.rand(slots[1:].shape, device=self.device) < absent] = -1
        x = torch.randn(tokens, self.spec.hidden, device=self.device).bfloat16().to(self.spec.dtype)
        x[(slots < 0).all(1)] = poison
        weights = torch.where(slots < 0, poison, 0.25 + torch.rand(slots.shape, device=self.device))
        return TokenMajor(QuantTensor.plain(x), slots, weights)

    def expert_major(self, counts, capacity, poison=math.nan):
        counts = torch.tensor(counts, dtype=torch.int32, device=self.device)
        x = torch.randn(len(counts), capacity, self.spec.hidden, device=self.device).bfloat16().to(self.spec.dtype)
        x[torch.arange(capacity, device=self.device) >= counts[:, None]] = poison
        return ExpertMajor(QuantTensor.plain(x), counts)

    def expected(self, batch):
        """In float32, with no activation rounded."""
        if isinstance(batch, ExpertMajor):
            rows = [decode(batch.x.select(slot))[:count] for slot, count in enumerate(batch.counts.tolist())]
            return torch.cat([one_expert(self.spec, w, x) for w, x in zip(self.weights, rows, strict=True)])
        x = decode(batch.x)
        out = torch.zeros_like(x)
        for slot, weights in enumerate(self.weights):
            rows, choices = (batch.slots == slot).nonzero(as_tuple=True)
            factor = batch.weights[rows, choices, None]
            if self.spec.weight_on_input:
                out.index_add_(0, rows, one_expert(self.spec, weights, x[rows] * factor))
            else:
                out.index_add_(0, rows, one_expert(self.spec, weights, x[rows]) * factor)
        return out

    def check(self, experts, batch, twin=None):
        out = real_rows(experts.forward(batch), batch)
        assert out.dtype == self.spec.dtype
        plain = self.spec.activations is Format.PLAIN
        rounding = 1e-5 if self.spec.dtype == torch.float32 else 0.01
        assert_close(out, self.expected(batch), rounding if plain else 0.08)
        if twin is not None:  # with quantised activations, a value near a tie may round the other way
            assert_close(out, real_rows(twin.forward(batch), batch), 2 * rounding if plain else 0.02)


def real_rows(out, batch):
    assert out.shape == batch.x.shape
    if isinstance(batch, TokenMajor):
        return out
    return out[torch.arange(out.shape[1], device=out.device) < batch.counts[:, None]]


def assert_close(out, expected, tolerance):
    """Overall, and row by row, so that one wrong row cannot hide among many."""
    assert out.shape == expected.shape
    errors, sizes = (out.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
    assert errors.norm() <= tolerance * sizes.norm(), f"relative error {errors.norm() / sizes.norm():.4f}"
    assert (errors <= 3 * tolerance * sizes).all(), f"rows {(errors > 3 * tolerance * sizes).nonzero()[:8, 0].tolist()}"
