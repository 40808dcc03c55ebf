"""Running each kernel that this machine would use, and collecting how it fared."""

import warnings
from dataclasses import dataclass, field

import mlx.core as mx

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

# The blocks that are checked when no model is given. Each has the type of gate and up, and the type of down.
COMMON_TYPES = (("Q4_K", "Q6_K"), ("Q8_0", "Q8_0"), ("IQ4_XS", "Q5_K"))
SAMPLE_SHAPE = (1024, 2048)  # hidden and ffn
LENGTHS = (1, 4, 8, 33)


@dataclass
class Findings:
    """What `doctor` reports: under each section's title, the outcome of each check."""

    sections: dict[str, dict[str, str]] = field(default_factory=dict)
    healthy: bool = True


def diagnose(model: str | None, activation: str | None, dtype_name: str, report: Reporter) -> Findings:
    """Check the default backend and the CPU against the reference, on a model's blocks or on random ones."""
    dtype = FLOAT_DTYPES[dtype_name]
    blocks = _sample_blocks(activation) if model is None else _distinct_blocks(model, activation)
    findings = Findings()
    findings.sections["Settings"] = {"backend": default_backend(), "threads": str(thread_count()), "dtype": dtype_name}
    _check_blocks(findings, blocks, default_backend(), dtype, report)
    if default_backend() != "cpu":
        _check_blocks(findings, blocks, "cpu", dtype, report)
    _add_metal_findings(findings)
    return findings


def _sample_blocks(activation: str | None) -> list[BlockWeights]:
    hidden, ffn = SAMPLE_SHAPE
    blocks = []
    for gate_up_type, down_type in COMMON_TYPES:
        gate = random_matrix(gate_up_type, (ffn, hidden), 1)
        up = random_matrix(gate_up_type, (ffn, hidden), 2)
        down = random_matrix(down_type, (hidden, ffn), 3)
        blocks.append(BlockWeights(gate, up, down, activation or "silu"))
    return blocks


def _distinct_blocks(model: str, activation: str | None) -> list[BlockWeights]:
    """One block for each combination of size and types in the model."""
    blocks = Blocks(open_model(model), activation)
    distinct = {}
    for layer in blocks.layers:
        weights = blocks.weights(layer, blocks.experts(layer)[0])
        distinct[weights.ffn, *weights.type_names] = weights
    return list(distinct.values())


def _check_blocks(
    findings: Findings, blocks: list[BlockWeights], backend: str, dtype: mx.Dtype, report: Reporter
) -> None:
    outcomes = {}
    for index, weights in enumerate(blocks):
        name = f"{'/'.join(weights.type_names)} {weights.hidden}x{weights.ffn}"
        report(f"{backend} {name}", index / len(blocks))
        # A Metal kernel that fails its own check warns. The Metal section lists those failures instead.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            error = worst_error(GatedMLP(weights, backend), dtype, LENGTHS)
        passed = error <= accuracy.error_limit(weights, dtype, backend)
        outcomes[name] = f"{'ok' if passed else 'FAILED'}, error {error:.1e}"
        findings.healthy &= passed
    findings.sections[f"Blocks on the {backend} backend, at lengths {', '.join(map(str, LENGTHS))}"] = outcomes


def _add_metal_findings(findings: Findings) -> None:
    if default_backend() != "metal":
        findings.sections["Metal"] = {"kernels": "not checked, because this machine has no Metal GPU"}
        return
    findings.sections["Metal checks"] = {
        name: f"FAILED: {fault}" if fault else "ok" for name, fault in checks.results.items()
    }
    findings.sections["Metal choices"] = choice.chooser.choices
    findings.healthy &= not any(checks.results.values())
