"""`make vision-oracles`: as `remake_oracle`, for models that see images. transformers starts from the pixels."""

import io
import json
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image
from transformers.models.gemma4 import image_processing_pil_gemma4

from .remake_oracle import ROOT, convert, find_converter, random_model, write_vocabulary
from .vision_recipes import REPLY, TEXTS, VISION_RECIPES, token_ids

FOLDER = ROOT / "tests/data/vision"
PICTURE_SIZES = ((59, 31), (14, 25))  # Some families shrink the wide one and enlarge the tall one.
TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def pictures():
    """Smooth random colours, in which no two patches are alike."""
    rng = np.random.default_rng(0)
    coarse = [rng.integers(256, size=(height // 3, width // 3, 3), dtype=np.uint8) for width, height in PICTURE_SIZES]
    return [Image.fromarray(pixels).resize(size) for pixels, size in zip(coarse, PICTURE_SIZES, strict=True)]


def png_bytes(picture):
    stream = io.BytesIO()
    picture.save(stream, "PNG")
    return np.frombuffer(stream.getvalue(), np.uint8)


def fill_buffers(model):
    """Give Gemma 4's clamps bounds that some values pass, and its standardization a scale."""
    for name, buffer in model.named_buffers():
        if name.endswith(("input_min", "output_min")):
            buffer.uniform_(-2, -1)
        elif name.endswith(("input_max", "output_max", "std_scale")):
            buffer.uniform_(1, 2)


def round_embedding_scale(model):
    """Gemma 3 is published in bfloat16, where its scale is rounded. mlx-lm rounds it so in every dtype."""
    scale = model.get_input_embeddings().embed_scale
    scale.copy_(scale.bfloat16())


def transpose_experts(model):
    """The published Qwen3-VL, which the converter expects, has its experts' matrices the other way round."""
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data = weight.data.transpose(1, 2).contiguous()


def processed(recipe):
    """The pictures as the model's arguments, and the text that stands for each, both as transformers makes them."""
    budgets = (recipe.image_tokens,)  # The smallest real budget would make the files several times as large.
    with mock.patch.object(image_processing_pil_gemma4, "_SUPPORTED_SOFT_TOKENS", budgets):
        image_processor = getattr(transformers, f"{recipe.processor}ImageProcessorPil")(**recipe.processing)
        options = {"return_row_col_info": True} if recipe.processor == "Idefics3" else {}
        inputs = image_processor(pictures(), return_tensors="pt", **options)

    # A whole processor would need a tokenizer, so this stands in for one.
    row_token, opening, closing, *_ = recipe.special_tokens
    processor = mock.Mock(image_processor=image_processor, image_token=row_token, boi_token=opening, eoi_token=closing)
    processor.configure_mock(fake_image_token=opening, global_image_tag=closing, image_seq_len=4)
    processor.full_image_sequence = f"\n\n{opening}{row_token * 9}{closing}\n\n"
    replace = getattr(transformers, f"{recipe.processor}Processor").replace_image_token
    texts = [replace(processor, inputs, index) for index in range(len(PICTURE_SIZES))]
    if recipe.processor == "Qwen2VL":  # Its template writes the markers.
        texts = [opening + text + closing for text in texts]
    return {name: inputs[name] for name in inputs if name.startswith(("pixel", "image"))}, texts


def encoded(text, special_tokens):
    """The ids of a text that has no lower-case letters outside its special tokens."""
    import gguf

    byte_ids = {byte: index for index, byte in enumerate(gguf.vocab.bytes_to_unicode())}
    special_ids = token_ids(special_tokens)
    parts = re.findall("|".join([*map(re.escape, special_tokens), "."]), text, re.DOTALL)
    return torch.tensor([special_ids.get(part) or byte_ids[ord(part)] for part in parts])


def logits_of(model, ids, inputs):
    is_image = (ids == model.config.image_token_id).long()[None]
    types = {"token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids": is_image}
    if model.config.model_type == "idefics3":
        types = {}
    if model.config.model_type == "gemma4_unified":  # Its `forward` would make other masks than `generate` does.
        embeddings = model.get_input_embeddings()(ids[None])
        types["attention_mask"] = model.create_masks_for_generate(model.config, embeddings, None, None, None, is_image)
    return model(ids[None], **inputs, **types, use_cache=False).logits[0]


def rows_of(model, inputs):
    """The projector's result for all the pictures, with any deepstack features beside it."""
    features = model.model.get_image_features(**inputs, return_dict=True)
    outputs = [features.pooler_output, *(getattr(features, "deepstack_features", None) or [])]
    return torch.cat([torch.cat([part.reshape(-1, part.shape[-1]) for part in output]) for output in outputs], dim=1)


def restore_published_names(file):
    """transformers saves Gemma 3's tower one level higher than the published files have it."""
    weights = safetensors.torch.load_file(file)
    renamed = {re.sub("^vision_tower", "vision_tower.vision_model", name): weight for name, weight in weights.items()}
    safetensors.torch.save_file(renamed, file)


def convert_projector(model, recipe, path):
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder)
        if recipe.processor == "Gemma3":
            restore_published_names(folder / "model.safetensors")
        (folder / "preprocessor_config.json").write_text(json.dumps(recipe.processing))
        converter_class = conversion.get_model_class(type(model).__name__, mmproj=True)
        converter = converter_class(folder, gguf.LlamaFileType.MOSTLY_F16, path, eager=True, model_name="Tiny")
        for key, value in (recipe.written or {}).items():
            converter.gguf_writer.add_uint32(f"clip.vision.{key}", value)
        converter.write()


def remake(name):
    recipe = VISION_RECIPES[name]
    torch.manual_seed(0)
    model = random_model(recipe.model)
    fill_buffers(model)
    if recipe.model.family == "Gemma3":
        round_embedding_scale(model)
    inputs, (first, second) = processed(recipe)
    before, between, after = TEXTS
    ids = encoded(f"USER:{before}{first}{between}{second}{after}\nASSISTANT:{REPLY}", recipe.special_tokens)
    arrays = {"ids": ids, "logits": logits_of(model, ids, inputs), "rows": rows_of(model, inputs)}
    arrays |= {f"picture{index}": png_bytes(picture) for index, picture in enumerate(pictures())}
    np.savez(FOLDER / f"{name}.npz", **arrays)

    def write_tokenizer(writer):
        write_vocabulary(writer, recipe.special_tokens[::-1])
        writer.add_add_bos_token(False)
        writer.add_chat_template(TEMPLATE.replace("PLACEHOLDER", recipe.placeholder))

    if recipe.model.family == "Qwen3VLMoe":
        transpose_experts(model)
    convert(model, recipe.model, FOLDER / f"{name}.gguf", write_tokenizer)
    convert_projector(model, recipe, FOLDER / f"mmproj-{name}.gguf")


if __name__ == "__main__":
    find_converter()
    with torch.no_grad():
        for chosen in sys.argv[1:] or VISION_RECIPES:
            remake(chosen)
