"""The advice that ends a comparison of files, and the answer on a terminal."""

from xml.etree import ElementTree

import pytest

from kopitiam_mlx.bench.render import advice, exports, plots
from kopitiam_mlx.bench.report import files
from kopitiam_mlx.bench.report.records import Interval, MemoryNeed, Quality, to_json

from ..helpers.reports import as_whole_model, make_report

GB = 10**9
# Each file's gigabytes and divergence. Q5's divergence is under the limit, but the top of its interval isn't.
FILES = {"F16": (16, None), "Q8": (8, 0.001), "Q6": (6, 0.005), "Q5": (5, 0.0095), "Q4": (4, 0.03)}


def comparison(sizes=FILES, usable=100):
    report = make_report()
    report.workloads = []
    for name, (gigabytes, divergence) in sizes.items():
        workload = as_whole_model(make_report(name=f"Some-Model-{name}.gguf").workloads[0], gigabytes * GB)
        workload.quality = Quality(999, "Some-Model-F16.gguf", Interval(20, 15, 26))
        if divergence:
            workload.quality.divergence = Interval(divergence, 0.9 * divergence, 1.1 * divergence)
            workload.quality.perplexity_ratio = Interval(1.02, 1.01, 1.03)
        workload.memory_need = MemoryNeed(8192, (gigabytes + 1) * GB, usable * GB)
        report.workloads.append(workload)
    return report


def verdicts(report):
    return advice.verdicts(files.files(report))


def answer_of(cli, tmp_path, report):
    (tmp_path / "report.json").write_text(to_json(report))
    out = cli("show", tmp_path)[1]
    return out[out.index("Timed ") :].splitlines()


def words_in(svg):
    return " ".join(ElementTree.fromstring(svg).itertext())


def test_a_loss_is_negligible_only_if_its_whole_interval_is():
    assert verdicts(comparison())[0] == "Smallest with a negligible loss of quality: Q6 (6.0 GB)."


def test_with_an_outside_baseline_no_file_may_qualify():
    assert "none of these" in verdicts(comparison({"Q4": (4, 0.03), "Q3": (3, 0.1)}))[0]


@pytest.mark.parametrize(("usable", "best"), [(17, "F16 (17.0 GB of 17.0 GB)"), (8, "Q6 (7.0 GB of 8.0"), (4, "none")])
def test_the_best_file_is_the_closest_that_has_room_for_the_context(usable, best):
    assert f"with a context of 8,192: {best}" in verdicts(comparison(usable=usable))[1]


def test_one_file_gets_no_advice():
    assert verdicts(comparison({"Q4": (4, 0.03)})) == []


def test_the_saved_page_has_the_advice_its_rule_and_paired_perplexities():
    page = exports.markdown(comparison())
    for words in ("negligible loss of quality: Q6", "is at most 0.01", "| 1.020x ±0.010 |", "| 20.0 | base |"):
        assert words in page


def test_a_busy_machine_changes_neither_the_advice_nor_which_plots_there_are():
    report = comparison()
    for workload in report.workloads:
        workload.rows[1].busy = True
    drawn = plots.plots(report)
    assert verdicts(report) == verdicts(comparison())
    assert "smallest with a negligible loss" in words_in(drawn["files.svg"])
    assert "tok/s" not in words_in(drawn["files.svg"])
    for svg in drawn.values():
        assert "5 files of Some-Model" in words_in(svg)
        assert "Chip" in words_in(svg)
        assert "(machine busy)" in words_in(svg)


@pytest.mark.parametrize("count", [5, 40])
def test_the_advice_comes_last_within_one_screen(cli, tmp_path, count):
    answer = answer_of(cli, tmp_path, comparison({f"Q{n}": (n + 1, 0.1 / (n + 1)) for n in range(count)}))
    assert len(answer) <= 22
    assert any(line.startswith("Best that fits") for line in answer[-2:])
    assert any("more, in the tables" in line for line in answer) == (count == 40)


def test_a_summary_of_many_rows_is_cut_to_one_screen(cli, tmp_path):
    report = make_report(ours=[1e-3] * 30, peer=[2e-3] * 30, lengths=range(1, 31))
    for row in report.workloads[0].rows:
        row.phase = "prompt"
    answer = answer_of(cli, tmp_path, report)
    assert len(answer) == 22
    assert answer[-2:] == ["  and 12 more, in the tables", "Every check against the float64 reference passed."]
