"""The page that a browser gets at the server's address. It has no script, and loads nothing."""

import html
import json
import shlex
import string

from starlette.responses import HTMLResponse, Response

from ..support.text import byte_size, counted, printable
from .exchange import Exchange
from .served import ModelState, ServedModel

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
_PAGE = string.Template("""\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>kopitiam-mlx</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: 0.3rem 1rem 0.3rem 0; border-bottom: 1px solid #8884; }
.number { text-align: right; white-space: nowrap; }
code { overflow-wrap: anywhere; }
pre { background: #8882; padding: 0.8rem; overflow-x: auto; }
</style>
<h1>kopitiam-mlx</h1>
<h2>Models</h2>
<p>$choosing</p>
<table>
<tr><th>Name<th>State<th>Input<th class="number">Weights<th class="number">Context
$rows
</table>
<h2>Connect a client</h2>
<table>
<tr><th>API<th>Base URL
<tr><td>OpenAI's<td><code>$address/v1</code>
<tr><td>Anthropic's and Ollama's<td><code>$address</code>
</table>
<p>$key</p>
<pre>$example</pre>
</html>
""")


async def page(exchange: Exchange, needs_key: bool) -> Response:
    """Handle `GET /`."""
    models = exchange.service.pool.models
    address = f"http://{exchange.request.headers.get('host', 'localhost')}"
    is_alone = len(models) == 1
    text = _PAGE.substitute(
        choosing="It answers to any name." if is_alone else "A request names its model, which is loaded on first use.",
        rows="\n".join(map(_row, models)),
        address=_text(address),
        key="A client must give the server's API key."
        if needs_key
        else "If a client asks for an API key, any will do.",
        example=html.escape(_example(address, models[0].name, needs_key)),
    )
    return HTMLResponse(text, headers=_HEADERS)


def _row(model: ServedModel) -> str:
    names = "<br>".join(f"<code>{_text(name)}</code>" for name in model.names)
    inputs = "text, images" if model.has_vision else "text"
    weights = byte_size(model.memory_bytes) if model.memory_bytes else ""
    context = f"{model.context:,}" if model.context else ""
    return (
        f'<tr><td>{names}<td>{_text(_state(model))}<td>{inputs}<td class="number">{weights}<td class="number">{context}'
    )


def _state(model: ServedModel) -> str:
    if model.state is ModelState.FAILED:
        return f"failed: {model.failure}"
    return f"answering {counted(model.requests, 'request')}" if model.requests else model.state


def _example(address: str, name: str, needs_key: bool) -> str:
    body = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hello"}]})
    lines = [f"curl {shlex.quote(printable(address) + '/v1/chat/completions')}", f"-d {shlex.quote(body)}"]
    if needs_key:
        lines.insert(1, '-H "Authorization: Bearer $KOPITIAM_API_KEY"')
    return " \\\n  ".join(lines)


def _text(value: str) -> str:
    return html.escape(printable(value))
