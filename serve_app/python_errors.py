"""The exceptions that a failed request raises in a Python caller: one of `LLM`, or of the application's handle."""

from actors.errors import RequestError

_INVALID_REQUEST_STATUSES = (400, 404, 413)


class APIError(Exception):
    """The status and the error object that the HTTP route would have returned."""

    def __init__(self, message: str, status: int, param: str | None, code: str | None) -> None:
        super().__init__(message, status, param, code)  # unpickling passes these to the constructor
        self.message = message
        self.status = status
        self.param = param
        self.code = code

    def __str__(self) -> str:
        return self.message


class InvalidRequestError(APIError, ValueError):
    """A retry would fail too. Ray Data's `should_continue_on_error` skips a row that raises a `ValueError`."""


def make_api_error(error: RequestError) -> APIError:
    error_class = InvalidRequestError if error.status in _INVALID_REQUEST_STATUSES else APIError
    return error_class(error.message, error.status, error.param, error.code)
