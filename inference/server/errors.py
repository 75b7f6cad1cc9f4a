"""Errors in OpenAI's shape."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 1000  # it may quote the request


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {
            "error": {"message": str(self)[:_LONGEST_MESSAGE], "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


class ClientLeft(ApiError):
    """Nobody hears this answer. The status is nginx's, for the metrics."""

    def __init__(self) -> None:
        super().__init__(499, "The client closed the connection.")
