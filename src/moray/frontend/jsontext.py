"""Reading JSON that a client wrote."""

from codecs import BOM_UTF8
from typing import Any

from pydantic_core import from_json

from moray.errors import RequestError
from moray.frontend import limits


def read_object(data: bytes, param: str | None = None) -> dict[str, Any]:
    """Refuses NaN, lone surrogates and deep nesting, each of which would trip some later step."""
    subject = "" if param else "the body "
    too_deep = RequestError(f"{subject}nests deeper than the limit of {limits.JSON_DEPTH} levels", param)
    try:
        value = from_json(data.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion" in str(error):
            raise too_deep from None
        raise RequestError(f"{subject}is not valid JSON: {error}", param) from None
    if not isinstance(value, dict):
        raise RequestError(f"{subject}must be a JSON object", param)
    level: list[Any] = [value]  # the objects and arrays at one depth
    for _ in range(limits.JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return value
    raise too_deep
