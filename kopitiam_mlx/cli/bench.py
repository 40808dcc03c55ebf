"""Time a block or a whole model against its peers, after checking each."""

import argparse
import functools
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from ..bench.workloads.presets import DEFAULT_PRESET, DEFAULT_QUANT, PRESETS
from ..bench.workloads.tasks import SETS, TASKS
from ..errors import InputError
from . import options

MAX_LENGTH = 65_536
MAX_PARALLEL = 64
MAX_LENGTHS = 256
MAX_WIDTH = 1 << 20
_RANGE = re.compile(r"(?P<first>\d+)(?:-(?P<last>\d+)(?::(?P<times>x?)(?P<step>\d+))?)?")


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def lengths(text: str, least: int = 1, most: int = MAX_LENGTH) -> list[int]:
    found: set[int] = set()
    whole = options.between(least, most)
    for part in _words(text):
        if not (match := _RANGE.fullmatch(part)):
            raise argparse.ArgumentTypeError(f"{part!r} is not a length or a range such as 8, 1-16, 8-64:8 or 1-512:x2")
        length, last, step = whole(match["first"]), whole(match["last"] or match["first"]), whole(match["step"] or "1")
        if last < length or not step or (match["times"] and (step == 1 or not length)):
            raise argparse.ArgumentTypeError(f"the range {part!r} doesn't rise")
        while length <= last:
            found.add(length)
            length = length * step if match["times"] else length + step
    if len(found) > MAX_LENGTHS:
        raise argparse.ArgumentTypeError(f"that is {len(found):,} lengths, over the limit of {MAX_LENGTHS}")
    return sorted(found)


def _presets(text: str) -> list[str]:
    if unknown := [name for name in _words(text.lower()) if name not in PRESETS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(PRESETS)}")
    return _words(text.lower())


def _shapes(text: str) -> list[tuple[int, ...]]:
    shapes = [word.split("x") for word in _words(text.lower())]
    if any(len(shape) != 2 for shape in shapes):
        raise argparse.ArgumentTypeError(f"{text!r} is not HIDDENxFFN, such as 4096x14336")
    return [tuple(map(options.between(1, MAX_WIDTH), shape)) for shape in shapes]


def _tasks(text: str) -> list[str]:
    if unknown := [name for name in _words(text) if name not in TASKS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(TASKS)}")
    return list(dict.fromkeys(_words(text)))


def _expert(text: str) -> int | str:
    return text if text == "shared" else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"{options.MODEL_HELP} (default: a synthetic file)")
    add(
        "--seq",
        type=lengths,
        metavar="LIST",
        help="such as 1,8,64 (the default; 512 for a model), 1-16, 8-64:8 or 1-512:x2",
    )
    add("--layer", type=int, metavar="N", help="default: 0")
    add("--expert", type=_expert, metavar="N", help="a number, or shared")
    options.add_activation(parser)
    add("--preset", type=_presets, default=[], metavar="LIST", help=f"{', '.join(PRESETS)} (default: {DEFAULT_PRESET})")
    add("--shape", type=_shapes, default=[], metavar="LIST", help="any other synthetic block, as HIDDENxFFN")
    add("--quant", type=_words, default=[], metavar="LIST", help=f"of the synthetic file (default: {DEFAULT_QUANT})")
    options.add_dtype(parser, "for a block, float16 on a GPU and float32 on a CPU")
    add(
        "--contenders",
        type=_words,
        metavar="LIST",
        help="of auto, metal, cpu, mlx, stock, dense, numpy, llama.cpp, mlx-lm",
    )
    options.add_threads(parser)
    add(
        "--precision", type=options.between(0, 100, float), default=2, metavar="PERCENT", help="to stop at (default: 2)"
    )
    add(
        "--budget",
        type=options.between(0.01, 3600, float),
        default=3,
        metavar="SECONDS",
        help="for each length (default: 3)",
    )
    add("--no-rotate", action="store_true", help="let the weights stay in cache")
    add("--report", type=Path, metavar="DIR", help="write JSON, Markdown, CSV and plots")
    add("--json", metavar="PATH", help="write the JSON alone; - writes it instead of the table")
    add("--force", action="store_true", help="replace an existing report")
    add = parser.add_argument_group("whole models").add_argument
    add("--whole-model", action="store_true", help="time prompts and generation, and measure quality and memory")
    add("--gen", type=options.between(1, MAX_LENGTH), metavar="N", help="tokens to generate (default: 32)")
    add("--depth", type=functools.partial(lengths, least=0), metavar="LIST", help="context before the timed part")
    add("--parallel", type=functools.partial(lengths, most=MAX_PARALLEL), metavar="LIST", help="sequences at once")
    add("--baseline", metavar="MODEL", help="to measure quality against (default: the most precise one given)")
    add("--text", type=Path, metavar="FILE", help="to measure quality on (default: a bundled mix of prose and code)")
    add("--no-quality", action="store_true", help="measure only speed and memory")
    add = parser.add_argument_group("serving").add_argument
    add("--serving", action="store_true", help="time the server on everyday work, with and without speculation")
    add("--tasks", type=_tasks, metavar="LIST", help=f"of {', '.join(TASKS)} (default: all)")
    add("--texts", choices=SETS, help="which set of texts (default: first)")


