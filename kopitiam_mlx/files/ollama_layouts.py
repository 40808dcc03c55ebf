"""Translating the layouts that Ollama's converter writes into llama.cpp's, as a file is opened.

Only names and settings change, never a tensor's data. Each step looks for something that only Ollama's converter
writes or leaves out, so other files pass through as they are. A setting that isn't translated stays, and is then
refused like any other that nothing reads.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .header import LazyArray, Tensor

if TYPE_CHECKING:
    from .model import ModelFile

_ARCHITECTURES = {
    "deepseekocr": "deepseek2-ocr",
    "glm4moelite": "deepseek2",
    "gptoss": "gpt-oss",
    "nemotron_h_omni": "nemotron_h",
    "olmo3": "olmo2",
    "qwen25vl": "qwen2vl",
}
_TOWER_PREFIXES = ("v.", "mm.", "a.", "model.vision_tower.")
_DRAFT_PREFIX = "mtp."  # These draft layers have a checkpoint's names and norms, so they are left out.
_SPLITTING = "tokenizer.ggml.pre"
_EARLY_MXFP4 = 4  # Its type id. Its codes are in another order than MXFP4's.
_SCALED_GEMMA3_DEPTHS = (34, 48, 62)
_SCALED_GEMMA3_CONTEXT = 131_072
_QWEN3VL_SECTIONS = [24, 20, 20]


class _Layout:
    """A file's header while it is translated. The keys of `settings` omit the architecture's prefix."""

    def __init__(self, file: "ModelFile") -> None:
        self.file = file
        self.architecture = _ARCHITECTURES.get(file.architecture, file.architecture)
        prefix = f"{file.architecture}."
        self.metadata = dict(file.metadata)
        own_keys = [key for key in file.metadata if key.startswith(prefix)]
        self.settings = {key.removeprefix(prefix): self.metadata.pop(key) for key in own_keys}
        self.towers = {name: tensor for name, tensor in file.tensors.items() if name.startswith(_TOWER_PREFIXES)}
        others = (*_TOWER_PREFIXES, _DRAFT_PREFIX)
        self.tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(others)}

    def translated(self) -> "ModelFile":
        settings = {f"{self.architecture}.{key}": value for key, value in self.settings.items()}
        metadata = self.metadata | settings | {"general.architecture": self.architecture}
        return replace(self.file, metadata=metadata, tensors=self.tensors, towers=self.towers)

    def number(self, key: str, default: int | None = None) -> int:
        """A whole number, as the file gives it."""
        return self.file.get(f"{self.file.architecture}.{key}", int, default)

    def assume(self, defaults: Mapping[str, Any]) -> None:
        self.settings = {**defaults, **self.settings}

    def drop(self, key: str) -> None:
        self.settings.pop(key, None)

    def rename_settings(self, new_keys: Mapping[str, str]) -> None:
        """Where the file also has a new key, that one counts."""
        for old, new in new_keys.items():
            if old in self.settings:
                self.settings.setdefault(new, self.settings.pop(old))

    def rename_tensors(self, new_parts: Mapping[str, str]) -> None:
        self.tensors = renamed(self.tensors, new_parts)

    def find(self, ending: str) -> Tensor | None:
        return next((tensor for name, tensor in self.tensors.items() if name.endswith(ending)), None)

    @property
    def lacks_splitting(self) -> bool:
        """The converter writes `default` for any pre-tokenizer that it doesn't know."""
        is_bpe = self.metadata.get("tokenizer.ggml.model") == "gpt2"
        return is_bpe and self.metadata.get(_SPLITTING, "") in ("", "default")

    def assume_splitting(self, name: str) -> None:
        if self.lacks_splitting:
            self.metadata[_SPLITTING] = name


def in_llama_cpp_layout(file: "ModelFile") -> "ModelFile":
    """The file as llama.cpp's converter would have written it, with any vision or audio tower set aside."""
    stated = file.metadata.get("general.architecture")
    if not isinstance(stated, str) or not (stated in _TRANSLATIONS or stated in _ARCHITECTURES):
        return file
    layout = _Layout(file)
    _translate_shared_settings(layout)
    if stated in _TRANSLATIONS:
        _TRANSLATIONS[stated](layout)
    return layout.translated()


