"""Access control: which web origins, host names and API keys the server accepts."""

import base64
import hmac
import ipaddress
import shlex
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..support.text import printable
from .failures import Refusal, log

PUBLIC_PATHS = ("/health", "/v1/health")  # They need no API key.
PAGE_PATHS = ("/", "/v1")  # A browser asks its user for the key, as a password.
_LONGEST_QUOTE = 100


class Access(NamedTuple):
    """Who may use the server. `*` among the origins or hosts allows any."""

    origins: Collection[str] = ()
    hosts: Collection[str] = ()  # besides localhost
    api_key: str | None = None
    is_local: bool = True  # whether the server listens on a loopback address


def is_loopback(address: str | None) -> bool:
    """Whether this is a loopback IP address. A host's name never is."""
    try:
        return ipaddress.ip_address(address or "").is_loopback
    except ValueError:
        return False


def _host_name(host: str) -> str | None:
    """The name in a `Host` header, in lower case and without its port. None if the header is malformed."""
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


class Guard:
    """ASGI middleware that refuses the requests that `access` doesn't allow."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        self._hosts = {"localhost"}
        for host in access.hosts:
            if name := _host_name(host):
                self._hosts.add(name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope)
        if refusal is None:
            await self._app(scope, receive, send)
            return
        log.info("refused with %d: %s", refusal.status, refusal.cause)
        response = refusal.response(scope["path"])
        if refusal.status == 401 and scope["path"] in PAGE_PATHS:
            response.headers["WWW-Authenticate"] = 'Basic realm="The password is the API key", charset="UTF-8"'
        await response(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        if not self._allows_origin(headers):
            origin = shlex.quote(printable(headers["origin"][:_LONGEST_QUOTE]))
            advice = f"if you trust it, start the server with --allow-origin {origin}"
            return Refusal(403, f"the web origin {origin} isn't allowed; {advice}")
        if not self._allows_host(headers):
            return Refusal(403, "this host name isn't allowed; see --allow-host")
        if not self._is_authorized(scope, headers):
            return Refusal(401, "the API key is missing or wrong")
        return None

    def _allows_origin(self, headers: Headers) -> bool:
        """Leaving out CORS headers would only hide the answer from a page. A refusal stops its request from running."""
        origin = headers.get("origin")
        return origin is None or origin in self._access.origins or "*" in self._access.origins

    def _allows_host(self, headers: Headers) -> bool:
        """This stops DNS rebinding, in which a page reaches a local server under the page's own host name."""
        if not self._access.is_local and not self._access.hosts:
            return True  # A server on the network can't know all the names that it goes by.
        host = _host_name(headers.get("host", "localhost"))
        return host in self._hosts or "*" in self._hosts or is_loopback(host)

    def _is_authorized(self, scope: Scope, headers: Headers) -> bool:
        api_key = self._access.api_key
        # A browser sends no key with its CORS preflight.
        if not api_key or scope["path"] in PUBLIC_PATHS or scope["method"] == "OPTIONS":
            return True
        anthropic_key = headers.get("x-api-key", "")
        _, _, bearer_token = headers.get("authorization", "").partition(" ")
        # Starlette decodes headers as Latin-1, so encoding them so gives back the client's bytes.
        keys = [anthropic_key.encode("latin-1"), bearer_token.encode("latin-1")]
        if scope["path"] in PAGE_PATHS:
            keys.append(_password_in(bearer_token))
        return any(hmac.compare_digest(key, api_key.encode()) for key in keys)


def _password_in(credentials: str) -> bytes:
    """The password of HTTP's Basic scheme, which follows the user's name and a colon."""
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
