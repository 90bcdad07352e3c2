"""Errors as HTTP sees them: a status, and a body in each protocol's shape."""

from collections.abc import Container
from typing import Any

from llamakv.core.audience import reworded
from llamakv.core.errors import (
    BusyError,
    ContextOverflowError,
    EngineClosedError,
    InvalidRequestError,
    LlamaKVError,
    RequestTimeoutError,
)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class WireError(LlamaKVError):
    """An error as an HTTP client is told it.

    `param` is the field at fault, and `code` is the provider's name for the fault.
    """

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @staticmethod
    def of(error: Exception) -> "WireError":
        message = reworded(str(error), "http") if isinstance(error, LlamaKVError) else ""
        match error:
            case WireError():
                return error
            case ContextOverflowError():
                return WireError(400, message, code="context_length_exceeded")
            case InvalidRequestError():
                return WireError(400, message)
            case BusyError():
                return WireError(429, message, code="rate_limit_exceeded")
            case RequestTimeoutError():
                return WireError(504, str(error), code="request_timeout")
            case EngineClosedError():
                return WireError(503, message)
            case LlamaKVError():
                return WireError(500, message)
        # Another's exception may quote anything, including another caller's text.
        return WireError(500, f"The server met a {type(error).__name__}. Its log has the cause.")

    def body(self, path: str, headers: Container[str]) -> dict[str, Any]:
        """In the shape of the protocol that a request speaks."""
        by_route = "/v1/messages" in path or path.endswith(("/messages", "/count_tokens"))
        anthropic = by_route or "anthropic-version" in headers
        return self.anthropic() if anthropic else self.openai()

    def openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic(self) -> dict[str, Any]:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        lead = "prompt is too long: " * (self.code == "context_length_exceeded")  # Its own words.
        kind = _ANTHROPIC_TYPES.get(self.status, usual)
        error: dict[str, Any] = {"type": kind, "message": lead + str(self)}
        if self.code is not None:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}
