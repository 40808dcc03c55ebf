"""The commands of `smolvlm.py` that need torch. Nothing here imports kopitiam_mlx."""

import json
import runpy
import sys

import torch
import transformers
from PIL import Image

from .remake_oracle import find_converter

MOST_TOKENS = 60


def convert(weights, *options):
    find_converter()
    sys.argv[1:] = [weights, *options]
    runpy.run_module("convert_hf_to_gguf", run_name="__main__")


def reply(weights, question, *paths):
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights)
    image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(weights)
    settings, _ = transformers.Idefics3Processor.get_processor_dict(weights)
    processor = transformers.Idefics3Processor(
        image_processor, tokenizer, settings["image_seq_len"], settings["chat_template"]
    )
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(weights, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    results = []
    for path in paths:
        inputs = processor(images=[Image.open(path)], text=prompt, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        (ids,) = model.generate(**inputs, do_sample=False, max_new_tokens=MOST_TOKENS)
        text = tokenizer.decode(ids[length:], skip_special_tokens=True)
        results.append({"prompt_tokens": length, "reply_tokens": len(ids) - length, "text": text})
    print(json.dumps(results))


if __name__ == "__main__":
    {"convert": convert, "reply": reply}[sys.argv[1]](*sys.argv[2:])
