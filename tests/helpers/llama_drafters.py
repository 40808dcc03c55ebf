"""What llama.cpp's drafters guess, driven as `common/speculative.cpp` drives them. `make drafter-oracles` records it.

Nothing here imports kopitiam_mlx. Each function gives logits as `[lengths, guesses, vocabulary]`, where every guess
follows the best ones before it, and a token that can't be guessed has minus infinity.
"""

import ctypes
import os

import llama_cpp as api
import numpy as np

from .drafter_recipes import DRAFTERS, FOLDER, GUESSES, LENGTHS
from .oracle_recipes import VOCABULARY

ORACLES = FOLDER.with_name("oracle")


class Context:
    """One of llama.cpp's models, with one sequence."""

    def __init__(self, path, **settings):
        api.llama_backend_init()
        loading = api.llama_model_default_params()
        loading.load_mtp = True
        model = api.llama_model_load_from_file(os.fsencode(path), loading)
        self.width = api.llama_model_n_embd_out(model)
        options = api.llama_context_default_params()
        options.n_ctx = 256
        options.n_threads = options.n_threads_batch = 1
        options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        for name, value in settings.items():
            setattr(options, name, value)
        self.pointer = api.llama_init_from_model(model, options)
        api.llama_set_embeddings_nextn(self.pointer, True, False)

    def run(self, start, tokens=(), state=None, features=()):
        """Run tokens, each with any hidden state, or else put in the features of a target's tokens."""
        batch = api.llama_batch_ext_init(self.pointer)
        for token in tokens:
            index = api.llama_batch_ext_add_token(batch, 0, int(token))
            api.llama_batch_ext_set_output_logits(batch, index, True)
            if state is not None:
                assert api.llama_batch_ext_set_embd_state(batch, index, _given(state))
        for row in features:
            assert api.llama_batch_ext_add_embd(batch, 0, _given(row)) >= 0
        for index in range(len(tokens) + len(features)):
            api.llama_batch_ext_set_pos(batch, index, (api.llama_pos * 4)(*[start + index] * 3, 0))
        assert not api.llama_process(self.pointer, api.LLAMA_PROCESS_TYPE_DECODE, batch)

    def logits(self, index=0):
        return _copied(api.llama_get_logits_ith(self.pointer, index), VOCABULARY)

    def hidden(self, index=0):
        return _copied(api.llama_get_embeddings_nextn_ith(self.pointer, index), self.width)

    def layer_input(self, layer):
        return _copied(api.llama_get_embeddings_layer_inp(self.pointer, layer), self.width)

    def truncate(self, length):
        assert api.llama_memory_seq_rm(api.llama_get_memory(self.pointer), 0, length, -1)


def _given(row):
    return api.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))


def _copied(pointer, size):
    return np.ctypeslib.as_array(pointer, (size,)).copy()


def draft_layer_guesses(target_path, path, ids, shares_cache=False):
    """Gemma 4's drafter shares its target's cache, and makes all its guesses at one position."""
    target = Context(target_path)
    other = {"ctx_other": target.pointer} if shares_cache else {}
    drafter = Context(path, ctx_type=api.LLAMA_CONTEXT_TYPE_MTP, **other)
    state = np.zeros(target.width, np.float32)
    found = []
    for position, token in enumerate(ids[: max(LENGTHS)]):
        if position + 1 in LENGTHS or not shares_cache:
            drafter.run(position, [token], state)
        if position + 1 in LENGTHS:
            rows = [drafter.logits()]
            for ahead in range(1, GUESSES):
                drafter.run(position if shares_cache else position + ahead, [rows[-1].argmax()], drafter.hidden())
                rows.append(drafter.logits())
            found.append(rows)
            if not shares_cache:
                drafter.truncate(position + 1)
        target.run(position, [token])
        state = target.hidden()
    return np.array(found)


def dflash_guesses(target_path, path, ids, settings):
    own = settings["dflash_config"]
    layers = [layer + 1 for layer in own["target_layer_ids"]]
    target = Context(target_path)
    for layer in layers:
        api.llama_set_embeddings_layer_inp(target.pointer, layer, True)
    drafter = Context(path, ctx_other=target.pointer)
    api.llama_set_causal_attn(drafter.pointer, settings.get("is_causal", False))
    found = []
    for position, token in enumerate(ids[: max(LENGTHS)]):
        if position + 1 in LENGTHS:
            drafter.run(position, [token, *[own["mask_token_id"]] * GUESSES])
            if candidates := own.get("selector_top_k"):
                found.append(list(_walk_lattice(drafter, candidates)))
            else:
                found.append([drafter.logits(1 + guess) for guess in range(GUESSES)])
            drafter.truncate(position)
        target.run(position, [token])
        drafter.run(position, features=[np.concatenate(list(map(target.layer_input, layers)))])
    return np.array(found)


def _walk_lattice(drafter, count):
    """DFlash2 gives each position's candidates, and then their scores after each candidate of the position before."""
    chosen = 0
    for guess in range(GUESSES):
        candidates, *scores = drafter.hidden(1 + guess)[: count + count * count].reshape(-1, count)
        row = np.full(VOCABULARY, -np.inf, np.float32)
        row[candidates.astype(int)] = scores[chosen]
        chosen = scores[chosen].argmax()
        yield row


def guesses_of(name):
    """The logits of one of `DRAFTERS`."""
    recipe = DRAFTERS[name]
    paths = ORACLES / f"{recipe.target}.gguf", FOLDER / f"{name}.gguf"
    ids = np.load(ORACLES / f"{recipe.target}.npz")["ids"]
    if "dflash_config" in recipe.settings:
        return dflash_guesses(*paths, ids, recipe.settings)
    return draft_layer_guesses(*paths, ids, shares_cache=recipe.architecture is not None)


if __name__ == "__main__":
    for name in DRAFTERS:
        np.save(FOLDER / f"{name}.npy", guesses_of(name))