def _kind(arguments: argparse.Namespace) -> Any:
    """After checking that the options go together."""
    kind = "serving" if arguments.serving else "model" if arguments.whole_model else "block"
    if arguments.models and (arguments.preset or arguments.shape or arguments.quant):
        raise InputError("--preset, --shape and --quant describe a synthetic file, so they can't go with MODEL")
    for names, is_usable, needs in (
        ("layer expert activation shape", kind == "block", "is for one block, not for a whole model"),
        ("gen depth parallel baseline text no_quality", kind == "model", "needs --whole-model"),
        ("seq whole_model", kind != "serving", "can't go with --serving"),
        ("tasks texts", kind == "serving", "needs --serving"),
        ("expert baseline text", arguments.models, "needs a MODEL"),
        ("layer", arguments.models or not arguments.layer, "needs a MODEL"),
        ("baseline text", not arguments.no_quality, "can't go with --no-quality"),
    ):
        for name in () if is_usable else names.split():
            if (value := getattr(arguments, name)) is not None and value is not False and value != []:
                raise InputError(f"--{name.replace('_', '-')} {needs}")
    return kind


def _public_command(arguments: argparse.Namespace) -> str:
    """The command without its destinations, and without the folders above its files."""
    from ..bench.measure.harness import public_name

    kept, words = ["kopitiam-mlx"], iter(arguments.words)
    for word in words:
        option, equals, value = word.partition("=")
        if word in ("--report", "--json"):
            next(words)
        elif option in ("--baseline", "--text"):
            kept += [option, public_name(value if equals else next(words))]
        elif option not in ("--report", "--json", "--force"):
            kept.append(public_name(word) if word in arguments.models else word)
    return shlex.join(kept)


def run(arguments: argparse.Namespace) -> int:
    from ..bench.measure import harness
    from ..bench.render import saving, terminal
    from ..bench.report import figures
    from ..bench.report.records import to_json
    from ..support.output import standard_console
    from ..support.progress import progress_bar
    from ..support.storage import check_destination, save_text
    from ..support.threads import set_threads

    kind = _kind(arguments)
    if arguments.json not in (None, "-"):
        check_destination(Path(arguments.json), arguments.force)
    if arguments.report:
        saving.check_folder(arguments.report, arguments.force)
    set_threads(arguments.threads)
    request = harness.Request(
        lengths=arguments.seq or ([512] if arguments.whole_model else [1, 8, 64]),
        models=arguments.models,
        layer=arguments.layer or 0,
        expert=arguments.expert,
        activation=arguments.activation,
        shapes=[*arguments.preset, *arguments.shape] or [DEFAULT_PRESET],
        quants=[quant.upper() for quant in arguments.quant] or [DEFAULT_QUANT],
        kind=kind,
        generated=arguments.gen or 32,
        depths=arguments.depth or (),
        parallel=arguments.parallel or (1,),
        tasks=arguments.tasks or (),
        texts=arguments.texts or SETS[0],
        quality=not arguments.no_quality,
        baseline=arguments.baseline,
        text=arguments.text,
        dtype=arguments.dtype,
        contenders=arguments.contenders,
        precision=arguments.precision / 100,
        budget=arguments.budget,
        rotate=not arguments.no_rotate,
    )
    with progress_bar() as progress:
        report = harness.measure(request, _public_command(arguments), progress)
    if not any(workload.rows for workload in report.workloads):
        print("kopitiam-mlx: interrupted before any row was finished; nothing was written", file=sys.stderr)
        return options.INTERRUPTED
    try:
        if arguments.json not in (None, "-"):
            save_text(Path(arguments.json), to_json(report))
        if arguments.report:
            saving.save_folder(report, arguments.report)
    finally:  # The measurements are shown even if they couldn't be saved.
        if arguments.json == "-":
            sys.stdout.write(to_json(report))
        else:
            terminal.print_report(report, standard_console())
    return options.INTERRUPTED if report.partial else options.MISS if figures.faults(report) else 0
