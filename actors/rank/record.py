"""What a rank remembers of its dealings with the controller, so that the controller's successor can adopt it."""

from dataclasses import dataclass
from typing import NamedTuple

from moray.actors.rank.process import RankLocation
from moray.messages.groups import RankAssignment, RankInventory
from moray.messages.hardware import RankHardware
from moray.messages.status import RankInfo


class Membership(NamedTuple):
    """A rank's place in one generation of its expert group."""

    rank: int
    """Among all ranks of the deployment."""
    generation: int
    generation_name: str
    group_size: int
    """With all the ranks that the group was meant to have."""


@dataclass
class RankRecord:
    where: RankLocation
    hardware: RankHardware | None = None
    inventory: RankInventory | None = None
    membership: Membership | None = None
    assignment: RankAssignment | None = None
    """This and `membership` are those of its last call to join."""
    info: RankInfo | None = None
    """From the last time that it did join."""
    serving: bool = False
    profiling: bool = False
    latest_generation: int = -1
    """That any call has named."""
