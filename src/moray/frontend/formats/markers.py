"""Markers: the tokens that give a reply its structure, such as <think> or <tool_call>.

On its way to the parser, a marker token becomes a lone surrogate, which no decoded text can hold. So a marker is always
one character, and the same letters spelled with ordinary tokens are not mistaken for it.
"""

FIRST_SURROGATE = 0xD800
ANY_MARKER = "".join(chr(FIRST_SURROGATE + index) for index in range(256))
"""Every character that may stand for a marker."""
SPELLING: dict[str, str] = {}
"""The text of each marker's token."""
_TRANSLATION: dict[int, str] = {}


def marker(spelling: str) -> str:
    """The character that stands for this token. Formats that name the same token get the same character."""
    for known, known_spelling in SPELLING.items():
        if known_spelling == spelling:
            return known
    char = ANY_MARKER[len(SPELLING)]
    SPELLING[char] = spelling
    _TRANSLATION[ord(char)] = spelling
    return char


def spell_out(text: str) -> str:
    """With each marker written as its token's text."""
    return text.translate(_TRANSLATION)
