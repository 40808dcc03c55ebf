"""What came of each part of a whole report on a machine."""

from typing import NamedTuple

from .records import Report


class PartOutcome(NamedTuple):
    """How one part ended, and whatever it left."""

    name: str
    title: str
    seconds: float
    failure: str | None  # None if it finished and every check passed
    log: str  # all that it printed, without paths
    report: Report | None  # None if it times nothing, or saved nothing
