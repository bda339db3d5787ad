"""How rows reach the ranks that hold their experts, and how the results return."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol

import torch
from torch import Tensor

from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, Routes
from moray.quant.tensor import Format


class BatchLayout(StrEnum):
    TOKEN_MAJOR = "token-major"
    EXPERT_MAJOR = "expert-major"


@dataclass(frozen=True)
class TransportSpec:
    hidden: int
    top_k: int
    slots: int
    """On each rank."""
    capacity: int
    """The most rows that a rank sends in one round."""
    dtype: torch.dtype
    format: Format = Format.PLAIN
    """Of tokens on their way to the experts. Results return in `dtype`."""
    layout: BatchLayout = BatchLayout.TOKEN_MAJOR
    small_steps: int = 0
    """Steps with at most this many rows on every rank take a second, expert-major transport."""
    timeout: float = 60
    """Seconds that a kernel waits for a peer, where that can be set."""
    peak_capacity: int = 0
    """A rank may send this many rows in a round, as long as all together send no more than `capacity` each."""
    micro_batches: bool = True
    """Without them, no other work runs while results travel."""
    streams_wait: bool = False
    """It is opened in a pause, which another loss must be able to cut short."""

    @property
    def most_sent(self) -> int:
        return max(self.capacity, self.peak_capacity)

    def expert_major_rows(self, ranks: int) -> int:
        """In a batch that has room for every rank's tokens in every slot; 0 if no step takes that layout."""
        tokens = self.capacity if self.layout is BatchLayout.EXPERT_MAJOR else self.small_steps
        return ranks * self.slots * tokens


class Transport(Protocol):
    """Opened as `cls(spec, group)`, once for all layers. Every rank makes every call, with or without rows.

    `dispatch` and `combine` send, and return the function that receives, so that other work can run in between.
    A dispatch is combined before the next begins, unless the table says that the transport `overlaps`. Then two may
    be open, in the same order on all ranks.
    """

    reserved_bytes: int = 0
    """Device memory that it holds outside torch's allocator."""

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[Batch, Any]]:
        """Yields the rows for this rank's experts, and the handle that `combine` needs.

        `scale` is the layer's float32 scale for per-tensor FP8 or NVFP4, the same on all ranks.
        """

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        """Yields `[tokens, hidden]`: for each token sent, the weighted sum over all its experts."""

    def before_replay(self) -> None:
        """Collective. A graph that holds its calls is about to be replayed."""
        return

    def check(self) -> None:
        """Raise if work that the device has finished went without a peer. It never waits."""
        return

    def abort(self) -> None:
        """From any thread, by `Group.abort`: free a device that waits for a peer, and have `check` raise.

        Only a transport that the table says `reopens` can.
        """
        return

    def close(self) -> None:
        """Give its memory back. Its ranks have all left the group or are lost, so none writes there any more."""
        return


def padded(x: Tensor, width: int, rows: int = 0, value: int = 0) -> Tensor:
    """Contiguous, this wide, and with at least this many rows."""
    extra = (0, width - x.shape[1], 0, max(rows - len(x), 0))
    if not any(extra):
        return x.contiguous()
    if x.dtype == torch.float8_e4m3fn:
        return torch.nn.functional.pad(x.view(torch.uint8), extra).view(x.dtype)
    return torch.nn.functional.pad(x, extra, value=value)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
