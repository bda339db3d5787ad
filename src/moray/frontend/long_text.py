"""Work on a text of many megabytes, a slice at a time: one call into C would hold the GIL for all of it."""

import ctypes
import re
from collections.abc import Iterable, Iterator, Mapping

from moray.frontend.cancellation import check_cancelled

SLICE = 2**18
"""In characters."""
ASTRAL = re.compile("[\U00010000-\U0010ffff]")

# CPython's way to fill a string before anyone sees it. It must have one reference, so it is passed by its address.
_address, _size = ctypes.c_void_p, ctypes.c_ssize_t
_new_string = ctypes.PYFUNCTYPE(_address, _size, ctypes.c_uint32)(("PyUnicode_New", ctypes.pythonapi))
_copy_characters = ctypes.PYFUNCTYPE(_size, _address, _size, ctypes.py_object, _size, _size)(
    ("PyUnicode_CopyCharacters", ctypes.pythonapi)
)
_release = ctypes.PYFUNCTYPE(None, _address)(("Py_DecRef", ctypes.pythonapi))


def slices(text: str) -> Iterator[str]:
    for start in range(0, len(text), SLICE):
        yield text[start : start + SLICE]


def join(parts: Iterable[str], separator: str = "") -> str:
    """As `separator.join(parts)`, which touches all the new memory in one call. So does `+=` at the first emoji."""
    parts = list(parts)
    length = sum(map(len, parts)) + len(separator) * (len(parts) - 1)
    if length <= SLICE or len(parts) <= 1:
        return separator.join(parts)
    if separator:
        parts = [text for part in parts for text in (separator, part)][1:]
    address = _new_string(length, max(map(_widest_character, _batches(parts))))
    try:
        filled = 0
        for batch in _batches(parts):
            filled += _copy_characters(address, filled, batch, 0, len(batch))
        text: str = ctypes.cast(address, ctypes.py_object).value
        return text
    finally:
        _release(address)


def replace_characters(text: str, replacements: Mapping[str, str]) -> str:
    def replaced(piece: str) -> str:
        check_cancelled()
        for character, replacement in replacements.items():
            piece = piece.replace(character, replacement)
        return piece

    return join(map(replaced, slices(text)))


def _widest_character(text: str) -> int:
    """Rounded up to the largest of its class. Equal strings compare as equal only if they are stored equally wide."""
    if text.isascii():
        return 0x7F
    try:
        text.encode("latin-1")
    except UnicodeEncodeError:
        return 0x10FFFF if ASTRAL.search(text) else 0xFFFF
    return 0xFF


def _batches(parts: Iterable[str]) -> Iterator[str]:
    batch: list[str] = []
    size = 0
    for part in parts:
        for piece in slices(part) if len(part) > SLICE else [part]:
            batch.append(piece)
            size += len(piece)
            if size >= SLICE:
                yield "".join(batch)
                batch, size = [], 0
    yield "".join(batch)
