"""A refused or failed request, as OpenAI's API reports it."""

from typing import Any

from moray.errors import MorayError

TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(MorayError):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = str(self)[:1000].encode(errors="replace").decode()  # it may quote the request
        return {
            "error": {"message": message, "type": kind, "param": self.param and self.param[:200], "code": self.code}
        }
