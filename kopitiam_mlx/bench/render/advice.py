"""The advice that ends a comparison of files, in words."""

from ...support.text import byte_size
from ..report.advice import NEGLIGIBLE_DIVERGENCE, advice
from ..report.files import File
from .tables import short_names


def verdicts(found: list[File]) -> list[str]:
    """A sentence for each file that the rule picks. There are none unless files were compared in quality."""
    picked = advice(found)
    if picked is None:
        return []
    names = short_names([file.workload for file in found])
    smallest = "none of these"
    if picked.smallest:
        smallest = f"{names[found.index(picked.smallest)]} ({byte_size(picked.smallest.nbytes)})"
    sentences = [f"Smallest with a negligible loss of quality: {smallest}."]

    needs = [file.workload.memory_need for file in found if file.workload.memory_need]
    if not needs:  # Reports before version 4 have none.
        return sentences
    best = "none of these; try a shorter --context"
    if picked.best_fitting and (need := picked.best_fitting.workload.memory_need):
        memory = f"{byte_size(need.nbytes)} of {byte_size(need.usable_bytes)}"
        best = f"{names[found.index(picked.best_fitting)]} ({memory})"
    return [*sentences, f"Best that fits this machine with a context of {needs[0].context:,}: {best}."]


def rule(found: list[File]) -> str:
    """How the verdicts were reached."""
    baseline = next(file.workload.quality.baseline for file in found if file.workload.quality)
    text = (
        f"The rule: a loss is negligible if the whole 95% interval of its KL divergence from {baseline} is at most "
        f"{NEGLIGIBLE_DIVERGENCE}, which is about 1% of perplexity."
    )
    if any(file.workload.memory_need for file in found):
        text += " The best has the lowest KL of those whose weights, KV cache and one step fit in usable memory."
    return text
