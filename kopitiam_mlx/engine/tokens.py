"""The loop that generates tokens."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Sequence

import mlx.core as mx

from ..models.logits import non_finite_error
from ..models.sequences import TokenSequence
from ..support import host

Sampler = Callable[[mx.array], mx.array]  # from log-probabilities `[1, vocabulary]` to a token `[1]`
Processor = Callable[[mx.array, mx.array], mx.array]  # from the tokens so far and logits to logits
CLEAR_EVERY = 256  # tokens; as the cache grows, MLX would keep every smaller buffer that it has had


def greedy(log_probabilities: mx.array) -> mx.array:
    return mx.argmax(log_probabilities, axis=-1)


def generate_tokens(
    sequence: TokenSequence,
    prompt: list[int],
    count: int,
    sampler: Sampler = greedy,
    processors: Sequence[Processor] = (),
) -> Generator[int, None, None]:
    """The next `count` tokens. The sequence may hold the start of the prompt already, but not all of it."""
    history = mx.array(prompt[: sequence.length], mx.uint32)

    def step(ids: mx.array) -> tuple[mx.array, mx.array]:
        nonlocal history
        logits = sequence.advance(ids)
        history = mx.concatenate([history, ids]) if processors else history
        for process in processors:
            logits = process(history, logits)
        total = mx.logsumexp(logits, keepdims=True)
        mx.async_eval(token := sampler(logits - total).astype(mx.uint32), total)
        return token, total

    with _wired():
        token, total = step(mx.array(prompt[sequence.length :], mx.uint32))
        for left in reversed(range(count)):
            following = step(token) if left and sequence.is_lazy else None  # The GPU has work while this one is read.
            if not math.isfinite(total.item()):  # type: ignore[arg-type]
                raise non_finite_error()
            yield token.item()  # type: ignore[misc]
            if sequence.length % CLEAR_EVERY == 0:
                mx.clear_cache()
            if left:
                token, total = following or step(token)


@contextlib.contextmanager
def _wired() -> Iterator[None]:
    """Without this, macOS may page a large model out between tokens."""
    metal = host.current.metal
    earlier = mx.set_wired_limit(metal.working_set or 0) if metal else None
    try:
        yield
    finally:
        mx.synchronize()
        if earlier is not None:
            mx.set_wired_limit(earlier)
