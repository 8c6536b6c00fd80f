"""/openapi.json, which is generated from the routes and their request types, and /version."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.json import schema_components
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from serve_app.api.serializer import JsonObject
from serve_app.version import __version__

_RESPONSES = {
    "200": {"description": "The result, or server-sent events if `stream` is true"},
    "default": {"description": "An error, in the format of the route's API"},
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def build_metadata_routes(request_types: Mapping[str, Any]) -> list[Route]:
    """`request_types` maps the path of each POST route to the type of its body."""

    # These are synchronous, so that Starlette runs them in a thread.
    def get_openapi(request: Request) -> JSONResponse:
        return JSONResponse(_build_document(request.app.routes, request_types))

    def get_version(request: Request) -> JSONResponse:
        return JSONResponse({"version": __version__})

    return [Route("/openapi.json", get_openapi), Route("/version", get_version)]


def _build_document(routes: Iterable[Route], request_types: Mapping[str, Any]) -> JsonObject:
    references, schemas = schema_components(request_types.values(), ref_template="#/components/schemas/{name}")
    references_by_path = dict(zip(request_types, references, strict=True))
    paths: dict[str, JsonObject] = {}
    for route in routes:
        operation: JsonObject = {"responses": _RESPONSES}
        if route.param_convertors:
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in route.param_convertors
            ]
        if route.path in references_by_path:
            content = {"application/json": {"schema": references_by_path[route.path]}}
            operation["requestBody"] = {"required": True, "content": content}
        for method in sorted((route.methods or set()) - {"HEAD"}):
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _SECURITY_SCHEMES},
        "security": [{name: []} for name in _SECURITY_SCHEMES],
    }
