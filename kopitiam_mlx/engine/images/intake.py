"""Taking the images out of a chat, and checking them. This runs in the caller's thread."""

import base64
import hashlib
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from ...chat.images import image_mark
from ...chat.messages import NOT_TEXT, Chat, Message, Part, text_of
from ...errors import InputError
from ...graph.nodes import TwoWay
from ...models.interface import Model
from ...models.running.image_runner import ImageRunner
from ...runner.interface import Runner
from ...support.arithmetic import round_up
from ...vision.interface import CheckedImage, ImageError, Projector, Tiles
from .pixels import WaitingPixels, decode_in_turn
from .prompt import ImageRun, PromptImages

MAX_IMAGES = 32  # in one prompt
DROPPED_TOGETHER = 16  # Dropping an image changes the prompt from there on, so it is done seldom.
TOO_OLD = "[an older image was left out here]"
_DIGESTS_REMEMBERED = 4096
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class Vision(NamedTuple):
    """How a model sees images. If it has no projector, `refusal` says why."""

    projector: Projector | None = None
    two_way: TwoWay = TwoWay.NONE
    has_mrope: bool = False
    refusal: str = "no matching mmproj file was found beside it; see --mmproj"


def vision_of(model: Model, runner: Runner) -> Vision:
    """How a model sees images on this runner."""
    runtime = model.runtime
    if runtime.projector is None:
        return Vision(refusal=runtime.projector_refusal or Vision().refusal)
    if not isinstance(runner, ImageRunner):
        return Vision(refusal="it has been changed so that it runs as mlx-lm's layers")
    two_way = model.description.definition.two_way_layers if runtime.projector.is_two_way else TwoWay.NONE
    return Vision(runtime.projector, two_way, model.description.has_mrope)


@dataclass
class MarkedChat:
    """A chat of only text, in which a mark stands for each of these images."""

    chat: Chat
    images: list[CheckedImage] = field(default_factory=list)
    decoded: dict[bytes, Tiles] = field(default_factory=dict)  # by digest


class ImageIntake:
    """Takes images for one model, from any thread."""

    def __init__(self, vision: Vision) -> None:
        self.vision = vision
        self._sound_digests: dict[bytes, None] = {}  # of the latest images whose pixels could be decoded
        self._lock = threading.Lock()
        self._waiting_pixels = WaitingPixels()

    def marked(self, chat: Chat, salt: str = "") -> MarkedChat:
        """Check a chat's images. Only those with the same salt share any work.

        One that can't be used is refused, or in a tool's result becomes a note: refusing would end an agent's chat.
        """
        result = MarkedChat(chat)
        image_count = chat.image_count
        if not image_count:
            return result
        dropped = round_up(max(image_count - MAX_IMAGES, 0), DROPPED_TOGETHER) if self.vision.projector else 0
        messages = []
        for message in chat.messages:
            messages.append(self._marked_message(message, result, salt, dropped))
            dropped -= message.image_count
        result.chat = structs.replace(chat, messages=messages)
        return result

    def placed(self, marked: MarkedChat, runs: Sequence[ImageRun]) -> PromptImages | None:
        """What the chat's jobs have to know, given where its images are among its tokens."""
        if not runs:
            return None
        projector = self._projector
        working_bytes = max(map(projector.working_bytes, marked.images))
        return PromptImages(
            runs, self.vision.two_way, self.vision.has_mrope, projector.weight_bytes + working_bytes, marked.decoded
        )

    def check_header(self, data: bytes) -> None:
        """Refuse an image file that a chat would be refused for, as far as its header shows."""
        self._projector.check(data)

    @property
    def _projector(self) -> Projector:
        if self.vision.projector is None:
            raise InputError(f"this model takes only text, not an image: {self.vision.refusal}")
        return self.vision.projector

    def _marked_message(self, message: Message, marked: MarkedChat, salt: str, dropped: int) -> Message:
        """Its first `dropped` images are too old. A newline parts two texts, and nothing parts an image from one."""
        if not isinstance(message.content, list):
            return message
        pieces: list[str] = []
        follows_text = False
        for part in message.content:
            piece: str | CheckedImage
            if part.is_image:
                piece = TOO_OLD if dropped > 0 else self._image_or_note(part, message.role, marked, salt)
                dropped -= 1
            else:
                piece = text_of([part])
            if isinstance(piece, str):
                pieces.append(f"\n{piece}" if follows_text else piece)
            else:
                pieces.append(image_mark(len(marked.images)))
                marked.images.append(piece)
            follows_text = isinstance(piece, str)
        return structs.replace(message, content="".join(pieces))

    def _image_or_note(self, part: Part, role: str, marked: MarkedChat, salt: str) -> CheckedImage | str:
        if role == "tool" and self.vision.projector is None:
            return NOT_TEXT
        if role not in ("user", "tool"):
            raise InputError(f"an image may be in a user's message or a tool's result, not in the role {role[:40]!r}")
        try:
            return self._checked(self._projector, _bytes_of(part), marked, salt)
        except ImageError as error:
            if role == "tool":
                return f"[an image was left out here: {error}]"
            raise

    def _checked(self, projector: Projector, data: bytes, marked: MarkedChat, salt: str) -> CheckedImage:
        """A new image is decoded now, so that damage is found before a reply starts. One that is sent again isn't."""
        image = projector.check(data)
        image = replace(image, digest=hashlib.sha256(image.digest + ascii(salt).encode()).digest())
        if image.digest not in self._sound_digests:
            tiles = decode_in_turn(projector, image)
            if self._waiting_pixels.admit(tiles):
                marked.decoded[image.digest] = tiles
            self._remember_sound(image.digest)
        return image

    def _remember_sound(self, digest: bytes) -> None:
        with self._lock:
            self._sound_digests[digest] = None
            if len(self._sound_digests) > _DIGESTS_REMEMBERED:
                del self._sound_digests[next(iter(self._sound_digests))]


def _bytes_of(part: Part) -> bytes:
    """An image's own bytes. Nothing is ever fetched or opened here."""
    if part.image is not None:
        return part.image
    header = _DATA_URL.match(part.url)
    if not header:
        raise ImageError("an image must be inline, as a base64 data: URL; no other URL or path is opened")
    try:
        return base64.b64decode(f"{part.url[header.end() :]}==")  # Some clients leave out the padding.
    except ValueError:
        raise ImageError("an image's data isn't valid base64") from None
