"""The error bodies of OpenAI's and Anthropic's APIs."""

from actors.errors import RequestError
from serve_app.api.serializer import JsonObject

_OPENAI_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = {
    **_OPENAI_ERROR_TYPES,
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def format_openai_error(error: RequestError) -> JsonObject:
    default_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _OPENAI_ERROR_TYPES.get(error.status, default_type)
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}


def format_anthropic_error(error: RequestError) -> JsonObject:
    default_type = "invalid_request_error" if error.status < 500 else "api_error"
    error_type = _ANTHROPIC_ERROR_TYPES.get(error.status, default_type)
    # Anthropic's clients detect a context overflow by this prefix.
    prefix = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": error_type, "message": prefix + error.message}}
