"""The arguments of tool calls that a model did not write as JSON."""

import ast
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moray.errors import RequestError
from moray.frontend.jsontext import read_object

JSON_WORDS = {"true": True, "false": False, "null": None}


def xml_value(text: str, schema: Mapping[str, Any], key: str) -> Any:
    """XML has only text, so the tool's schema says whether 7 is a number or a string."""
    with suppress(RequestError, AttributeError, LookupError, TypeError):  # nothing has checked the schema
        field = schema["properties"][key]
        types = [option.get("type", "") for option in field.get("anyOf") or field.get("oneOf") or [field]]
        if not any("string" in kind for kind in types):
            literal = {"True": "true", "False": "false", "None": "null"}.get(text, text)
            value = read_object(f'{{"value": {literal}}}'.encode())["value"]
            return text if value in (math.inf, -math.inf) else value
    return text


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_WORDS[node.id]) if node.id in JSON_WORDS else node


def python_arguments(text: str) -> str | None:
    """`(key=value, ...)` as a JSON object, or None unless every value is a literal. Nothing is run."""
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        call = _JsonWords().visit(ast.parse("f" + text, mode="eval").body)
        if isinstance(call, ast.Call) and not call.args and all(keyword.arg for keyword in call.keywords):
            values = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
            return json.dumps(values, ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()
    return None
