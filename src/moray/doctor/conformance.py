"""One rank's part in the conformance check: a MoE layer over a transport, against a dense float32 layer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.comm.group import Group
from moray.comm.tensor_parallel import SingleRank, TPGroup
from moray.kernels.operands import ceil_div
from moray.messages.plan import StepPlan
from moray.moe.entries import ExpertsBackend, TransportBackend
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.layer import MoeLayer, take_turns
from moray.moe.routing import Router, RoutingSpec
from moray.moe.transports.base import BatchLayout, Transport, TransportSpec
from moray.quant.quantise import quantise
from moray.quant.tensor import Format

TOP_K, CAPACITY, SMALL_STEPS = 2, 8, 4
INPUT_SCALE, ROUTED_SCALE = 0.03, 2.5
MATRIX_SETS = 8
"""Further experts repeat these matrices under biases of their own, so a large group needs no more memory."""
ACTIVATION_ERRORS = {Format.PLAIN: 0, Format.FP8_GROUP: 0.1, Format.MXFP8: 0.1, Format.NVFP4: 0.4}


class Graphs(Protocol):
    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The function that replays `step` as a CUDA graph."""


class Case(NamedTuple):
    rows: tuple[int, ...] | None
    """In each TP group; the pattern repeats over a larger group. None for enough tokens to visit every expert."""
    real: tuple[int, ...] | None = None
    """In a graph's step, the rows that are not padding."""
    experts: tuple[int, ...] = ()
    """Those that every token is sent to."""


