"""Making an oracle with rotated weights: transformers runs the plain ones, and the converter gets the rotated."""

import copy
import json

import torch

BLOCK = 32
_ROTATED = ("_proj", "in_proj_qkv", "in_proj_z", "lm_head", "embed_tokens")


def _matrices(model):
    return {
        name: weight for name, weight in model.named_parameters() if name.removesuffix(".weight").endswith(_ROTATED)
    }


def _signs(width):
    return torch.randint(2, (width,), generator=torch.Generator().manual_seed(width)) * 2 - 1


def unrotated(model):
    """A copy of the model, with the plain weights `W` for which the model's own are `W D H`."""
    indices = range(BLOCK)
    hadamard = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in indices] for row in indices])
    plain = copy.deepcopy(model)
    for weight in _matrices(plain).values():
        blocks = weight.double().reshape(-1, BLOCK) @ hadamard.double() * BLOCK**-0.5
        weight.copy_(blocks.reshape(weight.shape) * _signs(weight.shape[1]))
    return plain


def write_manifest(model, folder):
    """Tell the converter which of the model's weights are rotated."""
    matrices = _matrices(model)
    is_tied = model.config.tie_word_embeddings
    widths = {weight.shape[1] for weight in matrices.values()}
    roles = {name: "inverse-after-lookup" if "embed_tokens" in name else "fold-before-matmul" for name in matrices}
    manifest = {
        "schema_version": 3 if is_tied else 2,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "tied_output": is_tied,
        "transform": {
            "name": "normalized-signed-sylvester-walsh-hadamard",
            "block_size": BLOCK,
            "sign_mode": "explicit",
        },
        "signs": {str(width): _signs(width).tolist() for width in widths},
        "tensors": [{"name": name, "axis": -1, "role": role} for name, role in roles.items()],
    }
    (folder / "hadamard_packing.json").write_text(json.dumps(manifest))