def renamed(tensors: Mapping[str, Tensor], new_parts: Mapping[str, str]) -> dict[str, Tensor]:
    """The tensors with each of these parts of a name replaced, in turn. A part is whole words between dots."""
    result = dict(tensors)
    for old, new in new_parts.items():
        for name in [name for name in result if f".{old}." in f".{name}."]:
            new_name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
            is_new_already = new.startswith(f"{old}.") and name.endswith(new)
            if new_name not in result and not is_new_already:
                result[new_name] = replace(result.pop(name), name=new_name)
    return result


def _translate_shared_settings(layout: _Layout) -> None:
    layout.rename_settings({"norm_top_k_prob": "expert_weights_norm"})
    if "attention.head_dim" in layout.settings:  # Its count of RoPE's dimensions ignores the size of a head.
        layout.settings["rope.dimension_count"] = layout.settings.pop("attention.head_dim")
    if layout.settings.get("rope.scaling.type") in ("", "default"):
        layout.drop("rope.scaling.type")


def _llama(layout: _Layout) -> None:
    if layout.lacks_splitting and layout.file.has_token("<|start_header_id|>"):
        layout.assume_splitting("llama-bpe")


def _llama4(layout: _Layout) -> None:
    layout.rename_settings({"attention.chunk_size": "attention.sliding_window"})
    layout.assume_splitting("llama4")


def _mistral3(layout: _Layout) -> None:
    layout.rename_settings(
        {
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        }
    )
    if layout.settings.get("rope.scaling.mscale") == 1:
        layout.drop("rope.scaling.mscale")
    layout.assume_splitting("tekken")


def _gemma2(layout: _Layout) -> None:
    if layout.metadata.get("tokenizer.ggml.model") == "llama":  # Unlike SentencePiece's default, Gemma adds no space.
        layout.metadata.setdefault("tokenizer.ggml.add_space_prefix", False)


