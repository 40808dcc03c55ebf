"""Who may ask."""

import hmac
import ipaddress
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .failures import Refusal, log

PUBLIC = ("/health", "/v1/health")


class Access(NamedTuple):
    origins: Collection[str] = ()
    hosts: Collection[str] = ()  # besides localhost
    api_key: str | None = None
    is_local: bool = True  # whether it listens on loopback


def is_loopback(address: str | None) -> bool:
    try:
        return ipaddress.ip_address(address or "").is_loopback
    except ValueError:
        return False


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._hosts = {"localhost", *filter(None, map(_host_name, access.hosts))}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope, Headers(scope=scope)):
            log.info("refused with %d: %s", refusal.status, refusal.message)
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope, headers: Headers) -> Refusal | None:
        access, origin, host = self._access, headers.get("origin"), _host_name(headers.get("host", "localhost"))
        # Leaving out CORS headers would only hide the answer from a page. This stops its request from running.
        if origin is not None and origin not in access.origins and "*" not in access.origins:
            return Refusal(403, "this web origin isn't allowed; see --allow-origin")
        is_known = host in self._hosts or "*" in self._hosts or is_loopback(host)
        if (access.is_local or access.hosts) and not is_known:  # against DNS rebinding
            return Refusal(403, "this host name isn't allowed; see --allow-host")
        if access.api_key and scope["path"] not in PUBLIC and scope["method"] != "OPTIONS":
            given = headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2]
            if not any(hmac.compare_digest(key.encode("latin-1"), access.api_key.encode()) for key in given):
                return Refusal(401, "the API key is missing or wrong")
        return None
