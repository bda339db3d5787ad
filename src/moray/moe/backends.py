"""The choice of a transport, a wire format and a kind of experts for an expert group."""

from dataclasses import dataclass, replace

from moray.comm.group import Group
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.messages.hardware import GroupHardware
from moray.moe.entries import AutoContext, ExpertsBackend, MoeBackend, TransportBackend
from moray.moe.experts.base import ExpertSpec
from moray.moe.table import ALL_TRANSPORTS, AUTO_TRANSPORTS, DISPATCH_FORMATS, EXPERTS, LAST_RESORT, LOCAL, TRANSPORTS
from moray.moe.transports.base import BatchLayout, Transport, TransportSpec
from moray.moe.transports.dummy import DummyTransport
from moray.moe.transports.probe import probe
from moray.moe.transports.weighted import WeightedBySender
from moray.quant.tensor import FP8, Format, check_width

NEVER_RUN = "it has never run on real hardware, so it is used only when it is named"
BATCH_BYTES = 1 << 30
"""An expert-major batch has room for every token in every slot, so by default its rounds are cut to fit this."""
DEADLINE_SHARE = 0.8  # of the step's, so that a kernel can name the silent rank before the step times out


@dataclass(frozen=True)
class MoeChoice:
    transport: TransportBackend
    experts: ExpertsBackend
    spec: ExpertSpec
    """The experts as this back end runs them."""
    format: Format
    layout: BatchLayout
    ranks: int

    def wire(self, config: EngineConfig, experts: ExpertSpec, top_k: int, slots: int) -> TransportSpec:
        """The shape of what the transport carries."""
        capacity = min(config.round_tokens, self.transport.max_round_tokens or config.round_tokens)
        expert_major = self.layout is BatchLayout.EXPERT_MAJOR
        if expert_major and not config.all2all_max_tokens:
            fitting = BATCH_BYTES // (self.ranks * slots * experts.hidden * experts.dtype.itemsize)
            sizes = self.transport.round_tokens or range(64, capacity + 64, 64)
            capacity = min(capacity, max((size for size in sizes if size <= fitting), default=sizes[0]))
        wire = TransportSpec(
            hidden=experts.hidden,
            top_k=top_k,
            slots=slots,
            capacity=capacity,
            dtype=experts.dtype,
            format=self.format,
            layout=self.layout,
            small_steps=0 if expert_major else min(capacity, self.transport.small_steps),
            timeout=DEADLINE_SHARE * config.step_timeout,
            micro_batches=config.enable_dbo,
        )
        if config.all2all_max_tokens:
            return wire
        return replace(wire, peak_capacity=min(self.transport.peak_rows(wire, self.ranks), config.token_budget))

    def connect(self, wire: TransportSpec, group: Group, *, abortable: bool = True) -> Transport:
        """Collective. A transport that rests on an optional library must first pass a round trip.

        One that is to outlast this group is not `abortable` with it.
        """
        if reason := self.transport.lacks(wire.format):
            raise MorayError(reason)
        if group.device.type == "cuda" and not self.transport.single_rank:
            group.use_nccl()
        transport: Transport = self.transport.load()(wire, group)
        if abortable:
            group.on_abort(transport.abort)
        if self.transport.library:
            probe(transport, wire, group)
        # A single rank's experts apply the weight themselves, unless they must round just as a larger group's do.
        sender_applies_weight = self.spec.deterministic or not self.transport.single_rank
        if self.spec.weight_on_input and wire.top_k == 1 and sender_applies_weight:
            return WeightedBySender(transport)
        return transport

    def buffer_bytes(self, wire: TransportSpec, ranks: int) -> int:
        """An estimate of a rank's memory for the transport's own buffers."""
        return self.transport.buffer_rows(wire, ranks) * wire.hidden * wire.dtype.itemsize

    def expert_kernels(self, slots: int) -> str:
        """The kernels that really run: `moray` is two sets of them."""
        if self.experts.name != "moray":
            return self.experts.name
        return "hopper" if self.spec.takes_hopper_kernels(slots) else "triton"

    def dummy_transport(self, wire: TransportSpec, ranks: int) -> Transport:
        """A stand-in for the warm-up, which needs no other rank."""
        return DummyTransport(wire, ranks, self.ranks)

    def graph_rows(self, wire: TransportSpec, rows: int) -> int:
        """The most rows, up to `rows`, of a step whose all2alls go inside its CUDA graph."""
        if not self.experts.capturable(self.ranks):
            return 0
        if not self.transport.capturable(self.ranks):
            return min(rows, wire.small_steps)
        return min(rows, self.transport.worst_case_rows(wire, self.ranks)) if self.transport.waits else rows