def _gemma3(layout: _Layout) -> None:
    _gemma2(layout)
    if "dense.0.weight" in layout.tensors:
        layout.architecture = "gemma-embedding"
    own_keys = layout.settings.keys() & {"rope.local.freq_base", "rope.global.freq_base"}
    if not (layout.towers or own_keys or "attention.layer_norm_rms_epsilon" not in layout.settings):
        return
    layout.rename_settings({"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"})
    layout.assume({"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6})
    is_long = layout.number("context_length", 0) >= _SCALED_GEMMA3_CONTEXT
    if is_long or layout.number("block_count", 0) in _SCALED_GEMMA3_DEPTHS:  # The 4B and up leave out their scaling.
        layout.assume({"rope.scaling.factor": 8.0})
    if "attention.sliding_window_pattern" not in layout.settings:  # The early converter wrote Gemma 2's cap.
        layout.drop("final_logit_softcapping")
    _drop_tokens_without_rows(layout)


def _drop_tokens_without_rows(layout: _Layout) -> None:
    """Gemma 3's vocabulary ends with a token that only holds an image's place, and has no embedding."""
    embedding = layout.tensors.get("token_embd.weight")
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
        array = layout.metadata.get(key)
        if embedding and isinstance(array, LazyArray):
            layout.metadata[key] = replace(array, count=min(array.count, embedding.shape[0]))


def _gemma4(layout: _Layout) -> None:
    if layout.metadata.get("tokenizer.ggml.model") == "llama":
        layout.metadata["tokenizer.ggml.model"] = "gemma4"
    layout.rename_tensors({"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"})


def _gpt_oss(layout: _Layout) -> None:
    has_early_type = any(tensor.type_id == _EARLY_MXFP4 for tensor in layout.tensors.values())
    if has_early_type or layout.find(".ffn_gate_up_exps.weight"):  # The rows of its gate and up alternate.
        raise layout.file.unsupported("its experts are in Ollama's first layout for gpt-oss; pull the model again")
    new_parts = {"attn_out": "attn_output", "attn_sinks": "attn_sinks.weight", "ffn_norm": "post_attention_norm"}
    layout.rename_tensors(new_parts)
    layout.assume({"rope.scaling.type": "yarn"})
    layout.assume_splitting("gpt-4o")


def _glm4moelite(layout: _Layout) -> None:
    """The sizes of a head and those of the cache have each other's keys."""
    latent_size = layout.number("attention.kv_lora_rank")
    layout.settings |= {
        "attention.head_count_kv": 1,
        "attention.key_length": latent_size + layout.number("rope.dimension_count"),
        "attention.value_length": latent_size,
        "attention.key_length_mla": layout.number("attention.key_length"),
        "attention.value_length_mla": layout.number("attention.value_length"),
    }
    layout.assume_splitting("glm4")


def _lfm2(layout: _Layout) -> None:
    layout.rename_tensors({"output_norm": "token_embd_norm"})
    layout.assume_splitting("lfm2")


def _nemotron_h(layout: _Layout) -> None:
    if layout.file.architecture == "nemotron_h_omni" and layout.number("expert_count", 0):
        layout.architecture = "nemotron_h_moe"
    if latent_projection := layout.find(".ffn_latent_in.weight"):
        layout.assume({"moe_latent_size": latent_projection.shape[0]})
    layout.rename_tensors({"ffn_latent_in": "ffn_latent_down", "ffn_latent_out": "ffn_latent_up"})
    if layout.lacks_splitting:
        layout.metadata.setdefault("tokenizer.ggml.add_bos_token", False)  # Mistral's splitting would imply one.
    layout.assume_splitting("tekken")


def _qwen(layout: _Layout) -> None:
    layout.rename_settings({"rope.mrope_section": "rope.dimension_sections"})
    layout.drop("rope.mrope_interleaved")  # Every Qwen that has M-RoPE here is interleaved.
    if not layout.architecture.startswith(("qwen3vl", "qwen35", "qwen3next")):
        layout.drop("rope.dimension_sections")  # They have no effect on text.
    is_ollamas = "tokenizer.ggml.scores" in layout.metadata  # llama.cpp's converter writes none for BPE.
    is_yarn = layout.settings.get("rope.scaling.type") == "yarn"
    if is_ollamas and is_yarn and "rope.scaling.original_context_length" not in layout.settings:
        layout.settings["rope.scaling.type"] = "yarn without its original context length"  # It can't be guessed.
    layout.assume_splitting("qwen35" if layout.architecture.startswith("qwen35") else "qwen2")


def _qwen3vl(layout: _Layout) -> None:
    _qwen(layout)
    layout.assume({"rope.dimension_sections": _QWEN3VL_SECTIONS})
    deepstack = layout.settings.get("vision.deepstack_visual_indexes")
    if isinstance(deepstack, LazyArray):
        layout.assume({"n_deepstack_layers": deepstack.count})


def _qwen3next(layout: _Layout) -> None:
    layout.rename_tensors({"ssm_dt": "ssm_dt.bias"})
    _qwen(layout)


def _qwen35(layout: _Layout) -> None:
    """Ollama also gives Qwen3-Next this architecture, although its value heads are in another order."""
    is_qwen3next = layout.find(".ssm_ba.weight") is not None
    if not layout.settings.pop("ssm.v_head_reordered", not is_qwen3next):
        layout.architecture = "qwen3next"
    if is_qwen3next and layout.metadata.get(_SPLITTING) == "qwen35":
        layout.metadata[_SPLITTING] = "qwen2"
    _qwen3next(layout)


# By the architecture that the file states.
_TRANSLATIONS: dict[str, Callable[[_Layout], None]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moelite": _glm4moelite,
    "gptoss": _gpt_oss,
    "llama": _llama,
    "llama4": _llama4,
    "mistral3": _mistral3,
    "qwen3next": _qwen3next,
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), _nemotron_h),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), _qwen),
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen35),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _qwen3vl),
}
