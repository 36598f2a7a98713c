"""The API's OpenAPI description. Run as a module, it prints docs/openapi.json."""

import json
import re
from typing import Any

from pydantic import TypeAdapter

from lbctl.api import types
from lbctl.server.endpoints import JSON, ROUTES, Route


def describe() -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "lbctl", "version": "1", "description": "Served on a Unix socket."},
        "paths": paths,
        "components": {"schemas": dict(sorted(schemas.items()))},
    }


def _operation(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    def content(kind: Any, media: str = JSON) -> dict[str, Any]:
        found, definitions = TypeAdapter.json_schemas(
            [(None, "validation", TypeAdapter(kind))], ref_template="#/components/schemas/{model}"
        )
        schemas.update(definitions.get("$defs", {}))
        return {"content": {media: {"schema": found[None, "validation"]}}}

    query = route.query.model_json_schema()
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", route.path)
    ] + [
        {
            "name": name,
            "in": "query",
            "required": name in query.get("required", ()),
            "schema": {"type": schema["type"]},
        }
        for name, schema in query["properties"].items()
    ]
    return {
        "operationId": route.handler,
        "summary": route.summary,
        "parameters": parameters,
        **({"requestBody": content(route.body)} if route.body else {}),
        "responses": {
            "200": {"description": "Done", **content(route.answer, route.media)},
            "default": {"description": "Refused; nothing changed", **content(types.Failure)},
        },
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
