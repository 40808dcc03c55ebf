"""A real model that sees images, beside transformers."""

import numpy as np
import pytest
from PIL import ExifTags, Image

import kopitiam_mlx as km

from ..helpers.smolvlm import drawing, smolvlm, transformers_replies
from ..helpers.vision_oracle import image_bytes

pytestmark = pytest.mark.peer
QUESTION = "What shape and what word do you see?"
PICTURES = {
    "wide": drawing((700, 300), "HELLO"),
    "tall": drawing((150, 650), "TEA", "blue", "rectangle"),
    "retina": drawing((2880, 1200), "COFFEE", "green"),
}


def engine_with(projector_quant):
    return km.Engine(*km.load(smolvlm("F16"), backend="cpu", mmproj=smolvlm(projector_quant, mmproj=True)))


@pytest.fixture(scope="module")
def engine():
    with engine_with("F16") as opened:
        yield opened


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for name, picture in PICTURES.items():
        picture.save(folder / f"{name}.png")
    replies = transformers_replies(QUESTION, [folder / f"{name}.png" for name in PICTURES])
    return dict(zip(PICTURES, replies, strict=True))


def reply_to(engine, data, max_tokens=60):
    content = [{"type": "image", "image": data}, {"type": "text", "text": QUESTION}]
    return engine.chat([{"role": "user", "content": content}], temperature=0, max_tokens=max_tokens).wait()


@pytest.mark.parametrize("name", PICTURES)
def test_the_greedy_reply_is_transformers(engine, theirs, name):
    reply = reply_to(engine, image_bytes(PICTURES[name]), theirs[name]["reply_tokens"])
    assert reply.usage.prompt_tokens == theirs[name]["prompt_tokens"]
    assert reply.text.strip() == theirs[name]["text"].strip()


def test_a_phones_sideways_jpeg_is_read(engine):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = Image.fromarray(np.rot90(np.asarray(PICTURES["wide"])))
    assert "hello" in reply_to(engine, image_bytes(sideways, "JPEG", exif=exif)).text.lower()


def test_a_q8_0_projector_reads_the_word_too():
    with engine_with("Q8_0") as engine:
        assert "hello" in reply_to(engine, image_bytes(PICTURES["wide"])).text.lower()
