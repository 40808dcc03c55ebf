"""Which of a model's files to use. The rule looks at size, memory and quality, so a busy machine can't sway it."""

from typing import NamedTuple

from .files import File

NEGLIGIBLE_DIVERGENCE = 0.01  # nats for each token. A loss of this size raises perplexity by about 1%.


class Advice(NamedTuple):
    """The files that the rule picks."""

    smallest: File | None  # with a negligible loss of quality; None if there is none, as with an outside baseline
    best_fitting: File | None  # None if no file fits, or if the report doesn't say which do


def advice(found: list[File]) -> Advice | None:
    """Apply the rule, if at least two files were scored."""
    scored = [file for file in found if file.workload.quality]
    if len(scored) < 2:
        return None
    negligible = filter(has_negligible_loss, scored)
    fitting = [file for file in scored if file.workload.memory_need and file.workload.memory_need.fits]
    return Advice(
        smallest=min(negligible, key=lambda file: file.nbytes, default=None),
        best_fitting=min(fitting, key=lambda file: (file.divergence.value, file.nbytes), default=None),
    )


def has_negligible_loss(file: File) -> bool:
    """Whether the whole interval of a scored file's divergence is within the limit."""
    return file.divergence.high <= NEGLIGIBLE_DIVERGENCE
