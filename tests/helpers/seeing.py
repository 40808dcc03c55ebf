"""Chats with images, for the tiny models that see."""

import base64
import io

import numpy as np
from PIL import Image


def picture(seed, size=(48, 24)):
    """A PNG of random colours."""
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


def encoded_picture(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded_picture(data)}"


def message(*pieces, role="user"):
    """A message of texts and of images in any form that `Engine.chat` takes."""
    parts = [
        {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image", "image": piece}
        for piece in pieces
    ]
    return {"role": role, "content": parts}


def counted_calls(monkeypatch, owner, name):
    """A list that gets the arguments of each later call of this method."""
    calls = []
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls
