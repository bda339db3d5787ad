"""A sequence's logprobs, kept as plain numbers."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import overload

from moray.messages.requests import Logprobs


class PackedLogprobs(Sequence[Logprobs]):
    """Like a list of Logprobs that all have equally many alternatives, in a seventh of the memory.

    A list of millions would also stall its process each time that it was unpickled, walked by the collector, or freed.
    """

    __slots__ = ("_numbers", "_width")

    def __init__(self, entries: Iterable[Logprobs] = ()) -> None:
        self._numbers = array("d")  # for each entry: the chosen token's logprob, then pairs of an id and its logprob
        self._width = 1
        self.extend(entries)

    def append(self, entry: Logprobs) -> None:
        width = 1 + 2 * len(entry.top)
        assert width == self._width or not self._numbers
        self._width = width
        self._numbers.append(entry.chosen)
        self._numbers.extend(chain.from_iterable(entry.top))

    def extend(self, entries: Iterable[Logprobs]) -> None:
        if isinstance(entries, PackedLogprobs) and not self._numbers:
            self._numbers, self._width = entries._numbers[:], entries._width
            return
        for entry in entries:
            self.append(entry)

    def truncate(self, length: int) -> None:
        del self._numbers[length * self._width :]

    def rows(self, start: int, stop: int) -> Iterator[tuple[float, list[float], list[float]]]:
        """Quicker than entries. For each: the chosen token's logprob, the likeliest tokens, and their logprobs."""
        width = self._width
        for at in range(start * width, min(stop * width, len(self._numbers)), width):
            row = self._numbers[at : at + width].tolist()
            yield row[0], row[1::2], row[2::2]

    def __len__(self) -> int:
        return len(self._numbers) // self._width

    def __iter__(self) -> Iterator[Logprobs]:
        return map(self._entry, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Logprobs: ...

    @overload
    def __getitem__(self, index: slice) -> "PackedLogprobs": ...

    def __getitem__(self, index: int | slice) -> "Logprobs | PackedLogprobs":
        if not isinstance(index, slice):
            return self._entry(range(len(self))[index])
        start, stop, step = index.indices(len(self))
        if step != 1:
            return PackedLogprobs(map(self._entry, range(start, stop, step)))
        part = PackedLogprobs()
        part._numbers, part._width = self._numbers[start * self._width : stop * self._width], self._width
        return part

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def _entry(self, index: int) -> Logprobs:
        row = self._numbers[index * self._width : (index + 1) * self._width]
        return Logprobs(row[0], list(zip(map(int, row[1::2]), row[2::2], strict=True)))
