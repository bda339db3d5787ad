"""The steps that have been scheduled, and are not yet known to have run with all ranks of the group."""

from moray.engine.sampling.sampler import Samples
from moray.scheduler.sequence import Chunk


class InFlight:
    """A step that ran after a peer was lost may have written garbage to the KV cache, so it must be run again.

    A step is confirmed when its tokens, or those of a later step, reach the host and the transport reports no fault.
    """

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        """Of every unconfirmed step, oldest first."""
        self.samples: Samples | None = None
        """The tokens that are on their way to the host."""
        self._sampled_chunks = 0  # how many of the chunks those tokens will confirm

    def add(self, chunks: list[Chunk]) -> None:
        self.chunks += chunks

    def correct(self, chunks: list[Chunk]) -> None:
        """Those of the newest step, once it is known where they lie."""
        self.chunks[len(self.chunks) - len(chunks) :] = chunks

    def expect(self, samples: Samples) -> None:
        """The tokens of the newest step."""
        self.samples, self._sampled_chunks = samples, len(self.chunks)

    def confirm_sampled(self) -> None:
        del self.chunks[: self._sampled_chunks]
        self.samples = None

    def confirm_all(self) -> None:
        self.chunks.clear()
