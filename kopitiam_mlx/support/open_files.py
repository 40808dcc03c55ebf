"""The process's limit on open files, which counts connections too."""

import contextlib
import resource

WANTED_OPEN_FILES = 4096  # A Mac's shell allows only 256 by default.


def raise_open_file_limit() -> None:
    """Allow `WANTED_OPEN_FILES`, or as many as the hard limit does. Neither limit is ever lowered."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
