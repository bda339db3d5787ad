"""What an expert group's ranks run on: each node's GPUs, network and libraries, and which rank is where."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from moray.config.engine import EngineConfig


class Gpu(NamedTuple):
    name: str
    capability: int
    """10 * major + minor."""
    peers: frozenset[int]
    """The node's other GPUs whose memory it can address."""


class Nic(NamedTuple):
    name: str
    driver: str
    active: bool
    device: str
    """Its verbs device, as a path under /dev."""
    access: str
    """`open`, `denied` or `missing`."""


@dataclass(frozen=True)
class NodeFacts:
    gpus: tuple[Gpu, ...]
    """Those that torch can use."""
    gpu_devices: int
    """Those under /dev, whether or not torch can use them."""
    driver: str | None
    torch_cuda: str | None
    """The CUDA version that torch was built for."""
    tools: dict[str, str | None]
    """The paths of nvcc, g++ and Python.h."""
    modules: frozenset[str]
    """The optional libraries that are installed, by the name that imports them."""
    versions: dict[str, str]
    """Of Python, and of the installed distributions that matter to Moray."""
    nics: tuple[Nic, ...]
    gpudirect_rdma: bool
    """A NIC can read and write GPU memory, through nvidia-peermem or dma-buf."""
    peer_mapping_override: bool
    """The driver lets a GPU ring a NIC's doorbell, as IBGDA does."""
    shm: int
    memlock: int | None
    """None without a limit."""


class RankHardware(NamedTuple):
    node_id: str
    address: str
    card: int | None
    """Its index among the node's GPUs. None for a rank on CPUs."""
    facts: NodeFacts

    @property
    def gpu(self) -> Gpu | None:
        """None also when torch cannot use the card that the rank was given."""
        if self.card is None or self.card >= len(self.facts.gpus):
            return None
        return self.facts.gpus[self.card]


@dataclass(frozen=True)
class GroupHardware:
    ranks: tuple[RankHardware, ...]
    """In rank order."""
    failed: Mapping[str, str] = field(default_factory=dict)
    """The back ends and libraries that have failed their start-up check on these ranks, and how."""

    @staticmethod
    def on_nodes_like(facts: NodeFacts, config: EngineConfig) -> "GroupHardware":
        """One group of a settled config, which fills as many such nodes as it needs, one after another."""
        if config.device != "cuda":
            return GroupHardware((RankHardware("0", "node 0", None, facts),) * config.group_size)
        ranks = []
        for rank in range(config.group_size):
            node, card = divmod(rank // config.ranks_per_gpu, max(len(facts.gpus), 1))
            ranks.append(RankHardware(f"node {node}", f"node {node}", card, facts))
        return GroupHardware(tuple(ranks))

    def resized(self, config: EngineConfig) -> "GroupHardware":
        """A guess at a group of another size: new ranks fill the last rank's node, and then further nodes like it."""
        last, size = self.ranks[-1], config.group_size
        if last.card is None:
            enough = self.ranks + (last,) * size
            return replace(self, ranks=enough[:size])
        cards = [card for card in range(len(last.facts.gpus)) for _ in range(config.ranks_per_gpu)]
        taken = [rank.card or 0 for rank in self.ranks if rank.node_id == last.node_id]
        added = [last._replace(card=card) for card in (Counter(cards) - Counter(taken)).elements()]
        added += GroupHardware.on_nodes_like(last.facts, config).ranks
        return replace(self, ranks=(*self.ranks, *added)[:size])

    @property
    def device(self) -> str:
        return "cpu" if self.ranks[0].card is None else "cuda"

    @property
    def nodes(self) -> list[RankHardware]:
        """One rank of each."""
        return list({rank.node_id: rank for rank in self.ranks}.values())

    @property
    def ranks_per_node(self) -> list[int]:
        return list(Counter(rank.node_id for rank in self.ranks).values())

    @property
    def capabilities(self) -> set[int]:
        return {rank.gpu.capability for rank in self.ranks if rank.gpu}

    def cards(self, node_id: str) -> set[int]:
        """Those of that node that the group uses."""
        return {rank.card for rank in self.ranks if rank.node_id == node_id and rank.card is not None}

    def where(self, nodes: list[RankHardware]) -> str:
        """The end of a sentence about these nodes, such as ` on 10.0.0.2`. Nothing if they are all the group has."""
        if len(nodes) == len(self.nodes):
            return ""
        return " on " + ", ".join(node.address for node in nodes)