CASES = {
    "uneven": Case((5, 2, 7, 1)),
    "idle ranks": Case((0, 3, 0, 0)),
    "all to rank 0": Case((3, 4, 1, 2), experts=(0, 1)),
    "all to the last rank": Case((3, 0, 1, 0), experts=(-2, -1)),
    "every rank to every expert": Case(None),
    "exactly one round": Case((8, 1, 0, 8), experts=(2, 3)),
    "one over": Case((9, 1, 0, 0), experts=(2, 3)),
    "four rounds": Case((0, 25, 9, 1), experts=(2, 3)),
    "a graph, padded with NaN": Case((4,), real=(3, 0, 4, 1)),
    "a larger graph": Case((8,), real=(0, 7, 0, 0)),
    "after all that": Case((1,)),
}


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Meanwhile, the memory of new tensors holds NaN, or -1, until it is written."""

    def poisoned(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*arguments: Any, **keywords: Any) -> Tensor:
            tensor = allocate(*arguments, **keywords)
            if tensor.is_contiguous() and tensor.numel():
                tensor.view(-1).view(torch.uint8).fill_(255)
            return tensor

        return call

    places = ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"))
    originals = [(owner, name, getattr(owner, name)) for owner, name in places]
    for owner, name, allocate in originals:
        setattr(owner, name, poisoned(allocate))
    try:
        yield
    finally:
        for owner, name, allocate in originals:
            setattr(owner, name, allocate)


def layouts_to_check(backend: TransportBackend) -> tuple[BatchLayout, ...]:
    """A pair delivers both layouts over its token-major wire, and may have no other."""
    return backend.layouts[:1] if backend.needs_both_layouts else backend.layouts


def wire_for(
    backend: TransportBackend, spec: ExpertSpec, slots: int, format: Format, layout: BatchLayout, timeout: float
) -> TransportSpec:
    small_steps = SMALL_STEPS if backend.is_pair and layout is BatchLayout.TOKEN_MAJOR else 0
    return TransportSpec(spec.hidden, TOP_K, slots, CAPACITY, spec.dtype, format, layout, small_steps, timeout)


class CheckedLayer:
    """Seeded experts in a `[ranks, slots]` placement. Each rank works out the right answer for its tokens alone."""

    def __init__(
        self,
        group: Group,
        backend: ExpertsBackend,
        spec: ExpertSpec,
        placement: NDArray[np.int64],
        graphs: Callable[[], Graphs],
        tp_group: TPGroup | None = None,
    ) -> None:
        self.group, self.spec, self.placement, self.tp_group = group, spec, placement, tp_group or SingleRank()
        self.count = int(placement.max()) + 1
        self._graphs = graphs if group.device.type == "cuda" and backend.capturable(group.size) else None
        self._random = torch.Generator().manual_seed(0)
        shapes = ((spec.inner, spec.hidden), (spec.inner, spec.hidden), (spec.hidden, spec.inner))
        matrices = [quantise(self._normal(MATRIX_SETS, *one, std=one[1] ** -0.5), spec.weights) for one in shapes]
        self._biases = [self._normal(self.count, rows) for rows, _ in shapes]
        if not spec.bias:
            self._biases = [torch.zeros_like(bias) for bias in self._biases]
        self._shared = self._normal(spec.hidden, std=0.25)
        self._experts = backend.load()(spec, placement.shape[1], group.device)
        for slot, expert in enumerate(placement[group.rank].tolist()):
            if expert >= 0:
                gate, up, down = (matrix.select(expert % MATRIX_SETS) for matrix in matrices)
                biases = [bias[expert] for bias in self._biases if spec.bias]
                self._experts.load({slot: ExpertWeights(gate, up, down, *biases)})
        self._matrices = [matrix.dequantise() for matrix in matrices]
        self._random.manual_seed(1 + group.rank // self.tp_group.size)  # from here on, for this TP group's tokens

    def check(
        self, transport: Transport, wire: TransportSpec, cases: Iterable[str] = CASES, *, capturable: bool = True
    ) -> list[str]:
        """Collective. What was wrong on this rank. Unless the transport is `capturable`, only small steps are."""
        found = {name: self._check_case(transport, wire, CASES[name], capturable) for name in cases}
        return [f"{wire.layout} {wire.format}, {name}: {fault}" for name, fault in found.items() if fault]

    def _check_case(self, transport: Transport, wire: TransportSpec, case: Case, capturable: bool) -> str | None:
        """As in the decoder, a TP group's rows are padded and split among its ranks, and then gathered again."""
        tp_group, spec, device = self.tp_group, self.spec, self.group.device
        dp_rank = self.group.rank // tp_group.size
        dp_size = self.group.size // tp_group.size
        rows = np.resize(case.rows or ceil_div(self.count, TOP_K), dp_size).tolist()
        shares = [ceil_div(length, tp_group.size) for length in rows]  # the rows of each rank in a TP group
        real = case.real[dp_rank % len(case.real)] if case.real else rows[dp_rank]
        own = min(max(real - tp_group.index * shares[dp_rank], 0), shares[dp_rank])  # this rank's real rows
        x = self._tokens(case, shares[dp_rank] * tp_group.size, dp_rank)
        expected = self._dense(x[:real], wire)
        x[real:] = torch.nan
        x = x.to(device)

        weight = torch.eye(self.count, spec.hidden, dtype=spec.dtype, device=device)
        routing = RoutingSpec(self.count, TOP_K, "topk_softmax", scale=ROUTED_SCALE)
        router = Router(routing, weight, None, self.placement)
        layer = MoeLayer(router, self._experts, torch.tensor(INPUT_SCALE, device=device))
        graph = case.real is not None and (capturable or max(shares) <= wire.small_steps)
        plan = StepPlan(tuple(share for share in shares for _ in range(tp_group.size)), CAPACITY, graph=graph)
        share = tp_group.broadcast(x).chunk(tp_group.size)[tp_group.index] if len(x) else x
        y = self._step(layer, share, own, transport, plan)
        y = tp_group.gather(y) if len(y) else y
        got = y[:real].float().cpu()  # which waits for the device, so that `check` covers this step
        transport.check()

        if (y.shape, y.dtype, y.is_contiguous()) != (x.shape, spec.dtype, True):
            return f"the result is {y.dtype} {tuple(y.shape)} with strides {y.stride()}, for {tuple(x.shape)}"
        tolerance = (1e-5 if spec.dtype == torch.float32 else 0.02) + ACTIVATION_ERRORS[spec.activations]
        errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
        right = errors <= tolerance  # false for NaN
        if wrong := int((~right).sum()):
            return f"{wrong} of {real} tokens are off by up to {errors.max():.3g}, where {tolerance:.3g} is allowed"
        if (load := int(router.load.sum())) != own * TOP_K:
            return f"the router counted {load} choices for {own} tokens"
        return None

    def _normal(self, *shape: int, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._random) * std).to(self.spec.dtype)

    def _tokens(self, case: Case, rows: int, dp_rank: int) -> Tensor:
        """The router reads the first columns, whose largest values are distinct, so rounding cannot change its choice.

        Some TP groups' tokens are far smaller than the others', so a scale that strays shows.
        """
        order = torch.rand(rows, self.count, generator=self._random).argsort(1)
        logits = (order - (self.count - 8)).clamp(min=0) / 4
        logits[:, list(case.experts)] += 4
        if case.rows is None:
            chosen = (torch.arange(rows * TOP_K).view(rows, TOP_K) + dp_rank * TOP_K) % self.count
            logits.scatter_add_(1, chosen, torch.full(chosen.shape, 4.0))
        x = self._normal(rows, self.spec.hidden, std=0.125 if dp_rank % 4 == 1 else 1)
        x[:, : self.count] = logits
        return x

    def _dense(self, x: Tensor, wire: TransportSpec) -> Tensor:
        """Tokens are rounded to the wire's format, so even NVFP4 leaves no room for a wrong scale."""
        fixed = torch.tensor(INPUT_SCALE) if wire.format in (Format.FP8_TENSOR, Format.NVFP4) else None
        rounded = quantise(x, wire.format, fixed).dequantise()
        logits, chosen = x[:, : self.count].float().topk(TOP_K)

        def project(rows: Tensor, which: int) -> Tensor:
            """`[tokens, top_k or 1, any]` through each token's chosen experts."""
            by_every_set = torch.einsum("tki,soi->tkso", rows, self._matrices[which]).expand(-1, TOP_K, -1, -1)
            picked = by_every_set.take_along_dim(chosen[..., None, None] % MATRIX_SETS, 2)[:, :, 0]
            return picked + self._biases[which][chosen]

        inner = torch.nn.functional.silu(project(rounded[:, None], 0)) * project(rounded[:, None], 1)
        routed = (project(inner, 2) * logits.softmax(1)[..., None]).sum(1)
        return ROUTED_SCALE * routed + x.float() * self._shared

    def _step(self, layer: MoeLayer, x: Tensor, count: int, transport: Transport, plan: StepPlan) -> Tensor:
        real, gains = torch.tensor(count, dtype=torch.int32, device=x.device), self._shared.to(x.device)

        def forward(tokens: Tensor, rows: Tensor) -> Tensor:
            shared: list[Tensor] = []  # as in the decoder, it is computed while the tokens travel
            stages = layer.stages(tokens, rows, transport, plan, lambda: shared.append(gains * tokens))
            (routed,) = take_turns([stages])
            return routed + shared[0]

        if not (plan.graph and self._graphs):
            return forward(x, real)
        # The graph is captured with no real row and replayed with all, before it sees the case's own.
        given, rows = torch.ones_like(x), torch.zeros_like(real)
        replay = self._graphs().capture(lambda: forward(given, rows))
        rows.fill_(len(x))
        replay()
        given.copy_(x)
        rows.copy_(real)
        layer.router.load.zero_()
        return replay().clone()
