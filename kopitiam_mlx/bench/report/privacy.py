"""Keeping paths out of a report, since they may hold a user's name."""

import re

# An absolute path, which unless it is quoted ends at a space that no further folder follows.
_PATH = re.compile(
    r"""
      (?<=") ~?/[^"\n]* (?=")
    | (?<=') ~?/[^'\n]* (?=')
    | (?<![\w/.>)]) ~?/[\w.]\S* (?:\ [^\s/]+/\S*)*
    """,
    re.VERBOSE,
)
_IN_A_PACKAGE = re.compile(r".*/((?:kopitiam_mlx|site-packages)/.*\.py)")


def without_paths(text: str) -> str:
    """Replace each absolute path. Of an installed source file, the part within its package is kept."""
    return _PATH.sub(_public_part, text)


def _public_part(path: re.Match[str]) -> str:
    source_file = _IN_A_PACKAGE.fullmatch(path[0])
    return source_file[1] if source_file else "<path>"
