"""Servers as contenders: our own, and any that was named with `--peer`."""

import time
from collections.abc import Mapping
from typing import Any

from ...support.text import announce
from ..report.records import Entrant
from .client import STREAMING, ApiClient, HungError, RefusedError, StreamedReply
from .model_base import CallError
from .served import Served

_NO_REASONING = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
PEER_SETTLING_SECONDS = 0.05  # A server's threads may spin for a while after its work.


class ServerContender:
    """A server, with what each request to it needs. `entrant` is its listing in the report."""

    def __init__(self, entrant: Entrant, client: ApiClient, fixed_options: Mapping[str, Any]) -> None:
        self.entrant = entrant
        self.client = client
        self.fixed_options = {**STREAMING, **_NO_REASONING, **fixed_options}
        self.refused_options: set[str] = set()  # These are left out of its requests.
        self.has_hung = False
        self._announced: set[str] = set()

    def chat(self, body: Mapping[str, Any]) -> StreamedReply:
        """Time one request."""
        options = {**self.fixed_options, **body}
        try:
            return self.client.chat({name: options[name] for name in options if name not in self.refused_options})
        except HungError:
            self.has_hung = True
            raise

    def explain(self, error: CallError) -> None:
        """Show the server's own words for an error, once. They stay out of the report."""
        if isinstance(error, RefusedError) and error.server_text not in self._announced:
            self._announced.add(error.server_text)
            announce(f"{self.entrant.name}: {error}: {error.server_text}")

    def add_caveat(self, caveat: str) -> None:
        """Record something that it did, as a phrase that can follow its name."""
        if caveat not in self.entrant.caveats:
            self.entrant.caveats.append(caveat)

    def settle(self) -> None:
        """Wait until it no longer uses cores that the next contender needs."""
        time.sleep(PEER_SETTLING_SECONDS)


class OurServer(ServerContender):
    """`serve`, in a process that the harness started."""

    def __init__(self, backend: str, server: Served) -> None:
        entrant = Entrant(backend, ours=True, description=f"our {backend} backend, through serve")
        super().__init__(entrant, server.client, {})
        self._server = server

    def settle(self) -> None:
        self._server.wait_until_asleep()
