"""What every request passes before its route: the check of its key, and the count that a drain waits on."""

import asyncio
import hashlib
import hmac
from dataclasses import dataclass

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from moray.api.errors import error_response
from moray.config.serve import ServeConfig
from moray.errors import ErrorCode, RequestError

OPEN_PATHS = ("/health", "/health/live", "/metrics")
FIRST_WAVE = 8


class AuthMiddleware:
    """Asks for a key on every path but the open ones, so a new route is guarded from the start."""

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        self._app = app
        self._keys = [_digest(key) for key in config.api_key]
        self._admin_keys = [_digest(config.admin_key)] if config.admin_key else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        if refusal:
            await error_response(None, refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> RequestError | None:
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        needs_admin = bool(self._admin_keys) and _changes_deployment(scope["method"], path)
        if path in OPEN_PATHS or not (self._keys or needs_admin):
            return None
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        sent = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        # Digests all have one length and every key is tried, so the time says nothing about any of them.
        digest = hashlib.sha256(sent).digest()
        is_client = sum(hmac.compare_digest(digest, known) for known in self._keys) > 0
        is_admin = sum(hmac.compare_digest(digest, known) for known in self._admin_keys) > 0
        if is_admin or (is_client and not needs_admin):
            return None
        if is_client:
            return RequestError("this route takes the admin key", code=ErrorCode.ADMIN_KEY_REQUIRED)
        return RequestError("send a valid key, as `Authorization: Bearer KEY`", code=ErrorCode.INVALID_API_KEY)


def _digest(key: SecretStr) -> bytes:
    return hashlib.sha256(key.get_secret_value().encode()).digest()


def _changes_deployment(method: str, path: str) -> bool:
    return method not in ("GET", "HEAD") and path.startswith(("/moray/", "/scale_elastic_ep"))


@dataclass
class DrainState:
    """Of one ingress replica. Its heartbeat reports both fields, and sets the first."""

    closed: bool = False
    open_requests: int = 0


class DrainMiddleware:
    """Counts the POST requests, lets a burst of them in by waves, and turns new ones away once the state is closed."""

    def __init__(self, app: ASGIApp, state: DrainState) -> None:
        self._app = app
        self._state = state
        self._entering = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
        elif self._state.closed:
            refusal = RequestError("the server is shutting down", code=ErrorCode.DRAINING)
            await error_response(None, refusal)(scope, receive, send)
        else:
            self._state.open_requests += 1
            try:
                await self._wait_for_wave()
                await self._app(scope, receive, send)
            finally:
                self._state.open_requests -= 1

    async def _wait_for_wave(self) -> None:
        """If a whole burst began in one turn of the loop, its first request would reach a rank only with its last.

        Each wave is twice the one before, since a turn gets longer with every stream that has begun.
        """
        wave = (self._entering // FIRST_WAVE).bit_length()
        self._entering += 1
        try:
            for _ in range(1 + 2 * wave):
                await asyncio.sleep(0)
        finally:
            self._entering -= 1
