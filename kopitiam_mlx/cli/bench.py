"""Time a block or a whole model against its peers, after checking each."""

import argparse
import functools
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..bench.workloads.presets import DEFAULT_PRESET, DEFAULT_QUANT, PRESETS
from ..bench.workloads.tasks import DEFAULT_TIME_LIMIT, TASKS, TEXT_SETS
from ..errors import InputError, KopitiamError
from ..runner.cache_types import CacheType
from . import options, peers

if TYPE_CHECKING:
    from ..bench.measure.planning import BenchRequest
    from ..bench.report.records import Report, WorkloadKind
    from ..files.naming import Whereabouts

MAX_LENGTH = 65_536
MAX_PARALLEL = 64
MAX_LENGTHS = 256  # in one list
MAX_WIDTH = 1 << 20  # of either side of a --shape
DEFAULT_BLOCK_LENGTHS = (1, 8, 64)
DEFAULT_PROMPT_LENGTHS = (512,)
DEFAULT_GENERATED = 32
DEFAULT_CONTEXT = 8192
MAX_CONTEXT = 1 << 24
_RANGE = re.compile(r"(?P<first>\d+)(?:-(?P<last>\d+)(?::(?P<times>x?)(?P<step>\d+))?)?")


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def lengths(text: str, least: int = 1, most: int = MAX_LENGTH) -> list[int]:
    """Parse a list of numbers and ranges, such as `1-4,8-64:8,128-512:x2`, into sorted numbers."""
    found: set[int] = set()
    for part in _words(text):
        found.update(_lengths_in_range(part, least, most))
    if len(found) > MAX_LENGTHS:
        raise argparse.ArgumentTypeError(f"that is {len(found):,} lengths, over the limit of {MAX_LENGTHS}")
    return sorted(found)


