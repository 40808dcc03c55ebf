"""Show what changed between two reports, and fail on a regression."""

import argparse

from ..errors import ReportError
from ..support.text import counted
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a report.json, or its folder")
    parser.add_argument("new", metavar="NEW")
    percent = options.between(0, 1000, float)
    parser.add_argument(
        "--threshold", type=percent, default=10, metavar="PERCENT", help="of a regression (default: 10)"
    )


def run(arguments: argparse.Namespace) -> int:
    from ..bench.report.comparison import compare
    from ..bench.report.records import read_report
    from ..support.output import plain, standard_console, table

    comparison = compare(read_report(arguments.old), read_report(arguments.new), arguments.threshold / 100)
    if not comparison.changes:
        raise ReportError(f"the reports have no timing in common. {' '.join(comparison.differences)}")
    console = standard_console()
    for difference in comparison.differences:
        console.print(plain(difference, "yellow"))
    for workload in dict.fromkeys(change.workload for change in comparison.changes):
        rows = []
        for change in (change for change in comparison.changes if change.workload == workload):
            value, low, high = (f"{end - 1:+.1%}" for end in change.ratio) if change.ratio else ("", "", "")
            verdict = "REGRESSION: " * change.is_regression + change.verdict
            rows.append([change.row, change.contender, value, f"{low} to {high}" if low else "", verdict])
        columns = ("work", "contender", "time", "95% interval", "verdict")
        console.print("", plain(workload, "bold"), table(columns, rows, right=("time", "95% interval")), sep="\n")
    regressions = sum(change.is_regression for change in comparison.changes)
    unsure = sum(change.ours and change.verdict == "unsure" for change in comparison.changes)
    doubt = f", and {unsure} too noisy to judge: try a longer --budget" if unsure else ""
    ours = counted(sum(change.ours for change in comparison.changes), "comparison")
    console.print(
        "", plain(f"{counted(regressions, 'regression')} in {ours} of our backends{doubt}.", "bold"), sep="\n"
    )
    return options.MISS if regressions else 0
