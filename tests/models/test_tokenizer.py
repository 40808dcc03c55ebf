import pytest
from gguf import TokenType

import kopitiam_mlx as km
from kopitiam_mlx.bench.workloads.synthetic import vocabulary, write_gguf

from .tiny_models import TEMPLATE

PIECES = [
    "<unk>",
    "<s>",
    "</s>",
    "<end_of_turn>",
    *(f"<0x{byte:02X}>" for byte in range(256)),
    "▁",
    "a",
    "b",
    "ab",
    "▁a",
    "▁▁",
]
KINDS = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 3, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 6]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.token_type": [kind.value for kind in KINDS],
    "tokenizer.ggml.scores": [0.0] * 263 + [-1.0, -2.0, -3.0],
}


def load(tmp_path, metadata):
    return km.load_tokenizer(write_gguf(tmp_path / "vocabulary.gguf", "llama", {}, metadata))


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("ab", ["▁", "ab"]),
        ("a  a", ["▁a", "▁", "▁a"]),
        (" b", ["▁▁", "b"]),
        ("é", ["▁", "<0xC3>", "<0xA9>"]),
        ("a</s>a", ["▁a", "</s>", "▁a"]),
        ("", []),
    ],
)
def test_sentencepiece_joins_by_score(tmp_path, text, pieces):
    assert load(tmp_path, SENTENCEPIECE).encode(text) == [1, *map(PIECES.index, pieces)]


@pytest.mark.parametrize("metadata", [SENTENCEPIECE, vocabulary(400)], ids=["sentencepiece", "bpe"])
def test_text_survives_decoding_and_streaming(tmp_path, metadata):
    tokenizer, text = load(tmp_path, metadata), "ab  naïve ☕ , 12345\n\tend"
    ids, stream = tokenizer.encode(text, add_special_tokens=False), tokenizer.detokenizer
    for token in ids:
        stream.add_token(token)
    stream.finalize()
    assert tokenizer.decode(ids) == stream.text == text


@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE, "<s>" + TEMPLATE])
def test_a_chat_has_one_bos_whatever_its_template_writes(tmp_path, template):
    tokenizer = load(tmp_path, SENTENCEPIECE | {"tokenizer.chat_template": template})
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], add_generation_prompt=True)
    assert (ids[0], ids.count(1)) == (1, 1)


def test_the_end_of_a_turn_stops_generation_as_well_as_eos(tmp_path):
    assert load(tmp_path, SENTENCEPIECE | {"tokenizer.ggml.eot_token_id": 9}).eos_token_ids == {2, 3, 9}


@pytest.mark.parametrize(
    "damage",
    [{"tokens": ["a", "a"]}, {"tokens": [1, 2]}, {"tokens": "a"}, {"scores": [1.0]}, {"token_type": [1]}],
    ids=str,
)
def test_a_damaged_vocabulary_is_refused(tmp_path, damage):
    with pytest.raises(km.ModelFileError, match=r"vocabulary has|vocabulary is|tokenizer\.ggml\.tokens"):
        load(tmp_path, SENTENCEPIECE | {f"tokenizer.ggml.{key}": value for key, value in damage.items()})
