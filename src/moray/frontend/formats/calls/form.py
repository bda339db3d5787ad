"""The exact text of a reply's calls, as a model's prompt asks for it. A grammar enforces this; a parser takes more."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

JSON_HEAD = ('{"name": "', '", "arguments": ')
NUMBER = "\0"
"""In a head, the place of the call's number."""


@dataclass(frozen=True)
class ParameterForm:
    """Arguments as XML: tags around each key and value. A string stands bare. Each text may hold markers."""

    before_key: str
    after_key: str
    after_value: str
    reserved: tuple[str, ...] = ()
    """What a string cannot hold, since the parser would take it for a tag."""
    type_tags: tuple[str, str] | None = None
    """What follows `after_key` before a string, and before any other value. Each tag then holds one marker."""


Syntax = Literal["json", "python"] | ParameterForm


@dataclass(frozen=True)
class CallForm:
    """An opening, calls with separators between them, and a closing. A call is a head, its arguments and a tail.

    Each text may hold markers. Where there are several to choose from, the first is the usual one.
    """

    openings: tuple[str, ...]
    heads: tuple[tuple[str, str], ...]
    """The texts before and after the tool's name."""
    tail: str
    separators: tuple[str, ...]
    """With none, a reply has only one call."""
    closings: tuple[str, ...] = ("",)
    syntax: Syntax = "json"
    """Of the arguments."""
    bare_openings: tuple[str, ...] = ()
    """Openings without a marker, with which the model may begin calls in the midst of free text."""
    tool_parsers: tuple[str, ...] = ()
    """The values of --tool-call-parser that choose it, if the chat template does not show which form it wants."""
    required_first: bool = False
    """An object's required keys come first, and each group is sorted."""

    @cached_property
    def first_characters(self) -> set[str]:
        return {(opening + before)[:1] for opening in self.openings + self.bare_openings for before, _ in self.heads}

    def heads_of(self, name: str, number: int = 0) -> list[str]:
        return [before + name + after.replace(NUMBER, str(number)) for before, after in self.heads]
