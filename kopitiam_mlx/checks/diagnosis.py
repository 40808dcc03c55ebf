"""Running each kernel that this machine would use, and collecting how it fared."""

import math
import warnings
from dataclasses import dataclass, field

from ..backends import default_backend
from ..backends.base import FLOAT_DTYPES
from ..backends.metal import checks, choice
from ..files.blocks import Blocks
from ..files.model import open_model
from ..formats.matrix import BlockWeights
from ..formats.synthetic import random_matrix
from ..mlp import GatedMLP
from ..reference import accuracy
from ..support.progress import Reporter
from ..support.threads import thread_count
from .verification import worst_error

COMMON_TYPES = (("Q4_K", "Q6_K"), ("Q8_0", "Q8_0"), ("IQ4_XS", "Q5_K"))  # of gate and up, and of down
SAMPLE_SHAPE = (1024, 2048)
LENGTHS = (1, 4, 8, 33)


@dataclass
class Findings:
    sections: dict[str, dict[str, str]] = field(default_factory=dict)
    healthy: bool = True


def _distinct_blocks(model: str | None, activation: str | None) -> list[BlockWeights]:
    if model is None:
        hidden, ffn = SAMPLE_SHAPE
        return [
            BlockWeights(
                random_matrix(widening, (ffn, hidden), 1),
                random_matrix(widening, (ffn, hidden), 2),
                random_matrix(down, (hidden, ffn), 3),
                activation or "silu",
            )
            for widening, down in COMMON_TYPES
        ]
    blocks = Blocks(open_model(model), activation)
    every = (blocks.weights(layer, blocks.experts(layer)[0]) for layer in blocks.layers)
    return list({(weights.ffn, *weights.type_names): weights for weights in every}.values())


def diagnose(model: str | None, activation: str | None, dtype_name: str, report: Reporter) -> Findings:
    findings, dtype, blocks = Findings(), FLOAT_DTYPES[dtype_name], _distinct_blocks(model, activation)
    findings.sections["Settings"] = {"backend": default_backend(), "threads": str(thread_count()), "dtype": dtype_name}
    choice.chooser.budget = math.inf
    for backend in dict.fromkeys([default_backend(), "cpu"]):
        section = findings.sections[f"Blocks on the {backend} backend, at lengths {', '.join(map(str, LENGTHS))}"] = {}
        for index, weights in enumerate(blocks):
            name = f"{'/'.join(weights.type_names)} {weights.hidden}x{weights.ffn}"
            report(f"{backend} {name}", index / len(blocks))
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # They are listed below.
                error = worst_error(GatedMLP(weights, backend), dtype, LENGTHS)
            passed = error <= accuracy.error_limit(weights, dtype, backend)
            section[name] = f"{'ok' if passed else 'FAILED'}, error {error:.1e}"
            findings.healthy &= passed
    if default_backend() == "metal":
        findings.sections["Metal checks"] = {
            name: f"FAILED: {fault}" if fault else "ok" for name, fault in checks.results.items()
        }
        findings.sections["Metal choices"] = choice.chooser.choices
        findings.healthy &= not any(checks.results.values())
    else:
        findings.sections["Metal"] = {"kernels": "not checked, because this machine has no Metal GPU"}
    return findings
