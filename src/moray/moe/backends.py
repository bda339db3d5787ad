"""The choice of a transport, a wire format and a kind of experts at start-up."""

import logging
from dataclasses import dataclass, replace

import torch

from moray.comm.group import Group
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.moe.experts.base import ExpertSpec
from moray.moe.table import (
    DEEPEP_BY_STEP,
    DISPATCH_FORMATS,
    EXPERTS,
    LOCAL,
    TRANSPORTS,
    ExpertsBackend,
    TransportBackend,
)
from moray.moe.transports.base import Layout, Transport, TransportSpec
from moray.moe.transports.local import Local
from moray.moe.transports.probe import probe
from moray.moe.transports.rehearsal import Rehearsal
from moray.moe.transports.weighted import WeightedAtHome
from moray.moe.transports.wire import Wire
from moray.quant.tensor import FP8, Format, check_width

__all__ = ["EXPERTS", "TRANSPORTS", "Choice", "choose"]

logger = logging.getLogger(__name__)
BATCH_BYTES = 1 << 30
"""An expert-major batch has room for every token in every slot, so by default its rounds are cut to fit this."""
DEADLINE_SHARE = 0.8  # of the step's, so that a kernel can name the silent rank before the watchdog strikes


@dataclass
class Choice:
    transport: TransportBackend
    experts: ExpertsBackend
    spec: ExpertSpec
    """The experts as this back end runs them."""
    format: Format
    layout: Layout
    ranks: int
    spare: TransportBackend | None = None
    """Under `auto`, what replaces `transport` if that fails its check. It takes any wire."""

    def wire(self, config: EngineConfig, experts: ExpertSpec, top_k: int, slots: int) -> TransportSpec:
        capacity, small_steps = config.round_tokens, 0
        if self.transport is DEEPEP_BY_STEP:
            small_steps = min(capacity, TRANSPORTS["deepep_low_latency"].round_tokens or capacity)
        elif self.layout is Layout.EXPERT_MAJOR and not config.all2all_max_tokens:
            fitting = BATCH_BYTES // (self.ranks * slots * experts.hidden * experts.dtype.itemsize)
            capacity = min(capacity, self.transport.round_tokens or max(fitting // 64, 1) * 64)
        shape = (experts.hidden, top_k, slots, capacity, experts.dtype)
        return TransportSpec(*shape, self.format, self.layout, small_steps, DEADLINE_SHARE * config.step_timeout)

    def connect(self, wire: TransportSpec, group: Group) -> Transport:
        """Collective. A transport that rests on an optional library must first pass a round trip."""
        alone = self.transport is LOCAL
        transport: Transport = Local(Wire(wire, group.device)) if alone else self.transport.load()(wire, group)
        try:
            if self.transport.package:
                probe(self.transport.name, transport, wire, group)
        except MorayError as error:  # which all ranks raise together
            if self.spare is None:
                raise MorayError(f"{error}. Choose another --all2all-backend or --dispatch-format") from None
            logger.warning("%s. Using %s instead", error, self.spare.name)
            self.transport, self.spare = self.spare, None
            return self.connect(wire, group)
        at_home = self.spec.weight_on_input and wire.top_k == 1 and (self.spec.deterministic or not alone)
        return WeightedAtHome(transport) if at_home else transport

    def buffer_bytes(self, wire: TransportSpec, ranks: int) -> int:
        """An estimate of a rank's memory for the transport and for the largest batch, in and out."""
        row, name = wire.hidden * wire.dtype.itemsize, self.transport.name
        grouped = ranks * wire.slots * (wire.capacity if wire.layout is Layout.EXPERT_MAJOR else wire.small_steps)
        held = 0
        if "deepep_low_latency" in name:
            held += 4 * grouped
        if "deepep_high_throughput" in name:
            held += 4096 * (min(ranks, 8) + ranks // 8)  # its queues: about that many rows for each peer and node
        held += {"pplx": 3 * grouped, "nvshmem": wire.capacity * (ranks + wire.top_k)}.get(name, 0)
        return 0 if self.transport is LOCAL else row * (held + 2 * max(grouped, ranks * wire.capacity))

    def rehearsal(self, wire: TransportSpec, ranks: int) -> Transport:
        """A stand-in for the warm-up, which needs no other rank."""
        return Rehearsal(wire, ranks, self.ranks)

    def graph_rows(self, wire: TransportSpec, rows: int) -> int:
        """The most rows, up to `rows`, of a step that a CUDA graph can capture."""
        if not self.experts.capturable(self.ranks):
            return 0
        return rows if self.transport.capturable(self.ranks) else min(rows, wire.small_steps)


def choose(
    config: EngineConfig, spec: ExpertSpec, top_k: int, capability: int | None = None, declared: Format = Format.PLAIN
) -> Choice:
    """The back ends for a settled config.

    `capability` is None where the ranks' GPU is not in sight. `declared` is the checkpoint's format of activations.
    """
    replace(spec, deterministic=config.deterministic).check()
    case = _Case(config, spec, top_k, capability)
    experts = EXPERTS.get(config.moe_backend) or case.best_experts(declared)
    if obstacles := case.against_experts(experts):
        others = [name for name, other in EXPERTS.items() if not case.against_experts(other)]
        raise MorayError(
            f"--moe-backend {experts.name} cannot run: {'; '.join(obstacles)}. These can: {', '.join(others)}"
        )
    transport = case.best_transport(experts)
    if obstacles := case.against_pair(transport, experts):
        pairs = [
            f"{one.name} with {other.name}"
            for other in EXPERTS.values()
            for one in TRANSPORTS.values()
            if not case.against_experts(other) and not case.against_pair(one, other)
        ]
        raise MorayError(
            f"--all2all-backend {transport.name} cannot run: {'; '.join(obstacles)}. "
            + (f"These can: {', '.join(pairs)}" if pairs else "Choose another --dispatch-format")
        )
    if config.group_size == 1:
        transport = LOCAL
    format, layout = case.wire_formats(transport, experts)[0], case.layouts(transport, experts)[0]
    spare = TRANSPORTS["alltoall"] if config.all2all_backend == "auto" and transport.package else None
    return Choice(transport, experts, case.as_run_by(experts), format, layout, config.group_size, spare)


@dataclass(frozen=True)
class _Case:
    """A model on a machine. The `against` methods give the reasons why something cannot serve it."""

    config: EngineConfig
    spec: ExpertSpec
    top_k: int
    capability: int | None

    def best_experts(self, declared: Format) -> ExpertsBackend:
        """On Blackwell, where ours are only the portable Triton kernels, FlashInfer's once they have proved right."""
        if self.config.device != "cuda":
            return EXPERTS["torch"]
        for experts in (EXPERTS["flashinfer_trtllm"], EXPERTS["flashinfer_cutedsl"]):
            if self.capability is None or self.against_experts(experts):
                continue
            spec = self.as_run_by(experts)
            rounds_unasked = spec.activations is Format.NVFP4 is not declared
            if rounds_unasked or self.against_pair(self.best_transport(experts), experts):
                continue
            if not (failure := experts.fails(spec, torch.device("cuda"))):
                return experts
            logger.warning("%s did not pass its start-up check, so moray is used instead: %s", experts.name, failure)
        return EXPERTS["moray"]

    def best_transport(self, experts: ExpertsBackend) -> TransportBackend:
        """The one named, or the first that fits; if none does, the last."""
        config = self.config
        if config.all2all_backend != "auto":
            return TRANSPORTS[config.all2all_backend]
        token_major = Layout.TOKEN_MAJOR in experts.layouts and not config.deterministic
        names = ["deepep_high_throughput" if token_major else "deepep_low_latency", "pplx"]
        # With no more ranks than choices, most tokens visit most ranks, and counting them first gains nothing.
        names += ["naive", "alltoall"] if config.group_size <= self.top_k else ["alltoall"]
        candidates = [DEEPEP_BY_STEP, *(TRANSPORTS[name] for name in names)]
        return next((one for one in candidates if not self.against_pair(one, experts)), candidates[-1])

    def as_run_by(self, experts: ExpertsBackend) -> ExpertSpec:
        """Blackwell's kernels have their own meaning of FP8 activations, and of what an NVFP4 checkpoint declares."""
        weights, activations = self.spec.weights, self.spec.activations
        if activations in FP8 and (weights, Format.MXFP8) in (experts.formats or ()):
            activations = Format.MXFP8
        elif self.config.moe_activations == "auto" and (weights, Format.NVFP4) in (experts.formats or ()):
            activations = Format.NVFP4
        return replace(self.spec, activations=activations, deterministic=self.config.deterministic)

    def layouts(self, transport: TransportBackend, experts: ExpertsBackend) -> list[Layout]:
        """Best first. Token-major sums are made on each rank, so their bits depend on the placement."""
        unplaced = self.config.deterministic and transport is not LOCAL
        offered = [Layout.EXPERT_MAJOR] if unplaced else transport.layouts
        return [layout for layout in offered if layout in experts.layouts]

    def wire_formats(self, transport: TransportBackend, experts: ExpertsBackend) -> list[Format]:
        """Best first. `auto` quantises early only to the format that the experts would round to anyway."""
        own, flag = self.as_run_by(experts).activations, self.config.dispatch_format
        early: list[Format] = [own] if own in (Format.FP8_ROW, Format.FP8_GROUP, Format.MXFP8) else []
        if flag == "auto":
            wanted = [*(early if self.config.group_size > 1 else []), Format.PLAIN]
        else:
            early += [own] * self.spec.static_scales  # which the experts round again, each under its own scale
            wanted = [*(early if flag == "fp8" and own in FP8 else []), DISPATCH_FORMATS[flag]]
        carried = [Format.PLAIN] if self.config.deterministic and transport.own_quantiser else transport.formats
        return [format for format in wanted if format in carried]

    def against_experts(self, experts: ExpertsBackend) -> list[str]:
        found = experts.obstacles(self.config.device, self.config.group_size, self.capability)
        spec = self.as_run_by(experts)
        if experts.formats and (spec.weights, spec.activations) not in experts.formats:
            known = ", ".join(f"{weights} with {activations}" for weights, activations in experts.formats)
            found.append(f"it takes weights with activations as {known}, not {spec.weights} with {spec.activations}")
        if experts.plain_swiglu and (spec.bias or spec.clamp is not None):
            found.append("it has no biases and no clamp, and this model's experts do")
        if experts.formats and spec.weight_on_input:
            found.append("it cannot apply the router's weight to an expert's input")
        if spec.deterministic and not experts.deterministic_on(self.config.device):
            found.append("its bits depend on the batch, which --deterministic rules out")
        return found

    def against_pair(self, transport: TransportBackend, experts: ExpertsBackend) -> list[str]:
        config, layouts = self.config, self.layouts(transport, experts)
        found = transport.obstacles(config.device, config.group_size, self.capability)
        found += transport.limits(self.spec.hidden, self.top_k)
        if config.enable_dbo and not transport.overlaps:
            found.append("it carries one batch at a time, and --enable-dbo needs two")
        if config.deterministic and not transport.deterministic:
            cause = "sums on each rank" if Layout.TOKEN_MAJOR in transport.layouts else "promises no order of summation"
            found.append(f"it {cause}, which --deterministic rules out")
        elif len(layouts) < (2 if transport is DEEPEP_BY_STEP else 1):
            found.append(f"it delivers {transport.layouts[0]} batches, and {experts.name} takes {experts.layouts[0]}")
        elif (
            self.spec.weight_on_input
            and self.top_k > 1
            and (layouts[0] is Layout.EXPERT_MAJOR or transport is DEEPEP_BY_STEP)
        ):
            found.append("it can apply the router's weight to an expert's input only when a token has one expert")
        if not (formats := self.wire_formats(transport, experts)):
            mode = " under --deterministic" if config.deterministic and transport.own_quantiser else ""
            return [*found, f"it does not carry --dispatch-format {config.dispatch_format}{mode}"]
        try:
            check_width(formats[0], self.spec.hidden)
        except MorayError as error:
            found.append(str(error))
        on_a_rank = self.capability is not None and config.group_size > 1
        if not found and on_a_rank and formats[0] is Format.NVFP4 and (reason := transport.lacks(formats[0])):
            found.append(reason)
        return found
