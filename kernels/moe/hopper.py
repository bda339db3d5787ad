"""Calls into csrc/moe/: the router and the experts. The structures here have twins there."""

import math
from ctypes import CDLL, Structure, byref, c_char_p, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.hopper import address, check, fields
from moray.kernels.moe import tiles
from moray.kernels.moe.packing import Packed
from moray.kernels.operands import RouterState, aligned
from moray.quant.tensor import QuantTensor

_RULES = ("softmax_topk", "topk_softmax", "sigmoid", "grouped", "sqrt_softplus")


class _RouterArguments(Structure):
    _fields_ = fields(
        "weight bias replicas replica_counts load table",
        "experts hidden ranks top_k rule renormalise groups top_groups",
        "scale",
    )


class _PackedMatrix(Structure):
    _fields_ = fields("units scales affine", "rows cols bands steps")


class _ExpertsLayer(Structure):
    _fields_ = (
        ("gate_up", _PackedMatrix),
        ("down", _PackedMatrix),
        *fields("tickets"),
        *fields(floats="clamp slope offset"),
        *fields(integers="slot_count grouped_scales weight_on_input processors"),
    )


class _ExpertsCall(Structure):
    _fields_ = fields(
        "x x_scales slots weights counts out live scratch stream",
        "rows top_k rows_before most_pairs first_stages second_stages most_mates first_cluster second_cluster"
        " prefetch_steps",
    )


class HopperRouter:
    @staticmethod
    def takes(state: RouterState) -> bool:
        experts, hidden = state.weight.shape
        obstacle = tiles.router_obstacle(experts, hidden, state.top_k, state.rule, state.top_groups < state.groups)
        return state.weight.dtype == torch.bfloat16 and obstacle is None

    def __init__(self, state: RouterState) -> None:
        self.state = state = state._replace(weight=aligned(state.weight))
        self.route = hopper.open_library("moe/router.cu", (), state.weight.device).moray_route
        self.route.restype, self.route.argtypes = c_char_p, [*[c_void_p] * 7, c_int, c_void_p]
        self.router = _RouterArguments(
            *map(address, (*state[:5], state.table)), *state.weight.shape, state.replicas.shape[1], state.top_k,
            _RULES.index(state.rule), state.renormalise, state.groups, state.top_groups, state.scale,
        )  # fmt: skip

    def __call__(self, x: Tensor, rows: Tensor, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x, rows, tokens = aligned(x.bfloat16()), rows.int(), x.shape[0]
        slots = torch.empty(tokens, self.state.top_k, dtype=torch.int32, device=x.device)
        weights = torch.empty(tokens, self.state.top_k, dtype=torch.float32, device=x.device)
        logits = weights.new_empty(tokens, self.router.experts) if tokens > tiles.ROUTER_CLUSTER_TOKENS else None
        if tokens:
            addresses = map(address, (x, rows, ids, slots, weights, logits))
            check(self.route(byref(self.router), *addresses, tokens, hopper.stream(x.device)))
        return slots, weights


class Options(NamedTuple):
    hidden: int
    inner: int
    clamp: float | None
    grouped_scales: bool
    weight_on_input: bool
    slope: float = 1.702
    offset: float = 1.0


class _Build(NamedTuple):
    variant: tiles.Variant
    library: CDLL

    @staticmethod
    def of(variant: tiles.Variant, device: torch.device) -> "_Build":
        library = hopper.open_library("moe/experts.cu", variant.defines, device)
        library.moray_experts.restype, library.moray_scratch_bytes.restype = c_char_p, c_int64
        return _Build(variant, library)


class HopperLayer:
    """Runs the experts whose weights lie in `gate_up` and `down`, on one stream at a time."""

    def __init__(self, variant: tiles.Variant, gate_up: Packed, down: Packed, options: Options) -> None:
        self.device, light = down.units.device, tiles.light_variant(variant, options.hidden)
        self._usual = _Build.of(variant, self.device)
        self._light = _Build.of(light, self.device) if light else None
        shapes = ((gate_up, 2 * options.inner, options.hidden), (down, options.hidden, options.inner))
        matrices = [
            _PackedMatrix(*map(address, m), rows, cols, m.units.shape[1], m.units.shape[3]) for m, rows, cols in shapes
        ]
        activation = (math.inf, 1, 0) if options.clamp is None else (options.clamp, options.slope, options.offset)
        self._tickets = torch.zeros(2, dtype=torch.int32, device=self.device)
        self.layer = _ExpertsLayer(
            *matrices,
            address(self._tickets),
            *activation,
            len(down.units),
            options.grouped_scales,
            options.weight_on_input,
            hopper.processors(self.device),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a standby. The rank may have been ended in the middle of a kernel."""
        vars(self).update(state)
        self._tickets.zero_()

    def token_major(self, x: QuantTensor, slots: Tensor, weights: Tensor, live: Tensor | None) -> Tensor:
        """`x` is bfloat16 or in the activations' format. Every tensor is contiguous and aligned."""
        out = torch.empty(x.shape, dtype=torch.bfloat16, device=self.device)
        rows, top_k = slots.shape
        each = tiles.slice_rows(rows, top_k)
        for start in range(0, rows, each):
            parts = (_row_address(part, start) for part in (x.codes, x.scales, slots, weights, None, out))
            count = min(each, rows - start)
            sizes = {"rows": count, "top_k": top_k, "rows_before": start, "most_pairs": count * top_k}
            self._run(_ExpertsCall(*parts, address(live), **sizes))
        return out

    def expert_major(self, x: QuantTensor, counts: Tensor, most_rows: int) -> Tensor:
        out = torch.empty(x.shape, dtype=torch.bfloat16, device=self.device)
        parts = map(address, (x.codes, x.scales, None, None, counts, out))
        self._run(_ExpertsCall(*parts, rows=x.shape[0] * x.shape[1], top_k=1, most_pairs=most_rows))
        return out

    def _run(self, call: _ExpertsCall) -> None:
        variant, library = self._usual
        first, second = self.layer.gate_up, self.layer.down
        call.most_mates = variant.most_mates(call.most_pairs, call.top_k, max(first.steps, second.steps))
        if tiles.runs_singly(call.most_pairs, self.layer.slot_count, call.most_mates):
            call.first_stages = variant.single_stages(0, 2 * call.most_pairs * first.bands, first.steps)
            call.second_stages = variant.single_stages(1, 2 * call.most_pairs * second.bands, second.steps)
        elif self._light and call.most_pairs <= tiles.LIGHT_PAIRS * self.layer.slot_count:
            variant, library = self._light
        size = library.moray_scratch_bytes(byref(self.layer), byref(call))
        scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
        call.scratch, call.stream = scratch.data_ptr(), hopper.stream(self.device)
        call.first_cluster = variant.cluster(self.layer.gate_up.bands)
        call.second_cluster = variant.cluster(self.layer.down.bands)
        call.prefetch_steps = variant.prefetch_steps()
        check(library.moray_experts(byref(self.layer), byref(call)))


def _row_address(tensor: Tensor | None, row: int) -> int | None:
    return None if tensor is None else tensor.data_ptr() + row * tensor.stride(0) * tensor.element_size()
