"""Bounds on images' pixels, which are outside the budget. A file of a few bytes can have millions of them."""

import threading
import weakref

import numpy as np

from ...vision.interface import CheckedImage, Projector, Tiles

MOST_WAITING_BYTES = 64 << 20

_decoding_lock = threading.Lock()


def decode_in_turn(projector: Projector, image: CheckedImage) -> Tiles:
    """The whole process decodes one image at a time, because the largest takes most of a gigabyte."""
    with _decoding_lock:
        return projector.decode(image)


class WaitingPixels:
    """Counts the tiles that wait with all of an engine's requests, for as long as anything holds them."""

    def __init__(self) -> None:
        self._tiles: list[weakref.ref[np.ndarray]] = []
        self._lock = threading.Lock()

    def admit(self, tiles: Tiles) -> bool:
        """Whether these may wait too. If not, their image is decoded again when its turn comes."""
        with self._lock:
            held = [tile for reference in self._tiles if (tile := reference()) is not None]
            if sum(tile.nbytes for tile in (*held, *tiles)) > MOST_WAITING_BYTES:
                return False
            self._tiles = [weakref.ref(tile) for tile in (*held, *tiles)]
            return True
