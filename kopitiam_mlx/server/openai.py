"""mlx-lm's OpenAI-compatible server, held to one model and closed to other web origins."""

import argparse
import contextlib
import functools
import ipaddress
import json
import math
import socket
import sys
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from mlx_lm import server
from mlx_lm.models.cache import LRUPromptCache

from ..engine.prompts import reply_room
from ..errors import InputError, ModelFileError
from ..models.adapter import server_bases
from ..models.logits import non_finite_error

MAX_BODY_BYTES = 16 << 20
MAX_STOP_CHARACTERS = 4096
# The keyword arguments of `apply_chat_template` itself, as opposed to variables for the template.
_RESERVED_TEMPLATE_ARGUMENTS = {
    *("chat_template", "conversation", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("model", "adapter_path", "draft_model", "chat_template", "kv_bits", "prompt_cache_bytes")),
    **dict.fromkeys(("pipeline", "trust_remote_code"), False),
    "chat_template_args": {},
    "decode_concurrency": 32,
    "prompt_concurrency": 8,
    "prefill_step_size": 2048,
    "kv_group_size": 64,
    "quantized_kv_start": 0,
    "num_draft_tokens": 0,
    "max_tokens": 512,
    "temp": 0.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
}


class _OneModel(server.ModelProvider):
    def __init__(self, model: Any, tokenizer: Any, name: str, origins: Sequence[str]) -> None:
        super().__init__(argparse.Namespace(**_DEFAULTS, allowed_origins=list(origins)))
        self.model, self.tokenizer, self.model_key, self.is_batchable = model, tokenizer, name, True

    def load(self, *_: Any) -> tuple[Any, Any]:
        return self.model, self.tokenizer


_BaseGenerator, _BaseHandler = server_bases()


class _Generator(_BaseGenerator):  # type: ignore[misc,valid-type]
    def on_prompt(self, prompt: list[int], options: Any) -> None:
        options.max_tokens = reply_room(len(prompt), self.model_provider.model.description.context, options.max_tokens)

    def generate(self, *arguments: Any, **options: Any) -> tuple[Any, Iterator[Any]]:
        def finite(response: Any) -> Any:
            if math.isnan(response.logprob):
                raise non_finite_error()
            return response

        context, responses = super().generate(*arguments, **options)
        return context, map(finite, responses)


class _Refusal(Exception):
    """A status and a message."""


