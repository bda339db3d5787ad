"""What the controller and a rank say to each other when a group is formed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moray.config.engine import EngineConfig
from moray.messages.hardware import GroupHardware
from moray.messages.pin import ModelPin


class BackendNames(NamedTuple):
    """The back ends of an expert group. They are chosen once, for all its ranks."""

    transport: str
    experts: str
    attention: str
    hopper: bool
    """Every GPU of the group is a Hopper."""
    reformable: bool
    """A process can leave the transport after a peer's loss, and open it again."""
    checks: tuple[str, ...] = ()
    """The libraries and kernels that each rank tries alone, before it loads any weight."""
    passed_over: Mapping[str, str] = {}
    """What `auto` would rather have taken, and why it could not."""
    opens_early: bool = False
    """Ranks that start together open the transport before they load any weight."""


@dataclass(frozen=True)
class RankAssignment:
    """A rank's place in its group and on its machine."""

    config: EngineConfig
    """Settled, and for a group of the size that the rank is to be in."""
    rank: int
    """Within the group."""
    backends: BackendNames
    placement: NDArray[np.int64] | None = None
    """None stands for the even split."""
    node_ranks: int = 1
    """How many ranks, of any group, share this machine's cores and memory."""
    checks: bool = False
    """Nobody has looked at all of the checkpoint's tensors yet."""
    committed: bool = False
    """Requests as long as the config's `max_model_len` have been admitted already."""
    pin: ModelPin | None = None
    """For a rank's first group: it may later read experts that only others have loaded so far."""
    short: bool = False
    """The group lacks some of its ranks."""
    lent_bytes: int = 0
    """What the KV cache is to give up for the experts of those ranks."""
    hardware: GroupHardware | None = None
    """Of the group's ranks, where they may no longer be those for which the back ends were chosen."""


class ExpertPiece(NamedTuple):
    """Some bytes of an expert's record, which a new rank asks of one that serves."""

    layer: int
    expert: int
    shapes: tuple[tuple[int, ...], ...]
    """Of the record's parts. They differ between kernels that pack an expert differently."""
    start: int
    stop: int


class RankInventory(NamedTuple):
    """What a rank has loaded, and its room for more."""

    placement: NDArray[np.int64]
    rank: int
    slot_bytes: int
    """Of one slot in every layer."""
    free_bytes: int
    """Beside its whole KV cache. Negative while that has lent some of its room."""
    lendable_bytes: int = 0
    """The most that the KV cache can give up."""
    experts_from_peers: int = 0
    """Those that it did not read from the checkpoint when it loaded, counted over all layers."""
    pin: ModelPin | None = None
    """With the checksums of what it has read, when it has just loaded."""

    @property
    def experts(self) -> NDArray[np.int64]:
        """`[layers, slots]`"""
        return self.placement[:, self.rank]

    def shortfall(self, slots: int) -> int:
        """The bytes that the KV cache would have to give up for so many slots.

        Slots are changed a layer at a time, and meanwhile that layer's old ones exist too.
        """
        layers, _, own = self.placement.shape
        peak_added_slots = slots - own + (own / layers if slots > own else 0)
        return max(int(peak_added_slots * self.slot_bytes) - self.free_bytes, 0)


@dataclass(frozen=True)
class GroupLayout:
    """What an expert group is when it has all its ranks."""

    size: int
    placement: NDArray[np.int64] | None = None
    """Known once a rank has loaded."""
    backends: BackendNames | None = None
    """Known once its ranks have checked them."""
