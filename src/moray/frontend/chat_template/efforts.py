"""`reasoning_effort`, as the variables by which a chat template takes it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from moray.errors import RequestError
from moray.frontend.conversation import EFFORTS
from moray.frontend.formats.base import Json

USUAL_LEVELS = ("low", "medium", "high")
SWITCHES = ("enable_thinking", "thinking")
"""The variables by which templates turn reasoning on and off."""


@dataclass(frozen=True)
class TemplateEfforts:
    levels: tuple[str, ...] = ()
    """The values of the variable `reasoning_effort` that the template tells apart."""
    has_switch: bool = False
    knows_reasoning: bool = True

    @property
    def accepted(self) -> tuple[str, ...]:
        """From a request."""
        if self.has_switch:
            return EFFORTS
        return self.levels or (() if self.knows_reasoning else ("none",))

    def variables(self, effort: str | None) -> Json:
        if effort is None:
            return {}
        if effort not in self.accepted and len(self.levels) > 1:
            levels = f"{', '.join(self.levels[:-1])} or {self.levels[-1]}"
            raise RequestError(f"this model takes {levels}", "reasoning_effort")
        if effort not in self.accepted:
            raise RequestError("this model's reasoning cannot be adjusted", "reasoning_effort")
        variables: Json = dict.fromkeys(SWITCHES, effort != "none") if self.has_switch or not self.levels else {}
        if self.levels and effort != "none":
            high_enough = (level for level in self.levels if EFFORTS.index(level) >= EFFORTS.index(effort))
            variables["reasoning_effort"] = next(high_enough, self.levels[-1])
        return variables


def find_efforts(source: str, variables: Collection[str], render: Callable[[Json], str | None]) -> TemplateEfforts:
    """`variables` are those that the template reads. `render` gives the prompt with some set, or None if it fails.

    Qwen3.8's refuses `high`, and GLM-5.2's takes `low` for `max`. So a level that the source does not name counts only
    if it makes a prompt of its own.
    """
    levels = []
    if "reasoning_effort" in source:
        named = [level for level in EFFORTS[1:] if re.search(f"""['"]{level}['"]""", source)]
        switched_on = dict.fromkeys(SWITCHES, True)
        prompts = {level: render(switched_on | {"reasoning_effort": level}) for level in {*named, *USUAL_LEVELS}}
        taken = {None, *(prompts[level] for level in named)}
        levels = [level for level in EFFORTS if prompts.get(level) and (level in named or prompts[level] not in taken)]
    return TemplateEfforts(tuple(levels), any(name in variables for name in SWITCHES), "<think>" in source)


def with_both_switches(variables: Json) -> Json:
    """Qwen's switch for reasoning and DeepSeek's stand for each other."""
    given = [variables[name] for name in SWITCHES if isinstance(variables.get(name), bool)]
    return dict.fromkeys(SWITCHES, given[0]) | variables if given else variables