class _Handler(_BaseHandler):  # type: ignore[misc,valid-type]
    timeout = 120  # seconds of silence from a client

    @property
    def provider(self) -> _OneModel:
        return self.response_generator.model_provider

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A client that hangs up has only cancelled its request.
            super().handle()

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        allowed, origin = self.provider.cli_args.allowed_origins, self.headers.get("Origin")
        length = self.headers.get("Content-Length", "0")
        # Leaving out CORS headers would only hide the answer from a page. This stops its request from running.
        if origin is not None and origin not in allowed and "*" not in allowed:
            self._reply_error(403, "this web origin isn't allowed; see --allow-origin")
        elif _is_loopback(self.server.server_address[0]) and not _names_this_machine(self.headers.get("Host")):
            self._reply_error(403, "a server on loopback answers only to localhost")  # against DNS rebinding
        elif not (length.isdecimal() and len(length) < 20):
            self._reply_error(400, "Content-Length is not a number")
        elif int(length) > MAX_BODY_BYTES:
            self._reply_error(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
        else:
            return True
        return False

    def do_POST(self) -> None:
        try:
            super().do_POST()
        except _Refusal as refusal:
            self._reply_error(*refusal.args)
        except ModelFileError as error:
            if self.stream:  # Its status has been sent.
                self.wfile.write(f"data: {json.dumps({'error': {'message': str(error)}})}\n\n".encode())
            else:
                self._headers_buffer: list[bytes] = []  # http.server's: a status that hasn't been sent yet
                self._reply_error(500, str(error))
        except (RecursionError, OverflowError, TypeError, ValueError) as error:
            self._reply_error(400, f"the body isn't a usable request: {error}")

    def validate_model_parameters(self) -> None:
        """Also refuses what would raise in the generation thread, which serves everyone and isn't restarted."""
        self.requested_model, self.requested_draft_model, self.adapter = self.provider.model_key, None, None
        super().validate_model_parameters()
        vocabulary, stop = len(self.provider.tokenizer), self.body.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop
        numbers = self.temperature, self.top_p, self.min_p, self.repetition_penalty, self.presence_penalty
        numbers += self.frequency_penalty, self.xtc_probability, *(self.logit_bias or {}).values()
        arguments = self.chat_template_kwargs or {}
        _require(all(map(math.isfinite, numbers)), "sampling options must be finite")
        _require(0 <= self.xtc_threshold <= 0.5, "xtc_threshold must be from 0 to 0.5")
        _require(self.top_k < vocabulary, f"top_k must be under {vocabulary}")
        _require(all(0 <= token < vocabulary for token in self.logit_bias or ()), "logit_bias names an unknown token")
        _require(0 <= (self.seed or 0) < 2**64, "seed must be from 0 to 2**64 - 1")
        sizes = self.repetition_context_size, self.presence_context_size, self.frequency_context_size
        _require(max(sizes) < 2**31, "a penalty's context size is too large")
        _require(isinstance(stops, list) and all(isinstance(text, str) and text for text in stops), "stop must be text")
        _require(len("".join(stops).encode()) <= MAX_STOP_CHARACTERS, "the stop texts are too long")
        _require(isinstance(self.stream_options or {}, dict), "stream_options must be an object")
        _require(
            isinstance(arguments, dict) and not arguments.keys() & _RESERVED_TEMPLATE_ARGUMENTS,
            "chat_template_kwargs may hold only the template's variables",
        )

    def handle_chat_completions(self) -> Any:
        messages = self.body.get("messages")
        _require(isinstance(messages, list) and bool(messages), "messages must be a list, and not empty")
        for message in messages:
            _require(isinstance(message, dict) and isinstance(message.get("role"), str), "each message needs a role")
            content = message.get("content") or ""
            only_text = isinstance(content, list) and all(_is_text_part(part) for part in content)
            _require(only_text or isinstance(content, str), "this model takes only text")
        return super().handle_chat_completions()

    def handle_text_completions(self) -> Any:
        _require(isinstance(self.body.get("prompt"), str), "prompt must be text")
        return super().handle_text_completions()

    def on_status(self, status_code: int) -> None:
        """Takes over mlx-lm's error replies, whose shape OpenAI's clients can't read a message from."""
        if self.command == "POST" and status_code >= 400:
            cause = sys.exception()
            # It also answers 404 when a prompt is refused, taking that for a model that wasn't found.
            raise _Refusal(400 if cause else status_code, str(cause or HTTPStatus(status_code).phrase))

    def handle_models_request(self) -> None:
        model = {"id": self.provider.model_key, "object": "model", "created": self.created, "owned_by": "local"}
        self._reply(
            200, model if self.path.removeprefix("/v1/models").strip("/") else {"object": "list", "data": [model]}
        )

    def _reply_error(self, status: int, message: str) -> None:
        self._reply(status, {"error": {"message": message, "type": "invalid_request_error"}})

    def _reply(self, status: int, body: dict[str, Any]) -> None:
        self.start_json(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _is_loopback(address: Any) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _names_this_machine(host: str | None) -> bool:
    try:
        name = urlsplit(f"//{host or 'localhost'}").hostname
    except ValueError:
        return False
    return name == "localhost" or _is_loopback(name)


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, host: str, port: int) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__(address, _Handler)  # type: ignore[arg-type]


def listen(host: str, port: int) -> ThreadingHTTPServer:
    """Take the port first, so that a clash is found before the model is loaded."""
    try:
        return _HttpServer(host, port)
    except (OSError, UnicodeError) as error:
        raise InputError(f"can't listen on {host} port {port}: {getattr(error, 'strerror', error)}") from error


@contextlib.contextmanager
def serving(http: ThreadingHTTPServer, model: Any, tokenizer: Any, name: str, origins: Sequence[str]) -> Iterator[None]:
    """While this is open, `http.serve_forever()` answers with the model."""
    generator = _Generator(_OneModel(model, tokenizer, name, origins), LRUPromptCache(10))
    http.RequestHandlerClass = functools.partial(_Handler, generator, system_fingerprint="kopitiam-mlx")
    try:
        yield
    finally:
        generator.stop_and_join()
