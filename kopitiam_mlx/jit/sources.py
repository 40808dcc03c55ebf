"""Which source files a compiled kernel depends on, so that a change to any of them compiles it again.

A kernel bakes in whatever Python values it reads while it emits its code, and LLVM can't see where they came from.
"""

import ast
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A kernel's `spec` brings code that the kernel's file needn't import, such as a backend's layout. It comes from these.
_SPEC_FOLDERS = ("jit", "formats", "graph", "backends")
# Only these statements are parsed, because parsing whole files would slow the start of every process.
_FROM_IMPORT = re.compile(rb"^ *(from [\w.]+ import (?:\([^)]*\)|\w+(?: as \w+)?(?:, \w+(?: as \w+)?)*))", re.MULTILINE)


@functools.cache
def shared_digest() -> str:
    """A digest of the source that any kernel may depend on through its `spec`."""
    return _digest_with_imports(path for folder in _SPEC_FOLDERS for path in (_PACKAGE / folder).rglob("*.py"))


@functools.cache
def file_digest(path: Path) -> str:
    """A digest of a kernel's own file, and of all that the file imports from this package or from its own."""
    return _digest_with_imports([path])


def _digest_with_imports(roots: Iterable[Path]) -> str:
    sources: dict[Path, bytes] = {}
    pending = list(roots)
    while pending:
        path = pending.pop()
        if path not in sources:
            sources[path] = path.read_bytes()
            pending += _imported_files(path, sources[path])
    return hashlib.sha256(b"".join(sources[path] for path in sorted(sources))).hexdigest()


def _imported_files(path: Path, source: bytes) -> Iterator[Path]:
    """The files that a file's `from ... import` statements name, leaving out other libraries."""
    for statement in ast.parse(b"\n".join(_FROM_IMPORT.findall(source))).body:
        assert isinstance(statement, ast.ImportFrom)
        parts = statement.module.split(".") if statement.module else []
        if statement.level:
            module = path.parents[statement.level - 1].joinpath(*parts)
        elif parts[0] == _PACKAGE.name:
            module = _PACKAGE.parent.joinpath(*parts)
        else:
            continue
        yield from _defining_files(module, tuple(alias.name for alias in statement.names))


@functools.cache
def _defining_files(module: Path, names: tuple[str, ...]) -> list[Path]:
    """Where these names of a module are defined. A package's name is a submodule, or else is in its `__init__`."""
    if not module.is_dir():
        return _module_files(module)
    return [file for name in names for file in _module_files(module / name) or _module_files(module)]


def _module_files(module: Path) -> list[Path]:
    return [file for file in (module.with_suffix(".py"), module / "__init__.py") if file.is_file()]
