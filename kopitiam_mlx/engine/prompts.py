"""Fitting a prompt and its reply into a model's context."""

from ..errors import InputError


def reply_room(prompt_tokens: int, context: int, wanted: int) -> int:
    """How many tokens the reply may have."""
    if not prompt_tokens:
        raise InputError("the prompt is empty")
    if prompt_tokens >= context:
        raise InputError(f"the prompt has {prompt_tokens:,} tokens, which leaves no room in the context of {context:,}")
    return min(wanted, context - prompt_tokens)