def _lengths_in_range(text: str, least: int, most: int) -> Iterator[int]:
    match = _RANGE.fullmatch(text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a length or a range such as 8, 1-16, 8-64:8 or 1-512:x2")
    whole_number = options.between(least, most)
    first = whole_number(match["first"])
    last = whole_number(match["last"] or match["first"])
    step = whole_number(match["step"] or "1")

    def following(length: int) -> int:
        return length * step if match["times"] else length + step

    if last < first or following(first) <= first:
        raise argparse.ArgumentTypeError(f"the range {text!r} doesn't rise")
    length = first
    while length <= last:
        yield length
        length = following(length)


def _names_among(text: str, known: Collection[str]) -> list[str]:
    names = _words(text)
    for name in names:
        if name not in known:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
    return names


def _presets(text: str) -> list[str]:
    return _names_among(text.lower(), PRESETS)


def _tasks(text: str) -> list[str]:
    return list(dict.fromkeys(_names_among(text, TASKS)))


def _cache_types(text: str) -> list[CacheType]:
    """`f16` always comes first, because the others are measured against it."""
    named = map(CacheType, _names_among(text.lower(), list(CacheType)))
    return list(dict.fromkeys([CacheType.F16, *named]))


def _shapes(text: str) -> list[tuple[int, int]]:
    shapes = [word.split("x") for word in _words(text.lower())]
    if any(len(shape) != 2 for shape in shapes):
        raise argparse.ArgumentTypeError(f"{text!r} is not HIDDENxFFN, such as 4096x14336")
    width = options.between(1, MAX_WIDTH)
    return [(width(hidden), width(ffn)) for hidden, ffn in shapes]


def _expert(text: str) -> int | str:
    return text if text == "shared" else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    _add_work_options(parser)
    _add_timing_options(parser)
    _add_destination_options(parser)
    _add_whole_model_options(parser)
    _add_serving_options(parser)


def _add_work_options(parser: argparse.ArgumentParser) -> None:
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


def _add_timing_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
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


def _add_destination_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--report", type=Path, metavar="DIR", help="write JSON, Markdown, CSV and plots")
    add("--json", metavar="PATH", help="write the JSON alone; - writes it instead of the table")
    add("--force", action="store_true", help="replace an existing report")


def _add_whole_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("whole models").add_argument
    add("--whole-model", action="store_true", help="time prompts and generation, and measure quality and memory")
    add("--gen", type=options.between(1, MAX_LENGTH), metavar="N", help="tokens to generate (default: 32)")
    add("--depth", type=functools.partial(lengths, least=0), metavar="LIST", help="context before the timed part")
    add("--parallel", type=functools.partial(lengths, most=MAX_PARALLEL), metavar="LIST", help="sequences at once")
    add("--baseline", metavar="MODEL", help="to measure quality against (default: the most precise one given)")
    add(
        "--context",
        type=options.between(1, MAX_CONTEXT),
        metavar="N",
        help=f"that the advised file must have room for (default: {DEFAULT_CONTEXT})",
    )
    add("--text", type=Path, metavar="FILE", help="to measure quality on (default: a bundled mix of prose and code)")
    add("--cache-type", type=_cache_types, metavar="LIST", help=f"KV caches to compare, of {', '.join(CacheType)}")
    add("--no-quality", action="store_true", help="measure only speed and memory")


def _add_serving_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving")
    add = group.add_argument
    add("--serving", action="store_true", help="time the server on everyday work, with and without speculation")
    add("--tasks", type=_tasks, metavar="LIST", help=f"of {', '.join(TASKS)} (default: those that fit the time)")
    add("--texts", choices=TEXT_SETS, help="which set of texts (default: first)")
    add(
        "--time-limit",
        type=options.between(1, 86_400, float),
        metavar="SECONDS",
        help=f"for each model (default: {DEFAULT_TIME_LIMIT}, or none with --tasks)",
    )
    peers.add_arguments(group)


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from ..bench.measure import harness
    from ..bench.report import figures
    from ..files.naming import locate
    from ..support.progress import progress_bar
    from ..support.threads import set_threads

    _check_options_go_together(arguments)
    _check_destinations(arguments)
    set_threads(arguments.threads)
    baselines = [] if arguments.baseline is None else [arguments.baseline]
    located = {typed: locate(typed) for typed in dict.fromkeys([*arguments.models, *baselines])}
    with progress_bar() as progress:
        progress("reading and planning", 0)
        report = harness.measure(_request(arguments, located), _public_command(arguments, located), progress)
    if not any(workload.rows for workload in report.workloads):
        print("kopitiam-mlx: interrupted before any row was finished; nothing was written", file=sys.stderr)
        return options.INTERRUPTED
    try:
        _save(report, arguments)
    except KopitiamError:  # The measurements are shown whole if they couldn't be saved.
        _show(report, arguments, saved_page=None)
        raise
    _show(report, arguments, saved_page=arguments.report and arguments.report / "report.md")
    if report.partial:
        return options.INTERRUPTED
    return options.MISS if figures.faults(report) else 0


def _kind(arguments: argparse.Namespace) -> "WorkloadKind":
    if arguments.serving:
        return "serving"
    return "model" if arguments.whole_model else "block"


class _OptionRule(NamedTuple):
    names: tuple[str, ...]
    are_allowed: bool
    complaint: str


def _check_options_go_together(arguments: argparse.Namespace) -> None:
    kind = _kind(arguments)
    has_model = bool(arguments.models)
    if has_model and (arguments.preset or arguments.shape or arguments.quant):
        raise InputError("--preset, --shape and --quant describe a synthetic file, so they can't go with MODEL")
    block_options = ("layer", "expert", "activation", "shape")
    model_options = ("gen", "depth", "parallel", "baseline", "context", "text", "cache_type", "no_quality")
    rules = (
        _OptionRule(block_options, kind == "block", "is for one block, not for a whole model"),
        _OptionRule(model_options, kind == "model", "needs --whole-model"),
        _OptionRule(("seq", "whole_model"), kind != "serving", "can't go with --serving"),
        _OptionRule(("tasks", "texts", "time_limit", "peer"), kind == "serving", "needs --serving"),
        _OptionRule(("peer_model", "peer_key", "peer_timeout"), bool(arguments.peer), "needs --peer"),
        _OptionRule(("expert", "baseline", "context", "text"), has_model, "needs a MODEL"),
        _OptionRule(("layer",), has_model or not arguments.layer, "needs a MODEL"),  # A synthetic file has a layer 0.
        _OptionRule(("baseline", "text"), not arguments.no_quality, "can't go with --no-quality"),
    )
    for rule in rules:
        for name in rule.names:
            if not rule.are_allowed and _was_given(getattr(arguments, name)):
                raise InputError(f"--{name.replace('_', '-')} {rule.complaint}")


def _was_given(value: object) -> bool:
    """Whether an option has anything but its default. Zero counts as given."""
    return value is not None and value is not False and value != []


def _request(arguments: argparse.Namespace, located: "Mapping[str, Whereabouts]") -> "BenchRequest":
    from ..bench.measure.planning import BenchRequest

    default_lengths = DEFAULT_PROMPT_LENGTHS if arguments.whole_model else DEFAULT_BLOCK_LENGTHS
    return BenchRequest(
        kind=_kind(arguments),
        lengths=arguments.seq or default_lengths,
        models=[located[typed] for typed in arguments.models],
        shapes=[*arguments.preset, *arguments.shape] or [DEFAULT_PRESET],
        quants=[quant.upper() for quant in arguments.quant] or [DEFAULT_QUANT],
        dtype=arguments.dtype,
        contenders=arguments.contenders,
        precision=arguments.precision / 100,
        budget=arguments.budget,
        layer=arguments.layer or 0,
        expert=arguments.expert,
        activation=arguments.activation,
        rotate=not arguments.no_rotate,
        generated=arguments.gen or DEFAULT_GENERATED,
        depths=arguments.depth or (),
        parallel=arguments.parallel or (1,),
        quality=not arguments.no_quality,
        baseline=located.get(arguments.baseline),
        context=arguments.context or DEFAULT_CONTEXT,
        text=arguments.text,
        cache_types=arguments.cache_type or (),
        tasks=arguments.tasks or (),
        text_set=arguments.texts or TEXT_SETS[0],
        peers=peers.addresses(arguments),
        time_limit=arguments.time_limit or (None if arguments.tasks else DEFAULT_TIME_LIMIT),
    )


def _public_command(arguments: argparse.Namespace, located: "Mapping[str, Whereabouts]") -> str:
    """The command to record in the report: with no destinations, and with its files' own names and no folders."""
    from ..bench.measure.planning import public_name

    kept = ["kopitiam-mlx"]
    words = iter(arguments.words)
    for word in words:
        option, equals, value = word.partition("=")
        if option in ("--report", "--json", "--baseline", "--text"):
            path = value if equals else next(words)
            if option in ("--baseline", "--text"):
                kept += [option, public_name(located[path].name if path in located else path)]
        elif option in peers.PRIVATE_OPTIONS:
            kept += peers.public_words(option, value if equals else next(words))
        elif option != "--force":
            kept.append(public_name(located[word].name) if word in arguments.models else word)
    return shlex.join(kept)


def _json_path(arguments: argparse.Namespace) -> Path | None:
    return None if arguments.json in (None, "-") else Path(arguments.json)


def _check_destinations(arguments: argparse.Namespace) -> None:
    from ..bench.render import saving
    from ..support.storage import check_destination

    if path := _json_path(arguments):
        check_destination(path, arguments.force)
    if arguments.report:
        saving.check_folder(arguments.report, arguments.force)


def _save(report: "Report", arguments: argparse.Namespace) -> None:
    from ..bench.render import saving
    from ..bench.report.records import to_json
    from ..support.storage import save_text

    if path := _json_path(arguments):
        save_text(path, to_json(report))
    if arguments.report:
        saving.save_folder(report, arguments.report)


def _show(report: "Report", arguments: argparse.Namespace, saved_page: Path | None) -> None:
    from ..bench.render import terminal
    from ..bench.report.records import to_json
    from ..support.output import plain, standard_console

    if arguments.json == "-":
        sys.stdout.write(to_json(report))
    elif saved_page:
        console = standard_console()
        console.print(plain(f"The detail is in {saved_page}.", "dim"), soft_wrap=True)
        terminal.print_answer(report, console)
    else:
        terminal.print_report(report, standard_console())
