"""Images through each API, and the limits on them."""

import contextlib

import pytest

from kopitiam_mlx.server import bodies

from ..helpers.seeing import data_url, encoded_picture, picture
from ..helpers.servers import CHAT, last_prompt, our_server, wait_until
from ..helpers.vision_oracle import vision_oracle

PICTURE = picture(0)
IMAGE = "<|vision_start|>" + "<|image_pad|>" * 18 + "<|vision_end|>"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
ROUTES = [CHAT, MESSAGES, RESPONSES]


@pytest.fixture(scope="module")
def server():
    with contextlib.ExitStack() as stack:
        yield our_server(stack, vision_oracle("qwen3vl").path)


def parts(route, image):
    """A text, an image and a text, in one API's shapes. The image is a file's bytes, or a URL."""
    url = image if isinstance(image, str) else data_url(image)
    source = {"type": "url", "url": url}
    if isinstance(image, bytes):
        source = {"type": "base64", "media_type": "image/png", "data": encoded_picture(image)}
    image_part = {
        CHAT: {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        MESSAGES: {"type": "image", "source": source},
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
    }[route]
    text_type = "input_text" if route == RESPONSES else "text"
    return [{"type": text_type, "text": "SEE"}, image_part, {"type": text_type, "text": "WHY?"}]


def from_user(route, image):
    return [{"role": "user", "content": parts(route, image)}]


def from_tool(route, image):
    content = parts(route, image)
    result = {
        CHAT: {"role": "tool", "tool_call_id": "1", "content": content},
        MESSAGES: {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]},
        RESPONSES: {"type": "function_call_output", "call_id": "1", "output": content},
    }[route]
    return [{"role": "user", "content": "GO"}, result]


def post(server, route, messages, **more):
    if route == RESPONSES:
        return server.http.post(route, json={"input": messages, "max_output_tokens": 1, **more})
    return server.http.post(route, json={"messages": messages, "max_tokens": 1, **more})


@pytest.fixture
def on_disk(tmp_path):
    path = tmp_path / "private.png"
    path.write_bytes(PICTURE)
    return path


@pytest.mark.parametrize("sender", [from_user, from_tool])
@pytest.mark.parametrize("route", ROUTES)
def test_an_image_takes_its_place_in_the_prompt(server, monkeypatch, route, sender):
    prompt = last_prompt(server, monkeypatch)
    assert post(server, route, sender(route, PICTURE)).status_code == 200
    assert f"SEE{IMAGE}WHY?" in prompt()


@pytest.mark.parametrize("form", ["{path}", "file://{path}", "http://127.0.0.1:{port}/health"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_url_or_a_path_is_refused(server, on_disk, route, form):
    response = post(server, route, from_user(route, form.format(path=on_disk, port=server.port)))
    assert response.status_code == 400
    assert "must be inline" in response.text


@pytest.mark.parametrize("image", [b"not an image", PICTURE[:200]], ids=["no header", "cut off"])
def test_a_damaged_image_is_refused_before_a_stream_starts(server, image):
    assert post(server, CHAT, from_user(CHAT, image), stream=True).status_code == 400


@pytest.mark.parametrize("route", ROUTES)
def test_in_a_tools_result_either_becomes_a_note(server, monkeypatch, on_disk, route):
    prompt = last_prompt(server, monkeypatch)
    for image in (str(on_disk), PICTURE[:200]):
        assert post(server, route, from_tool(route, image)).status_code == 200
        assert "SEE\n[an image was left out here: " in prompt()


def test_counted_tokens_include_the_images(server):
    counted = post(server, f"{MESSAGES}/count_tokens", from_user(MESSAGES, PICTURE)).json()["input_tokens"]
    assert counted == post(server, CHAT, from_user(CHAT, PICTURE)).json()["usage"]["prompt_tokens"]


def test_a_stored_response_keeps_its_images(server, monkeypatch):
    first = post(server, RESPONSES, from_user(RESPONSES, PICTURE)).json()
    prompt = last_prompt(server, monkeypatch)
    post(server, RESPONSES, "AND?", previous_response_id=first["id"])
    assert IMAGE in prompt()


def test_the_server_says_whether_its_model_sees(server, counting):
    for clients, inputs in ((server, ["text", "image"]), (counting, ["text"])):
        assert clients.http.get("/props").json()["modalities"]["vision"] == ("image" in inputs)
        assert clients.http.get("/v1/models").json()["data"][0]["architecture"]["input_modalities"] == inputs


@pytest.fixture
def small_limit(monkeypatch):
    """It stands for the limit of a model that takes only text."""
    monkeypatch.setattr(bodies, "MOST_BODY_BYTES", 50_000)


LARGE = from_user(CHAT, picture(1, (400, 200)))


def test_images_may_pass_the_usual_limit_on_a_body(server, small_limit):
    assert post(server, CHAT, LARGE).status_code == 200


def test_nothing_else_may(server, small_limit):
    assert post(server, CHAT, LARGE, padding=[[]] * 30_000).status_code == 413


def test_large_bodies_share_one_allowance_and_give_it_back(server, small_limit, monkeypatch):
    limits = server.service.body_limits
    wait_until(lambda: limits.free_extra_bytes == bodies.MOST_EXTRA_BYTES)  # A share comes back after its answer.
    monkeypatch.setattr(limits, "free_extra_bytes", 400_000)
    assert post(server, CHAT, LARGE * 2).status_code == 503
    assert [post(server, CHAT, LARGE).status_code for _ in range(2)] == [200, 200]
