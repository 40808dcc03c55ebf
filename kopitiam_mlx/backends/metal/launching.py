"""Making a kernel that has no weights from its `.metal` file."""

import hashlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from . import variants

MOST_BUFFERS = 31  # Metal's limit on a kernel's inputs and outputs together


def kernel_from(name: str, inputs: Sequence[str], outputs: Sequence[str], header: str, opening: str) -> Any:
    """MLX's launchable kernel, whose body is `opening` and then the file of this name."""
    header = variants.stripped(header)
    body = variants.stripped(opening + variants.source(name))
    digest = hashlib.sha256((header + body).encode()).hexdigest()[:12]
    return mx.fast.metal_kernel(f"kopitiam_{name}_{digest}", inputs, outputs, body, header)
