"""Steps that are described before the host knows where their sequences stand.

A sequence's rows then lie further on by as many positions as the step before has accepted drafts. The host gives each
word that depends on this a value for every such number, and the device takes the right one.
"""

from typing import NamedTuple, Protocol, runtime_checkable

from moray.attention.cache import AttentionMetadata, Ints

SHORT_ROWS = 24
"""A mixed graph of up to so many rows holds a few sequences' drafts. Kernels that go a row at a time are quicker."""


class Shifts(NamedTuple):
    indices: Ints  # of words
    rows: Ints  # for each, a row of the step whose sequence it depends on
    values: Ints  # [words, accepted drafts]


@runtime_checkable
class ShiftingBackend(Protocol):
    """An `AttentionBackend` whose kernels take positions from the description alone."""

    def shifts(self, metadata: AttentionMetadata, words: Ints, moves: Ints, *, graph: bool) -> Shifts:
        """For the description that it made last. `moves` is `[rows, accepted drafts]`: how far each row goes."""


def is_short(metadata: AttentionMetadata) -> bool:
    return bool(metadata.room) and metadata.kind[0] <= SHORT_ROWS
