"""What the controller and a rank say to each other when a group is formed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moray.config.engine import EngineConfig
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


class RankInventory(NamedTuple):
    """What a rank has loaded, and its room for more."""

    placement: NDArray[np.int64]
    rank: int
    slot_bytes: int
    """Of one slot in every layer."""
    free_bytes: int
    pin: ModelPin | None = None
    """With the checksums of what it has read, when it has just loaded."""

    @property
    def experts(self) -> NDArray[np.int64]:
        """`[layers, slots]`"""
        return self.placement[:, self.rank]

    def has_room(self, slots: int) -> bool:
        """Slots are added a layer at a time, and meanwhile that layer's old ones exist too."""
        layers, _, own = self.placement.shape
        if slots <= own:
            return True
        peak_added_slots = slots - own + own / layers
        return bool(peak_added_slots * self.slot_bytes <= self.free_bytes)


@dataclass(frozen=True)
class GroupLayout:
    """What an expert group is when it has all its ranks."""

    size: int
    placement: NDArray[np.int64] | None = None
    """Known once a rank has loaded."""
    backends: BackendNames | None = None
    """Known once its ranks have checked them."""
