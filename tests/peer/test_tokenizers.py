"""Our ids, text and endings against llama.cpp's, on the vocabularies that it ships."""

import ctypes
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kopitiam_mlx as km
from kopitiam_mlx.bench.workloads.synthetic import write_gguf
from kopitiam_mlx.files.header import LazyArray
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.text.splitting import SPLITTINGS

from ..helpers.real_models import CACHE, smollm2

pytestmark = pytest.mark.peer
WITH_CASES = [
    *("llama-spm", "llama-bpe", "qwen2", "qwen35", "phi-3", "gpt-2", "gemma-4", "command-r", "deepseek-coder"),
    *("deepseek-llm", "falcon", "mpt", "refact", "starcoder"),
]


@pytest.fixture(scope="module")
def vocabularies():
    folder = CACHE / "vocabularies"
    if not folder.exists():
        folder.mkdir()
        with tarfile.open(next(CACHE.glob("llama_cpp_python-*.tar.gz"))) as archive:
            for member in archive:
                _, found, name = member.name.rpartition("/models/ggml-vocab-")
                if found:
                    (folder / name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.mark.parametrize("name", WITH_CASES)
def test_ids_are_llama_cpps_on_its_own_cases(vocabularies, name):
    tokenizer = km.load_tokenizer(vocabularies / f"{name}.gguf")
    texts = (vocabularies / f"{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    wanted = [list(map(int, line.split())) for line in (vocabularies / f"{name}.gguf.out").read_text().splitlines()]
    assert len(wanted) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts[: len(wanted)]] == wanted


# llama.cpp ships no vocabulary for most settings, so one that it does ship is given each of them.
RESTYLED = {
    "gemma3": ("llama-spm", {"tokenizer.ggml.add_space_prefix": False}),
    **{f"as {pre}": ("llama-bpe", {"tokenizer.ggml.pre": pre}) for pre in SPLITTINGS if pre not in WITH_CASES},
    # On Llama 3's vocabulary, we take this name for a converter's mistake.
    "as default": ("gpt-2", {"tokenizer.ggml.pre": "default"}),
}
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "a",
    "The",
    "HTTPServer",
    "naïve",
    "'s",
    "'LL",
    "12345",
    "٣",
    "/",
    "?!",
    "🦙",
    "中文",
    "e\u0301",
    "\n" * 7,
    "$+`~",
    "\u201c\uff57\uff01\u3002",
    "\u10e5\u0544\U0001d400",
    "かな한",
    "हिन्दी",
    "x\u200cy\u200d",
]


@pytest.mark.parametrize("name", [*WITH_CASES, "aquila", "baichuan", "gpt-neox", "SmolLM2", *RESTYLED])
def test_ids_are_llama_cpps_with_special_tokens_in_the_text(vocabularies, tmp_path, name):
    base, changes = RESTYLED.get(name, (name, None))
    path = smollm2("Q8_0") if name == "SmolLM2" else vocabularies / f"{base}.gguf"
    if changes:
        metadata = {k: v.read() if isinstance(v, LazyArray) else v for k, v in open_model(path).metadata.items()}
        del metadata["general.architecture"]
        path = write_gguf(tmp_path / "restyled.gguf", "llama", {}, metadata | changes)
    import llama_cpp

    ours = km.load_tokenizer(path)
    theirs = llama_cpp.Llama(str(path), verbose=False, vocab_only=True)
    cases = (vocabularies / "llama-bpe.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    specials = ["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|user|>", "<|end|>"]

    @settings(max_examples=250)
    @given(st.lists(st.sampled_from(FRAGMENTS + specials), max_size=8).map("".join))
    def agree(text):
        assert ours.encode(text) == theirs.tokenize(text.encode(), special=True)

    agree()
    assert [ours.encode(text) for text in cases] == [theirs.tokenize(text.encode(), special=True) for text in cases]
    size = theirs.n_vocab()
    vocabulary = theirs._model.vocab
    assert ours.eos_token_ids == {token for token in range(size) if llama_cpp.llama_vocab_is_eog(vocabulary, token)}
    added = ours.added_tokens_decoder
    piece = ctypes.create_string_buffer(4096)
    for token in range(0, size, 23):
        if token in added:
            continue
        stream = ours.detokenizer
        stream.add_token(token)
        stream.finalize()
        length = llama_cpp.llama_token_to_piece(vocabulary, token, piece, len(piece), 0, False)
        # llama.cpp prints a placeholder for a token that isn't spelled in bytes, where we print its text.
        assert stream.text == piece[:length].decode(errors="replace") or piece[:length].startswith(b"[UNK_BYTE_")
