"""A rank's share of the model: its weights, and the back ends and the placement for which it holds them."""

from dataclasses import replace

import torch

from moray.comm.tensor_parallel import SingleRank
from moray.engine.experts.donation import AskPeers, take_from_peers
from moray.engine.experts.reassign import reassign_experts, routed_placement
from moray.engine.progress import Progress
from moray.engine.runner.runner import Runner
from moray.engine.setup.kv_cache import make_attention, make_states
from moray.engine.setup.preflight import ResolvedConfig, preflight
from moray.engine.setup.warmup import compile_ahead, warm_up
from moray.engine.speculation.drafting import Drafting
from moray.kernels.hopper import is_hopper
from moray.messages.groups import RankAssignment
from moray.models.decoder import Decoder
from moray.models.loader.build import Shard, load_decoder
from moray.models.registry import StoredModel
from moray.moe.backends import for_present_ranks
from moray.moe.layer import MoeLayer
from moray.moe.transports.base import TransportSpec


class RankModel:
    """Nothing here is collective."""

    def __init__(
        self,
        assignment: RankAssignment,
        stored: StoredModel,
        device: torch.device,
        progress: Progress,
        peers: AskPeers | None,
        inherited: tuple[Decoder, Drafting | None] | None,
    ) -> None:
        """Its experts come from `peers` as far as those give them. With `inherited` weights, it reads none."""
        self._device, self._progress = device, progress
        self.experts_from_peers = 0
        progress.begin("fetching")
        self._resolve(assignment, stored, check=assignment.checks)
        if is_hopper(device):
            compile_ahead(self.resolved)
        self.shard = _shard(self.resolved, assignment, device)
        progress.begin("loading")
        if inherited:
            self.decoder, self.drafting = inherited
            self.shard = replace(self.shard, placement=routed_placement(self.moe_layers, *self.shape))
        else:
            self._load(peers)
        self.slot_bytes = sum(part.nbytes for moe in self.moe_layers for part in moe.experts.record(0))

    @property
    def moe_layers(self) -> list[MoeLayer]:
        return self.decoder.moe_layers + (self.drafting.moe_layers if self.drafting else [])

    @property
    def shape(self) -> tuple[int, int]:
        """The group's ranks, and the slots of each."""
        _, ranks, slots = self.shard.placement.shape
        return ranks, slots

    @property
    def wire(self) -> TransportSpec:
        return self.resolved.wire(self.shard.placement.shape[2])

    def take(self, assignment: RankAssignment) -> None:
        """Load the experts that the new assignment adds, and its transport's library."""
        self._resolve(assignment, self.resolved.model, check=False)
        old, self.shard = self.shard, _shard(self.resolved, assignment, self._device)
        self._reassign(old)
        self.resolved.backends.transport.load()  # an import may take longer than a collective waits

    def warm_up(self) -> int:
        """Runs each kernel once, over a dummy transport. Returns the bytes of scratch memory that a step needs."""
        self._progress.begin("compiling")
        config, backends, wire = self._config, self.resolved.backends, self.wire
        attention = make_attention(self.resolved, self._device, 1)
        transport, tp_group = backends.dummy_transport(wire, config.group_size), SingleRank(config.tensor_parallel_size)
        states = make_states(self.resolved, self._device, 1)
        runner = Runner(self.decoder, attention, transport, tp_group, config.sequences, states)
        scratch = warm_up(runner, backends, wire, config)
        return scratch + (self.drafting.warm_up(self.resolved, runner, wire) if self.drafting else 0)

    def warm_up_loading(self) -> None:
        """Overwrites a slot, to load the kernels that pack an expert."""
        weights = self.resolved.weights
        self.moe_layers[0].experts.load({0: weights.expert(0, 0)})
        weights.source.release()

    def summary(self) -> dict[str, object]:
        """Its back ends and formats, for /moray/status."""
        backends, experts = self.resolved.backends, self.shard.experts
        return {
            "transport": backends.transport.name,
            "dispatch_format": str(self.wire.format),
            "experts": backends.experts.name,
            "expert_kernels": backends.expert_kernels(self.shard.placement.shape[2]),
            "attention": self.resolved.attention_backend,
            "passed_over": self._passed_over,
            "weight_format": str(experts.weights),
            "activation_format": str(experts.activations),
        }

    def _resolve(self, assignment: RankAssignment, stored: StoredModel, *, check: bool) -> None:
        config = self._config = assignment.config
        resolved = preflight(config, assignment.backends, stored, check=check)
        backends, unfit = for_present_ranks(resolved.backends, config, assignment.hardware, short=assignment.short)
        self.resolved = replace(resolved, backends=backends)
        self._passed_over = {**assignment.backends.passed_over, **unfit}

    def _load(self, peers: AskPeers | None) -> None:
        resolved, shard = self.resolved, self.shard
        if peers:  # its slots begin empty
            shard = replace(shard, placement=shard.placement.copy())
            shard.placement[:, shard.rank] = -1
        self.decoder = load_decoder(resolved.weights, shard, self._progress.advance)
        self.drafting = None
        if resolved.config.speculative_config.method:
            self.drafting = Drafting(resolved, self.decoder, shard)
            self.decoder = self.drafting.target
        if peers:
            filled = take_from_peers(self.moe_layers, self.shard.placement, shard.rank, peers, self._progress.advance)
            self.experts_from_peers = int((filled[:, shard.rank] >= 0).sum())
            self._reassign(replace(shard, placement=filled))

    def _reassign(self, old: Shard) -> None:
        reassign_experts(self.decoder, self.resolved.weights, old, self.shard, self._progress)
        if self.drafting:
            self.drafting.reassign(self.resolved, old, self.shard, self._progress)


def _shard(resolved: ResolvedConfig, assignment: RankAssignment, device: torch.device) -> Shard:
    config, table = assignment.config, resolved.placement(assignment.placement)
    make = resolved.backends.experts.load()
    return Shard(
        table, assignment.rank, device, resolved.experts, make, config.tensor_parallel_size, config.deterministic
    )
