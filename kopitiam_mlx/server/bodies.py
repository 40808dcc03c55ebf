"""The limits on a request's body. An agent sends all its screenshots again on every turn, so images get more room."""

import string

from .failures import Refusal

MOST_BODY_BYTES = 16 << 20
MOST_BODY_BYTES_WITH_IMAGES = 128 << 20
MOST_EXTRA_BYTES = 512 << 20  # that all the requests in progress may have together, beyond `MOST_BODY_BYTES` each
_BLOCK_BYTES = 4096
_BASE64_IN_JSON = (string.ascii_letters + string.digits + "+/=\\").encode()  # Some encoders escape a slash.


class BodyLimits:
    """What one server allows. Only its event loop uses this."""

    def __init__(self, takes_images: bool) -> None:
        self.most_bytes = MOST_BODY_BYTES_WITH_IMAGES if takes_images else MOST_BODY_BYTES
        self.free_extra_bytes = MOST_EXTRA_BYTES

    def check_size(self, size: int) -> None:
        """Refuse a body of this size, if it is too large."""
        if size > self.most_bytes:
            raise Refusal(413, f"the body is over the limit of {self.most_bytes:,} bytes")


class BodyMeter:
    """Holds one body to the limits as it arrives. `release` gives back its share of what all requests have."""

    def __init__(self, limits: BodyLimits) -> None:
        self._limits = limits
        self._extra_bytes = 0
        self._scanned_bytes = 0
        self._bytes_beside_images = 0

    def check(self, data: bytearray) -> None:
        """Check all that has come so far. The extra room is only for base64, since other JSON is slow to decode."""
        self._limits.check_size(len(data))
        more_extra_bytes = len(data) - MOST_BODY_BYTES - self._extra_bytes
        if more_extra_bytes <= 0:
            return
        if more_extra_bytes > self._limits.free_extra_bytes:
            raise Refusal(503, "the server is holding too many large requests; try again soon")
        self._limits.free_extra_bytes -= more_extra_bytes
        self._extra_bytes += more_extra_bytes

        for start in range(self._scanned_bytes, len(data), _BLOCK_BYTES):
            block = data[start : start + _BLOCK_BYTES]
            if block.translate(None, _BASE64_IN_JSON):
                self._bytes_beside_images += len(block)
        self._scanned_bytes = len(data)
        if self._bytes_beside_images > MOST_BODY_BYTES:
            raise Refusal(413, f"beside its images, the body is over the limit of {MOST_BODY_BYTES:,} bytes")

    def release(self) -> None:
        """Note that the request is over."""
        self._limits.free_extra_bytes += self._extra_bytes
        self._extra_bytes = 0
