"""A file's tokenizer as mlx-lm's `TokenizerWrapper`, around one of transformers'."""

import importlib
from typing import Any

import tokenizers
from mlx_lm import tokenizer_utils
from transformers import PreTrainedTokenizerFast

from ..interface import EngineTokenizer, Tokenizer
from .streaming import Detokenizer

_STAGES = ("model", "normalizer", "pre_tokenizer", "post_processor", "decoder")


def wrapped_for_mlx_lm(ours: EngineTokenizer) -> Tokenizer:
    """A tokenizer with mlx-lm's and transformers' methods, which shares this one's merges."""
    fast = _transformers_tokenizer(ours)
    vocabulary = ours.vocabulary
    detokenizer = Detokenizer(vocabulary)
    wrapper = tokenizer_utils.TokenizerWrapper(fast, lambda _: detokenizer, ours.eos_token_ids, **_tool_calling(fast))
    wrapper.vocabulary = vocabulary
    detokenizer.tool_call_start = wrapper.tool_call_start
    detokenizer.tool_call_end = wrapper.tool_call_end
    markers = (wrapper.think_start, wrapper.think_end, wrapper.tool_call_start, wrapper.tool_call_end)
    detokenizer.markers = [marker for marker in markers if marker]
    return wrapper


def _transformers_tokenizer(ours: EngineTokenizer) -> PreTrainedTokenizerFast:
    # transformers copies the tokenizer that it is given, so it gets an empty one, and we fill the copy.
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    fast = PreTrainedTokenizerFast(tokenizer_object=empty, clean_up_tokenization_spaces=False)
    source = ours.backend_tokenizer
    for stage in _STAGES:
        setattr(fast.backend_tokenizer, stage, getattr(source, stage))
    fast.backend_tokenizer.add_tokens(list(source.get_added_tokens_decoder().values()))
    fast.bos_token = ours.bos_token
    fast.eos_token = ours.eos_token
    fast.chat_template = ours.chat_template
    return fast


def _tool_calling(tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    """The arguments that give `TokenizerWrapper` mlx-lm's own parser for this template's tool calls, if it has one."""
    name = tokenizer_utils._infer_tool_parser(tokenizer)
    if name is None:
        return {}
    parser = importlib.import_module(f"mlx_lm.tool_parsers.{name}")
    return {
        "tool_parser": parser.parse_tool_call,
        "tool_call_start": parser.tool_call_start,
        "tool_call_end": parser.tool_call_end,
    }
