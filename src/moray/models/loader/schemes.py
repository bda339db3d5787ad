"""Which module of a checkpoint is stored in which format."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moray.errors import MorayError
from moray.moe.experts.base import UNQUANTISED, Scheme
from moray.quant.int4 import Packing
from moray.quant.tensor import FP8, Format

_LAYERS = (
    "model.layers.",
    "language_model.model.layers.",
    "model.language_model.layers.",
    "model.language_model.blocks.",
    "language_model.layers.",
)
"""A config need not spell a text model's name as its tensors do."""


@dataclass(frozen=True)
class Modules:
    """Those that a list in a config selects. A name or a glob matches whole parts of a dotted path."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    @staticmethod
    def of(entries: Iterable[str]) -> "Modules":
        """Names, globs, and expressions after `re:`."""
        names, patterns = set(), []
        for entry in entries:
            if entry.startswith("re:"):
                patterns.append(entry.removeprefix("re:"))
            elif "*" in entry:
                glob = re.escape(entry).replace(r"\*", ".*")
                patterns.append(rf"(.*\.)?{glob}(\.|$)")
            else:
                names.add(entry.strip("."))
        try:
            return Modules(frozenset(names), tuple(map(re.compile, patterns)))
        except re.error as error:
            raise MorayError(f"config.json: the quantization names {error.pattern!r}, which is malformed") from None

    def selects(self, spellings: Sequence[str]) -> bool:
        for name in spellings:
            parts = name.split(".")
            runs = (".".join(parts[start:stop]) for stop in range(1, len(parts) + 1) for start in range(stop))
            if not self.names.isdisjoint(runs) or any(pattern.match(name) for pattern in self.patterns):
                return True
        return False


@dataclass(frozen=True)
class Quantization:
    default: Scheme = UNQUANTISED
    """Of the projections that nothing below selects, but for the LM head, which configs seldom bother to list."""
    rules: tuple[tuple[Modules, Scheme], ...] = ()
    """The first that selects a module counts."""
    ignored: Modules = Modules()
    """These stay unquantised, whatever the rules."""
    packing: Packing = "compressed-tensors"
    """Of INT4."""

    @property
    def schemes(self) -> set[Scheme]:
        """The quantised ones."""
        return {self.default, *(scheme for _, scheme in self.rules)} - {UNQUANTISED}

    def declared(self, *names: str) -> Scheme:
        """Of the projection that goes by these names, from the config alone."""
        spellings = [spelling for name in names for spelling in _spellings(name)]
        if not self.schemes or self.ignored.selects(spellings):
            return UNQUANTISED
        return self._by_rule(spellings) or (UNQUANTISED if names[0].endswith("lm_head") else self.default)

    def of_quantised(self, name: str) -> Scheme:
        """Of a projection whose tensors show that it is quantised. Lists of those that are not can be careless."""
        if len(self.schemes) == 1:
            return next(iter(self.schemes))
        return self._by_rule(_spellings(name)) or self.default

    def of_fp8(self) -> Scheme | None:
        """One that stands for all with FP8 weights. It quantises activations only if they all do."""
        found = sorted(scheme for scheme in self.schemes if scheme.weights in FP8)
        if len(found) <= 1:
            return next(iter(found), None)
        declared = all(scheme.activations in FP8 for scheme in found)
        return Scheme(Format.FP8_ROW, Format.FP8_ROW if declared else Format.PLAIN)

    def _by_rule(self, spellings: Sequence[str]) -> Scheme | None:
        return next((scheme for modules, scheme in self.rules if modules.selects(spellings)), None)


def _spellings(name: str) -> list[str]:
    for root in _LAYERS:
        if name.startswith(root):
            return [other + name.removeprefix(root) for other in _LAYERS]
    return ["lm_head", "language_model.lm_head"] if name.endswith("lm_head") else [name]
