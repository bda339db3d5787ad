"""What all settings share: no unknown keys, no later changes, and readable errors."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from moray.errors import MorayError


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


class Settings(BaseModel):
    """Each field is a flag, and its docstring is the flag's help."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise MorayError("; ".join(cls._explain(problem) for problem in error.errors())) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        message = str(problem["msg"]).removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        head, *rest = map(str, problem["loc"])
        name = ".".join([flag(head), *rest])
        if problem["type"] == "extra_forbidden":
            close = [] if rest else get_close_matches(head, cls.model_fields, n=1)
            return f"{name} is not a setting" + "".join(f" (did you mean {flag(match)}?)" for match in close)
        return f"{name}: {message}"
