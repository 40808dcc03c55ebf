"""A tiny model of each family that sees images, in the words of transformers' configurations."""

from typing import NamedTuple

from .oracle_recipes import RECIPES, VOCABULARY, Recipe

PATCH = 4
# The prompt's texts are upper case, so that the small vocabulary has a token for each of their bytes.
TEXTS = ("SEE ", " AND THEN THIS ", " WHY?")  # before, between and after the two pictures
REPLY = " NO IDEA"


class VisionRecipe(NamedTuple):
    """How to make one oracle."""

    model: Recipe
    processor: str  # the prefix of transformers' image processor
    processing: dict  # its settings
    special_tokens: tuple  # They end the vocabulary. Image rows take the first one's places.
    placeholder: str  # what the chat template writes for an image
    image_tokens: int | None = None  # the bound that gives the processor's sizes
    written: dict | None = None  # settings of the mmproj file that the converter leaves implied


def token_ids(special_tokens):
    """The id of each special token. The vocabulary's very last token ends a text."""
    return {token: VOCABULARY - 2 - index for index, token in enumerate(special_tokens)}


def _model(family, text, tower, more=None, gains=(), **settings):
    narrow = {"hidden_size": 32, "intermediate_size": 32}
    beside_text = {"vision_config": tower, "image_token_id": VOCABULARY - 2, **settings}
    return Recipe(family, text.settings | narrow | (more or {}), (*text.gains, *gains), beside_text)


_NORMALIZED = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
_RAW = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
# As in the real towers, 32 doesn't divide the MLP's size, nor 16 a head's.
_TOWER = {"hidden_size": 48, "intermediate_size": 40, "patch_size": PATCH}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_SMALL_KERNELS = (("patch_embedding.weight", 0.3), ("patch_embed.proj.weight", 0.2))

_IDEFICS_TILES = tuple(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3))
_QWEN_TOKENS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
_QWEN_TOWER = _TOWER | {"hidden_size": 16, "num_heads": 2, "num_position_embeddings": 25, "out_hidden_size": 32}
_QWEN_PIXELS = {"shortest_edge": 12 * (2 * PATCH) ** 2, "longest_edge": 20 * (2 * PATCH) ** 2}
_GEMMA4_TOKENS = ("<|image|>", "<|image>", "<image|>")
_GEMMA4_TOKEN_BUDGET = 20  # An image is then longer than the text model's window.
_GEMMA4_TOWER = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 64}
_TWO_WAY = {"use_bidirectional_attention": "vision", "pad_token_id": 0}


def _qwen(family, text, deepstack, more=None):
    tower = _QWEN_TOWER | {"depth": len(deepstack) + 1, "deepstack_visual_indexes": deepstack}
    marks = {"vision_start_token_id": VOCABULARY - 3, "vision_end_token_id": VOCABULARY - 4}
    return VisionRecipe(
        _model(family, text, tower, more, _SMALL_KERNELS, **marks),
        "Qwen2VL",
        _NORMALIZED | {"patch_size": PATCH, "size": _QWEN_PIXELS},
        _QWEN_TOKENS,
        "<|vision_start|><|image_pad|><|vision_end|>",
        written={"image_min_pixels": _QWEN_PIXELS["shortest_edge"], "image_max_pixels": _QWEN_PIXELS["longest_edge"]},
    )


def _gemma4(model, **sizes):
    processing = _RAW | sizes | {"max_soft_tokens": _GEMMA4_TOKEN_BUDGET}
    return VisionRecipe(model, "Gemma4", processing, _GEMMA4_TOKENS, "<|image|>", _GEMMA4_TOKEN_BUDGET)


_QWEN3VL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GEMMA4_DENSE = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_double_wide_mlp": False}

VISION_RECIPES = {
    "idefics3": VisionRecipe(
        _model(
            "Idefics3",
            RECIPES["qwen2"],
            _SIGLIP | {"image_size": 4 * PATCH},
            {"model_type": "llama"},
            _SMALL_KERNELS,
            scale_factor=2,
            pad_token_id=0,
        ),
        "Idefics3",
        _NORMALIZED | {"size": {"longest_edge": 12 * PATCH}, "max_image_size": {"longest_edge": 4 * PATCH}},
        ("<image>", "<fake_token_around_image>", "<global-img>", *_IDEFICS_TILES),
        "<image>",
    ),
    "qwen35": _qwen("Qwen3_5", RECIPES["qwen35"], [], {"mtp_num_hidden_layers": 0}),
    "qwen3vl": _qwen("Qwen3VL", RECIPES["qwen3vl"], [0, 1], {"num_hidden_layers": 3}),
    "qwen3vlmoe": _qwen("Qwen3VLMoe", RECIPES["qwen3vl"], [0], _QWEN3VL_EXPERTS),
    "gemma3": VisionRecipe(
        _model(
            "Gemma3",
            RECIPES["gemma3"],
            _SIGLIP | {"image_size": 6 * PATCH, "vision_use_head": False},
            {"head_dim": 16, "query_pre_attn_scalar": 16},
            _SMALL_KERNELS,
            mm_tokens_per_image=9,
        ),
        "Gemma3",
        _NORMALIZED | {"size": {"height": 6 * PATCH, "width": 6 * PATCH}, "image_seq_length": 9},
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
        "<start_of_image>",
    ),
    "gemma4": _gemma4(
        _model("Gemma4", RECIPES["gemma4"], _GEMMA4_TOWER | {"standardize": True}, _GEMMA4_DENSE | _TWO_WAY),
        patch_size=PATCH,
    ),
    "gemma4.per-layer": _gemma4(
        _model("Gemma4", RECIPES["gemma4"], _GEMMA4_TOWER | {"use_clipped_linears": True}, {"pad_token_id": 0}),
        patch_size=PATCH,
    ),
    # Its own processor needs torchvision. It merges 3 by 3 patches, which gives the same rows as these wider ones.
    "gemma4.unified": _gemma4(
        _model(
            "Gemma4Unified",
            RECIPES["gemma4"],
            {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 32, "output_proj_dims": 32},
            _GEMMA4_DENSE | _TWO_WAY,
            audio_config={"audio_embed_dim": 8},
        ),
        patch_size=6,
        pooling_kernel_size=1,
    ),
}
