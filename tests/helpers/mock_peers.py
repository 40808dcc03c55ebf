"""A stand-in for an OpenAI-compatible server, on loopback, with each of the faults that real ones have."""

import contextlib
import json
import os
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .scripted_models import write_scripted

DIGITS = "0123456789"


def write_counting_model(folder, context=2048):
    """The model that a mock peer serves by default. Each of its tokens is one byte."""
    return write_scripted(folder, list(DIGITS), template=None, metadata={"llama.context_length": context})


@dataclass
class MockPeer:
    """How a server behaves, and the requests that it has had. It counts each character as a token."""

    text: str = DIGITS  # Its reply, which it repeats under ignore_eos.
    models: tuple = ("counting",)
    key: str | None = None
    ignored: tuple = ()  # options
    refused: tuple = ()
    claimed: dict = field(default_factory=dict)  # These replace its true usage.
    has_cache: bool = True
    fault: str | None = None  # the name of one of the handler's faults
    fault_after: int = 0  # requests
    bodies: list = field(default_factory=list)
    prompts: list = field(default_factory=list)
    url: str = ""
    closing: threading.Event = field(default_factory=threading.Event)

    def start(self, stack):
        """Listen until the ExitStack closes."""
        server = stack.enter_context(_Listener(("127.0.0.1", 0), _Handler))
        server.peer = self
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        stack.callback(self.closing.set)
        return self

    def chunks(self, body):
        prompt = "".join(f"<{message['role']}\n{message['content']}>\n" for message in body["messages"])
        prompt += "<assistant\n"
        earlier = self.prompts if self.has_cache else []
        cached = max((len(os.path.commonprefix([prompt, other])) for other in earlier), default=0)  # noqa: RUF071
        self.prompts.append(prompt)
        text = self.text * 100 if body.get("ignore_eos") else self.text
        text = text[: body.get("max_tokens")]
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(text),
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        usage |= self.claimed
        if not body.get("stream"):
            return [{"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage}]
        deltas = [{"role": "assistant", "content": None}, *({"content": piece} for piece in text)]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        return [*chunks, {"choices": [{"delta": {}, "finish_reason": "stop"}]}, {"choices": [], "usage": usage}]


class _Listener(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self._send(200, {"data": [{"id": name} for name in self.server.peer.models]})

    def do_POST(self):
        peer = self.server.peer
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        peer.bodies.append(body)
        with contextlib.suppress(ConnectionError):  # The client may hang up.
            if peer.key and self.headers["Authorization"] != f"Bearer {peer.key}":
                self._fail(401)
            elif body.keys() & set(peer.refused):
                self._fail(400)
            elif peer.fault and len(peer.bodies) > peer.fault_after:
                getattr(self, peer.fault)()
            else:
                self._reply({name: value for name, value in body.items() if name not in peer.ignored})

    def _reply(self, body):
        chunks = self.server.peer.chunks(body)
        if body.get("stream"):
            self._stream([*map(json.dumps, chunks), "[DONE]"])
        else:
            self._send(200, chunks[0])

    def _begin(self, status, content_type, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": content_type, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, status, answer):
        self._begin(status, "application/json")
        self.wfile.write(json.dumps(answer).encode())

    def _stream(self, events):
        self._begin(200, "text/event-stream")
        for event in events:
            self.wfile.write(f"data: {event}\r\n\r\n".encode())

    def _indiscreet_error(self):
        return {"error": {"message": f"{self.headers['Authorization']} is no good at {self.server.peer.url}"}}

    def _fail(self, status):
        self._send(status, self._indiscreet_error())

    # The faults.

    def crash(self):
        self._fail(500)

    def error_event(self):
        self._stream([json.dumps(self._indiscreet_error())])

    def break_off(self):
        self._stream([json.dumps({"choices": [{"delta": {"content": "0"}}]})])

    def garble(self):
        self._stream(["<html>"])

    def redirect(self):
        self._begin(307, "text/plain", Location=f"{self.server.peer.url}/elsewhere")

    def hang(self):
        self.server.peer.closing.wait()

    def trickle(self):
        self._begin(200, "text/event-stream")
        while not self.server.peer.closing.wait(0.01):
            self.wfile.write(b":")
