"""The OpenAPI document, generated from the table of routes and the models of their bodies."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response

ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param", "code"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"]},
                "code": {"type": ["string", "null"]},
            },
        }
    },
}


class Operation(NamedTuple):
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    """Its docstring is the operation's summary."""
    bodies: tuple[type[BaseModel], ...] = ()


def document(operations: list[Operation]) -> dict[str, Any]:
    references, schemas = models_json_schema(
        [(body, "validation") for operation in operations for body in operation.bodies],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, dict[str, Any]] = {}
    for method, path, handler, bodies in operations:
        content: dict[str, Any] = {"application/json": {"schema": {"type": "object"}}}
        if any("stream" in body.model_fields for body in bodies):
            content["text/event-stream"] = {}
        if path == "/metrics":
            content = {"text/plain": {}}
        entry: dict[str, Any] = {
            "operationId": handler.__name__,
            "summary": handler.__doc__,
            "responses": {
                "200": {"description": "Done", "content": content},
                "4XX": {"description": "Refused", "content": {"application/json": {"schema": ERROR}}},
                "503": {"description": "No rank serves"},
            },
        }
        if bodies:
            schema = {"anyOf": [references[body, "validation"] for body in bodies]}
            entry["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        if "{name:path}" in path:
            entry["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
        paths.setdefault(path.replace(":path", ""), {})[method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "Moray", "version": version("moray-serve")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    }
