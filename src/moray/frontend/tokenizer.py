"""Text to token ids, and token ids to bytes. Uses the `tokenizers` library alone: transformers would import torch."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from moray.errors import MorayError, RequestError
from moray.hub import read_json


def _byte_alphabet() -> dict[str, int]:
    """A byte-level vocabulary writes each printable byte as itself, and the others as the characters from 256 up."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


BYTES = _byte_alphabet()
LATIN = dict.fromkeys(range(256), 0xFFFD) | {ord(char): byte for char, byte in BYTES.items()}
"""Translates such a token to text that Latin-1 encodes as its bytes, and any other to text that it cannot encode."""
SPACE = "\u2581"  # as SentencePiece writes it


class Tokenizer:
    """By itself, that of --skip-tokenizer-init: it encodes nothing, and writes each token as `token_id:N`."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self.added: dict[str, int] = {}
        """The tokens that stand outside the learned vocabulary, by their text."""
        self.special: frozenset[int] = frozenset()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        raise RequestError("there is no tokenizer (--skip-tokenizer-init), so send token ids", "prompt")

    def piece(self, token: int) -> bytes:
        return b"token_id:%d" % token

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def name(self, token: int) -> str:
        """The token in a list of logprobs. Parts of characters are spelled out, so that no two tokens share a name."""
        piece = self.piece(token)
        try:
            return piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class HubTokenizer(Tokenizer):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise MorayError(f"{path} is missing; to serve token ids alone, pass --skip-tokenizer-init")
        if (folder / "tokenizer_config.json").exists():
            self.settings = read_json(folder / "tokenizer_config.json")
        try:
            self._inner = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises a plain Exception
            raise MorayError(f"{path} is damaged: {error}") from None
        decoder = repr(self._inner.decoder)
        if "ByteLevel" not in decoder and SPACE not in decoder:
            raise MorayError(f"{path} is neither byte-level nor SentencePiece, which are the kinds that Moray reads")
        self._byte_level = "ByteLevel" in decoder
        self._inner.no_truncation()
        self._inner.no_padding()
        added = self._inner.get_added_tokens_decoder()
        self.added = {entry.content: token for token, entry in added.items()}
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self._pieces = {token: text.encode() for text, token in self.added.items()}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call lets go of the GIL; the single one would stall every stream for a long prompt.
        ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def piece(self, token: int) -> bytes:
        """Empty for the ids that only pad the model's vocabulary."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._bytes(self._inner.id_to_token(token) or "")
        return piece

    def decode(self, tokens: Iterable[int]) -> str:
        """Unlike the pieces joined, this drops the space that SentencePiece puts before a text."""
        return str(self._inner.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    def _bytes(self, text: str) -> bytes:
        if self._byte_level:
            try:
                return text.translate(LATIN).encode("latin-1")
            except UnicodeEncodeError:
                return text.encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", text):
            return bytes.fromhex(byte[1])
        return text.replace(SPACE, " ").encode()