def choose(
    config: EngineConfig, spec: ExpertSpec, top_k: int, hardware: GroupHardware
) -> tuple[MoeChoice, dict[str, str]]:
    """The back ends for a settled config on these ranks, and those that `auto` passed over, with its reasons."""
    replace(spec, deterministic=config.deterministic).check()
    # The two sets of `moray` kernels pack an expert differently, so ranks that swap experts must run the same set.
    rules = _Rules(config, replace(spec, hopper=hardware.capabilities == {90}), top_k)
    passed_over: dict[str, str] = {}

    def against_experts(experts: ExpertsBackend) -> list[str]:
        return experts.obstacles(hardware) + rules.against_experts(experts)

    def against_pair(transport: TransportBackend, experts: ExpertsBackend) -> list[str]:
        found = transport.obstacles(hardware) + rules.against_pair(transport, experts)
        if not found and config.exchanges_tokens:
            format = rules.wire_formats(transport, experts)[0]
            if reason := transport.format_obstacle(format, hardware.capabilities):
                found.append(reason)
        return found

    def auto_takes(backend: MoeBackend, obstacles: list[str]) -> bool:
        if obstacles or not backend.has_run:
            passed_over[backend.name] = "; ".join(obstacles) or NEVER_RUN
        return backend.name not in passed_over

    if config.moe_backend != "auto":
        experts = EXPERTS[config.moe_backend]
    else:
        # FlashInfer's Blackwell kernels are worth a mention only where they could run.
        blackwell = [EXPERTS["flashinfer_trtllm"], EXPERTS["flashinfer_cutedsl"]]
        ours = [EXPERTS["moray"], EXPERTS["torch"]] if config.device == "cuda" else [EXPERTS["torch"]]
        kinds = [kind for kind in blackwell if not against_experts(kind)] + ours
        experts = next((kind for kind in kinds if auto_takes(kind, against_experts(kind))), ours[0])
    if obstacles := against_experts(experts):
        others = [name for name, other in EXPERTS.items() if not against_experts(other)]
        remedy = f". These can: {', '.join(others)}" if others else ""
        raise MorayError(f"--moe-backend {experts.name} cannot run: {'; '.join(obstacles)}{remedy}")

    if config.all2all_backend != "auto":
        transport = TRANSPORTS[config.all2all_backend]
    else:
        candidates = rules.transports_for_auto(experts)
        transport = next((one for one in candidates if auto_takes(one, against_pair(one, experts))), candidates[-1])
    if obstacles := against_pair(transport, experts):
        pairs = [
            f"{one.name} with {other.name}"
            for other in EXPERTS.values()
            for one in TRANSPORTS.values()
            if not against_experts(other) and not against_pair(one, other)
        ]
        raise MorayError(
            f"--all2all-backend {transport.name} cannot run: {'; '.join(obstacles)}. "
            + (f"These can: {', '.join(pairs)}" if pairs else "Choose another --dispatch-format")
        )
    return rules.choice(transport, experts), passed_over


def resolve(config: EngineConfig, spec: ExpertSpec, top_k: int, transport: str, experts: str) -> MoeChoice:
    """What `choose` gave, from its names. Between then and now, the group may have lost ranks."""
    return _Rules(config, spec, top_k).choice(ALL_TRANSPORTS[transport], EXPERTS[experts])


def for_present_ranks(
    choice: MoeChoice, config: EngineConfig, hardware: GroupHardware | None, *, short: bool
) -> tuple[MoeChoice, dict[str, str]]:
    """For a group that has lost or replaced ranks since the choice, and why if it cannot use its own transport.

    One that does not reopen is kept for when the group is no longer `short` of ranks.
    """
    own = choice.transport
    obstacles = own.obstacles(hardware) if hardware and own.maps_peers else []
    if short and not own.reopens:
        obstacles = ["the group is short of ranks"]
    if not obstacles:
        return choice, {}
    layout = _layouts(config, LAST_RESORT, choice.experts)[0]
    return replace(choice, transport=LAST_RESORT, layout=layout), {own.name: "; ".join(obstacles)}


def _layouts(config: EngineConfig, transport: TransportBackend, experts: ExpertsBackend) -> list[BatchLayout]:
    """Best first. Token-major sums are made on each rank, so their bits depend on the placement."""
    offered = transport.layouts
    if config.deterministic and not transport.single_rank:
        offered = (BatchLayout.EXPERT_MAJOR,)
    return [layout for layout in offered if layout in experts.layouts]


