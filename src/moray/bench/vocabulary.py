"""Give a synthetic checkpoint a byte-level BPE tokenizer, so that a server has real text to decode and send.

    python -m moray.bench.vocabulary /tmp/gpt-oss-20b

Every id of the model is a token: a byte, a made-up word in one of several scripts, or the start of one, which may end
inside a character. The ids that config.json names are special tokens.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from moray.errors import MorayError
from moray.frontend.tokenizer import BYTES
from moray.hub import read_json

SCRIPTS = (  # the characters, the share of the words, and the most characters in a word
    ("eeettaaooiinnsshrrdlcumwfgypbvkjxqz", 66, 11),
    ("0123456789", 1, 3),
    ('.,;:()[]{}<>=+-*/\\"\n\t', 5, 4),
    ("".join(map(chr, range(0x430, 0x450))), 12, 7),  # Cyrillic, of two bytes
    ("".join(map(chr, range(0x4E00, 0xA000, 7))), 15, 3),  # Chinese, of three
    ("".join(map(chr, range(0x1F300, 0x1F650))), 1, 1),  # emoji, of four
)
SPELLED = {byte: char for char, byte in BYTES.items()}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
FLAGS = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def _merges(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Without end, pairs of tokens that join into a new one: bytes into characters, and characters into words."""
    known = set(BYTES)
    spelled = [[char.encode().decode("latin-1").translate(SPELLED) for char in chars] for chars, _, _ in SCRIPTS]
    while True:
        for script in rng.choices(range(len(SCRIPTS)), [share for _, share, _ in SCRIPTS], k=1024):
            chars = rng.choices(spelled[script], k=rng.randint(1, SCRIPTS[script][2]))
            word = [SPELLED[ord(" ")], *chars] if rng.random() < 0.6 else chars
            new_chars = [char for char in chars if char not in known]
            for parts in [*new_chars, word]:
                start = parts[0]
                for part in parts[1:]:
                    if start + part not in known:
                        known.add(start + part)
                        yield start, part
                    start += part


def write_tokenizer(folder: Path) -> None:
    """The same for the same config.json."""
    config = read_json(folder / "config.json")
    config |= config.get("text_config") or {}
    named = {role: config.get(f"{role}_token_id") for role in ("bos", "pad", "eos")}
    roles = {role: ids if isinstance(ids, list) else [ids] for role, ids in named.items() if ids not in (None, [])}
    special = {token: f"<|special_{token}|>" for ids in roles.values() for token in ids}
    size = config.get("vocab_size")
    if not isinstance(size, int) or size < len(BYTES) + len(special):
        raise MorayError(f"{folder / 'config.json'} needs a vocab_size with room for every byte and special token")
    plain = [token for token in range(size) if token not in special]
    merges = list(islice(_merges(random.Random(0)), len(plain) - len(BYTES)))
    vocabulary = dict(zip([*BYTES, *map("".join, merges)], plain, strict=True))
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **FLAGS} for token, text in sorted(special.items())],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary | {text: t for t, text in special.items()}, "merges": merges},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {f"{role}_token": special[ids[0]] for role, ids in roles.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if (folder / "tokenizer.json").exists():
        sys.exit(f"{folder} has a tokenizer already")
    try:
        write_tokenizer(folder)
    except (MorayError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
