"""Check every layer on this machine's backend against the float64 reference, and every tensor for damage."""

import argparse
import dataclasses
import itertools
import math

from ..support.text import counted
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_activation(parser)
    options.add_backend(parser)
    options.add_dtype(parser, "float32")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..backends import get_backend
    from ..backends.base import FLOAT_DTYPES
    from ..checks.verification import other_tensors, verify_blocks
    from ..files.blocks import Blocks
    from ..files.model import open_model
    from ..reference import accuracy
    from ..support.output import plain, standard_console, table
    from ..support.progress import progress_bar
    from ..support.threads import set_threads

    options.check_json(arguments.json)
    set_threads(arguments.threads)
    blocks, backend = Blocks(open_model(arguments.model), arguments.activation), get_backend(arguments.backend)
    summary = {
        "model": arguments.model,
        "backend": backend.name,
        "activation": blocks.activation,
        "dtype": arguments.dtype or "float32",
    }
    with progress_bar() as progress:
        checks = verify_blocks(blocks, backend, FLOAT_DTYPES[summary["dtype"]], progress)
        damaged, unread = other_tensors(blocks, checks, progress)
    misses = [check for check in checks if check.problems]
    notes = [accuracy.TF32_NOTE] if backend.name != "cpu" and accuracy.uses_tf32() else []
    notes, ok = [*notes, *unread], not misses and not damaged
    data = summary | {"ok": ok, "notes": notes, "damaged": damaged, "blocks": list(map(dataclasses.asdict, checks))}
    if not options.emit_json(arguments.json, data):
        rows = []
        for layer, group in itertools.groupby(checks, lambda check: check.layer):
            worst = max(
                group, key=lambda check: (bool(check.problems), math.inf if check.error is None else check.error)
            )
            error, limit = ("" if value is None else f"{value:.1e}" for value in (worst.error, worst.limit))
            rows.append([layer, "/".join(worst.types), error, limit, "MISS" if worst.problems else "ok"])
        console = standard_console()
        console.print(plain(arguments.model, "bold"), soft_wrap=True)
        console.print(
            table(
                ("layer", "gate/up/down", "worst error", "limit", "result"),
                rows,
                right=("layer", "worst error", "limit"),
            )
        )
        for check in misses:
            where = f"Layer {check.layer}" + ("" if check.expert is None else f", expert {check.expert}")
            console.print(plain(f"{where}: {'; '.join(check.problems)}", "red"))
        for problem in damaged:
            console.print(plain(problem, "red"))
        total = counted(len(checks), "block")
        verdict = f"{len(misses)} of {total} missed" if misses else f"All {total} matched the reference"
        others = f", and {counted(len(damaged), 'other tensor')} {'is' if len(damaged) == 1 else 'are'} damaged" * bool(
            damaged
        )
        console.print(
            *map(plain, notes), "", plain(f"{verdict} on the {backend.name} backend{others}.", "bold"), sep="\n"
        )
    return 0 if ok else options.MISS
