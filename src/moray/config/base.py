"""What all settings share: no unknown keys, no later changes, and readable errors."""

import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from moray.config.vllm import LACKING
from moray.errors import MorayError

SHORT = {"dp": "data_parallel_size", "tp": "tensor_parallel_size"}
UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def refusal(name: str, known: Iterable[str]) -> str:
    """Why the flag `name` is refused, and what to write instead."""
    for spelling in (name.removeprefix("--"), name.removeprefix("--no-")):
        if spelling in LACKING:
            lacking, hint = f"{name} is a vLLM flag that Moray lacks", LACKING[spelling]
            return f"{lacking}: {hint}" if hint else lacking
    close = get_close_matches(name, list(known), n=1, cutoff=0.7)
    if close:
        return f"{name} is not a setting (did you mean {close[0]}?)"
    return f"{name} is not a setting"


def kinds(annotation: Any) -> Iterator[Any]:
    """The alternatives of a field's type: classes, and the values of literals."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from args
    elif origin in (list, dict, tuple):
        yield origin
    elif origin is None:
        yield annotation
    elif origin is Annotated:
        yield from kinds(args[0])
    else:  # a union
        for arg in args:
            yield from kinds(arg)


class Settings(BaseModel):
    """Each field is a flag, and its docstring is the flag's help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    @classmethod
    def parse(cls, *layers: Mapping[str, Any]) -> Self:
        """Validate settings as people write them. A later layer overrides an earlier one, key by key."""
        values: dict[str, Any] = {}
        for layer in layers:
            for path, value in cls.flatten(layer).items():
                *groups, name = path.split(".")
                inner = values
                for group in groups:
                    inner = inner.setdefault(group, {})
                inner[name] = value
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise MorayError("; ".join(map(_explain, error.errors()))) from None

    @classmethod
    def groups(cls) -> dict[str, type["Settings"]]:
        """The fields that hold settings of their own."""
        return {
            name: kind
            for name, field in cls.model_fields.items()
            for kind in kinds(field.annotation)
            if isinstance(kind, type) and issubclass(kind, Settings)
        }

    @classmethod
    def flatten(cls, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """By dotted field name, with each spelling of a key and of a value brought to one."""
        flat: dict[str, Any] = {}
        for key, value in values.items():
            name, _, rest = str(key).strip().lstrip("-").replace("-", "_").lower().partition(".")
            name = SHORT.get(name, name)
            negated = name.removeprefix("no_")
            if negated != name and negated in cls.model_fields and str(value).lower() in TRUTH:
                name, value = negated, not TRUTH[str(value).lower()]
            if name not in cls.model_fields or (rest and name not in cls.groups()):
                known = (flag(prefix + field) for field in cls.model_fields)
                dotted = f"{name}.{rest}" if rest else name
                raise MorayError(refusal(flag(prefix + dotted), known))
            if name in cls.groups():
                inner = {rest: value} if rest else _mapping(prefix + name, value)
                found = cls.groups()[name].flatten(inner, f"{prefix}{name}.")
            else:
                found = {prefix + name: _convert(prefix + name, value, cls.model_fields[name].annotation)}
            for path in found:
                if path in flat:
                    raise MorayError(f"{flag(path)} is given twice")
            flat |= found
        return flat


def _mapping(name: str, value: Any) -> Mapping[str, Any]:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True)
    try:
        value = from_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise MorayError(f"{flag(name)} is not valid JSON: {error}") from None
    if not isinstance(value, Mapping | None):
        raise MorayError(f"{flag(name)} takes keys and values, such as a JSON object")
    return value or {}


def _convert(name: str, value: Any, annotation: Any) -> Any:
    """Read the text that pydantic does not: literals that are not strings, sizes such as 32k, and lists of one."""
    if not isinstance(value, str):
        return value
    options = list(kinds(annotation))
    if list in options:
        return [value]
    if dict in options:
        return _mapping(name, value)
    if int in options and (size := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", value)):
        return int(Decimal(size[1]) * UNITS[size[2]])
    if any(isinstance(option, bool) for option in options):
        return TRUTH.get(value.lower(), value)
    numbers = {str(option): option for option in options if isinstance(option, int)}
    return numbers.get(value, value)


def _explain(problem: Mapping[str, Any]) -> str:
    message = str(problem["msg"]).removeprefix("Value error, ")
    if problem["type"] == "literal_error":
        message = f"{problem['input']} is not supported; use {problem['ctx']['expected']}"
    path = ".".join(part for part in problem["loc"] if isinstance(part, str))
    return f"{flag(path)}: {message}" if path else message