@dataclass(frozen=True)
class _Rules:
    """What a model and the flags ask of the back ends. The `against` methods give the reasons why one will not do."""

    config: EngineConfig
    spec: ExpertSpec
    top_k: int

    def choice(self, transport: TransportBackend, experts: ExpertsBackend) -> MoeChoice:
        ranks = self.config.group_size
        if not self.config.exchanges_tokens:
            transport = LOCAL
        format = self.wire_formats(transport, experts)[0]
        layout = _layouts(self.config, transport, experts)[0]
        return MoeChoice(transport, experts, self.as_run_by(experts), format, layout, ranks)

    def transports_for_auto(self, experts: ExpertsBackend) -> list[TransportBackend]:
        """Best first."""
        config = self.config
        if config.group_size == 1:
            return [LOCAL]
        token_major = BatchLayout.TOKEN_MAJOR in experts.layouts and not config.deterministic
        graphs = config.device == "cuda" and not config.enforce_eager and experts.capturable(config.group_size)
        context = AutoContext(config.group_size, self.top_k, token_major, graphs)
        return [one for one in AUTO_TRANSPORTS if config.device in one.devices and one.auto_if(context)]

    def as_run_by(self, experts: ExpertsBackend) -> ExpertSpec:
        """Blackwell's kernels have their own meaning of FP8 activations, and of what an NVFP4 checkpoint declares."""
        weights, activations = self.spec.weights, self.spec.activations
        if activations in FP8 and (weights, Format.MXFP8) in (experts.formats or ()):
            activations = Format.MXFP8
        elif self.config.moe_activations == "auto" and (weights, Format.NVFP4) in (experts.formats or ()):
            activations = Format.NVFP4
        return replace(self.spec, activations=activations, deterministic=self.config.deterministic)

    def wire_formats(self, transport: TransportBackend, experts: ExpertsBackend) -> list[Format]:
        """Best first. `auto` quantises early only to the format that the experts would round to anyway."""
        config = self.config
        experts_format = self.as_run_by(experts).activations
        scaled_by_token = experts_format in (Format.FP8_ROW, Format.FP8_GROUP, Format.MXFP8)
        scaled_by_token &= all(scheme.activations is experts_format for _, scheme in self.spec.other_layers)
        if config.dispatch_format == "auto":
            wanted = [Format.PLAIN]
            prefers_experts_format = scaled_by_token and config.exchanges_tokens
        else:
            wanted = [DISPATCH_FORMATS[config.dispatch_format]]
            # With static scales the experts round again, each under its own scale.
            prefers_experts_format = config.dispatch_format == "fp8" and experts_format in FP8
        if prefers_experts_format:
            wanted.insert(0, experts_format)
        carried = [Format.PLAIN] if config.deterministic and transport.own_quantiser else transport.formats
        return [format for format in wanted if format in carried]

    def against_experts(self, experts: ExpertsBackend) -> list[str]:
        spec, found = self.as_run_by(experts), []
        if experts.formats and (spec.weights, spec.activations) not in experts.formats:
            known = ", ".join(f"{weights} with {activations}" for weights, activations in experts.formats)
            found.append(f"it takes weights with activations as {known}, not {spec.weights} with {spec.activations}")
        if experts.formats and spec.other_layers:
            found.append("it takes one format for all layers, and this checkpoint's experts have several")
        if experts.plain_swiglu and (spec.bias or spec.clamp is not None):
            found.append("it has no biases and no clamp, and this model's experts do")
        if experts.formats and spec.weight_on_input:
            found.append("it cannot apply the router's weight to an expert's input")
        if spec.deterministic and not experts.deterministic_on(self.config.device):
            found.append("its bits depend on the batch, which --deterministic rules out")
        return found

    def missing_layout(self, transport: TransportBackend, shared: list[BatchLayout]) -> BatchLayout | None:
        if transport.is_pair and BatchLayout.EXPERT_MAJOR not in shared:
            return BatchLayout.EXPERT_MAJOR
        if transport.needs_both_layouts and BatchLayout.TOKEN_MAJOR not in shared:
            return BatchLayout.TOKEN_MAJOR
        return None if shared else transport.layouts[0]

    def against_pair(self, transport: TransportBackend, experts: ExpertsBackend) -> list[str]:
        config, layouts = self.config, _layouts(self.config, transport, experts)
        found = transport.limits(self.spec.hidden, self.top_k)
        if config.enable_dbo and not transport.overlaps:
            found.append("it carries one batch at a time, and --enable-dbo needs two")
        if config.deterministic and not transport.deterministic:
            token_major = BatchLayout.TOKEN_MAJOR in transport.layouts
            cause = "sums on each rank" if token_major else "promises no order of summation"
            found.append(f"it {cause}, which --deterministic rules out")
        elif missing := self.missing_layout(transport, layouts):
            found.append(f"it delivers {missing} batches, and {experts.name} takes {experts.layouts[0]}")
        elif (
            self.spec.weight_on_input
            and self.top_k > 1
            and (layouts[0] is BatchLayout.EXPERT_MAJOR or transport.is_pair)
        ):
            found.append("it can apply the router's weight to an expert's input only when a token has one expert")
        if not (formats := self.wire_formats(transport, experts)):
            mode = " under --deterministic" if config.deterministic and transport.own_quantiser else ""
            return [*found, f"it does not carry --dispatch-format {config.dispatch_format}{mode}"]
        try:
            check_width(formats[0], self.spec.hidden)
        except MorayError as error:
            found.append(str(error))
        return found
