import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import kopitiam_mlx as km
from kopitiam_mlx.bench.render import exports, plots, prose
from kopitiam_mlx.bench.report import figures
from kopitiam_mlx.bench.report.records import Interval, Quality, Result, read_report, to_json

from ..helpers.builders import ROOT
from ..helpers.reports import as_whole_model, make_report, samples

HOSTILE = "=cmd|[red]*x*</text><script>$\\frac$ ![i](u)\x1b[2J\n# end"


def saved(tmp_path, report, name="report.json"):
    (tmp_path / name).write_text(to_json(report))
    return tmp_path / name


def test_the_figures_follow_from_the_samples():
    one, _, eight, peer = figures.lines(make_report(noise=0).workloads[0])
    assert one.tokens_per_second == pytest.approx(1000)
    assert one.gflops == pytest.approx(15)
    assert one.gigabytes_per_second == pytest.approx(10)
    assert one.fraction_of_limit == pytest.approx(0.5)
    assert one.bound_by == "memory"
    assert eight.fraction_of_limit == pytest.approx(0.6)
    assert eight.bound_by == "arithmetic"
    assert eight.speedup.value == pytest.approx(3)
    assert eight.baseline == "llama.cpp"
    assert peer.speedup.value == 1


def test_the_table_fits_80_columns_and_a_summary_follows(cli, tmp_path):
    report = make_report(ours=(1e-5, 20), peer=(2e-2, 60), lengths=(1, 65536), noise=0.8)
    workload = report.workloads[0]
    workload.rows[0].results[0].queued_samples = samples(1e-5)
    workload.entrants[2].name = "metal:dequant16"
    workload.rows[0].results.append(Result("metal:dequant16", "skipped", "too slow: about 99 s a call"))
    for shown in (report, make_report(noise=0)):
        status, out, _ = cli("show", saved(tmp_path, shown))
        assert status == 0
        assert "\x1b" not in out
        assert max(map(len, out.splitlines())) <= 80
        assert "for one block, not for a model" in out
        assert ("queued" in out) == (shown is report)
        assert ("skipped: too slow" in out) == (shown is report)
    assert out.splitlines()[-3:-1] == [
        "  1 token: 1000 tokens/s, 2.00x llama.cpp (2.00 to 2.00)",
        "  8 tokens: 4000 tokens/s, 3.00x llama.cpp (3.00 to 3.00)",
    ]
    assert "cpu (ours)" in out


def test_prompts_and_generation_are_given_apart_and_a_loose_ratio_not_at_all(cli, tmp_path):
    report = make_report(noise=0.001)
    prompt, generation = as_whole_model(report.workloads[0]).rows
    prompt.limits = {}
    generation.limits = {}
    generation.results[1].samples = samples(6e-3, noise=1, count=6)
    for text in (cli("show", saved(tmp_path, report))[1], exports.markdown(report)):
        assert re.search(r"prompt of 1: .* 2.00x llama.cpp .*\n.* generation after 8: .* unsettled", text)
        assert not re.search(r"GFLOP|of limit|±\d{3}|[!~]", text)


def test_steps_drift_and_impossible_shares_are_pointed_out(cli, tmp_path):
    report = make_report(ours=(1e-4, 2e-3, 4e-3), peer=(2e-3, 6e-3, 6e-3), lengths=(1, 32, 33))
    report.workloads[0].rows[0].results[1].samples = samples(2e-3) + samples(3e-3)
    report.workloads[0].rows[1].results[1].samples = samples(6e-3, noise=0.2, count=8)
    out = " ".join(cli("show", saved(tmp_path, report))[1].split())
    for words in (
        "Step: cpu takes 2.0x as long at 33 as at 32",
        "Fault in the method: over 100% of the limit for cpu at 1,",
        "Speed drifted during the run for llama.cpp at 1.",
    ):
        assert words in out


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["BOM", "CRLF", "UTF-16"],
)
def test_a_resaved_report_opens_whole(tmp_path, resave):
    report = make_report(name="modèle")
    (tmp_path / "report.json").write_bytes(
        resave(json.dumps(json.loads(to_json(report)), indent=1, ensure_ascii=False))
    )
    assert read_report(str(tmp_path)) == report


def _holds(new, old):
    """Whether the new JSON has every value of the old, apart from its version."""
    if isinstance(old, dict):
        return all(_holds(new[key], value) for key, value in old.items() if key != "version")
    if isinstance(old, list):
        return len(new) == len(old) and all(map(_holds, new, old))
    return new == old


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_stored_report_opens_whole_shows_and_compares(cli, tmp_path, version):
    path = ROOT / f"tests/data/report-version-{version}.json"
    assert _holds(json.loads(to_json(read_report(str(path)))), json.loads(path.read_text()))
    assert cli("show", path, "--report", tmp_path)[0] == 0
    assert cli("compare", path, tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[]", "not a kopitiam-mlx report"),
        (lambda text: text.replace('"version": 4', '"version": 5'), "version is 5"),
        (lambda text: text.replace('"hidden": 1000, ', ""), "missing required field `hidden` - at `$.workloads[0]`"),
        (lambda text: text.replace('"samples": [', '"samples": [NaN, '), "samples[0]"),
        (lambda text: text.replace('"samples": [', '"samples": [0, '), ">= 1e-12"),
        (lambda text: text.replace('"contender": "cpu"', '"contender": "x"'), "isn't among the entrants"),
    ],
)
def test_a_damaged_report_gets_one_clear_line(cli, tmp_path, damage, cause):
    (tmp_path / "report.json").write_text(damage(to_json(make_report())))
    status, out, err = cli("show", tmp_path)
    assert status == 2
    assert out == ""
    assert err.count("\n") == 1
    assert cause in err


def _places(value):
    """Yield the container and key of every value in some JSON. Of a list, only the first two items are visited."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = range(min(len(value), 2))
    else:
        return
    for key in keys:
        yield value, key
        yield from _places(value[key])


@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, 0, -1, 1e-300, 1e19, 1e300, "", "x", "wrong", [], {}, [0], True]))
def test_any_one_changed_value_renders_or_is_refused(tmp_path, data, value):
    report = make_report()
    if data.draw(st.booleans()):
        workload = as_whole_model(report.workloads[0], file_bytes=9)
        workload.parameters = 9
        workload.quality = Quality(9, "base", *[Interval(0.5, 0.4, 0.6)] * 4)
    content = json.loads(to_json(report))
    places = list(_places(content))
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = value
    (tmp_path / "report.json").write_text(json.dumps(content))
    try:
        report = read_report(str(tmp_path))
    except km.ReportError as error:
        assert "report.json" in str(error)
    else:
        assert exports.markdown(report).startswith("# kopitiam-mlx report")
        assert exports.csv_text(report).count("\n") <= 5


def test_text_from_a_file_stays_text_everywhere(cli, tmp_path):
    report = make_report(name=HOSTILE)
    report.command = report.machine["cpu"] = HOSTILE + "\n```"
    shown = prose.title(report.workloads[0]).replace("\x1b", "\\x1b").replace("\n", "\\n")
    assert shown in cli("show", saved(tmp_path, report))[1].splitlines()
    html = MarkdownIt().enable("table").render(exports.markdown(report))
    for tag in ("<script", "<img", "<em>", "<h1>end"):
        assert tag not in html
    assert list(csv.reader(io.StringIO(exports.csv_text(report))))[1][0] == "'" + shown
    for svg in plots.plots(report).values():
        assert shown in ElementTree.fromstring(svg).itertext()


def compare(cli, tmp_path, old, new):
    status, out, err = cli("compare", saved(tmp_path, old, "old.json"), saved(tmp_path, new, "new.json"))
    return status, " ".join((out + err).split())


def test_compare_passes_the_same_code_and_catches_a_slowdown(cli, tmp_path):
    old = make_report(noise=0.04)
    for seed in range(10, 200, 10):
        assert compare(cli, tmp_path, old, make_report(noise=0.04, seed=seed))[0] == 0
        status, out = compare(cli, tmp_path, old, make_report(ours=(1.2e-3, 2.4e-3), noise=0.04, seed=seed))
        assert status == 1
        status, out = compare(cli, tmp_path, old, make_report(ours=(0.7e-3, 2.6e-3), noise=0.04, seed=seed))
        assert status == 1  # One length is enough, even if the mean is unchanged.
        assert out.count("REGRESSION") == 1


def test_a_slower_peer_is_no_regression_but_a_wrong_result_is(cli, tmp_path):
    assert compare(cli, tmp_path, make_report(), make_report(peer=(4e-3, 6e-3)))[0] == 0
    new = make_report()
    new.workloads[0].rows[0].results[0] = Result("cpu", "wrong", error=1.0, error_limit=0.06)
    status, out = compare(cli, tmp_path, make_report(), new)
    assert status == 1
    assert "REGRESSION: wrong" in out


def test_a_backend_of_ours_that_no_longer_runs_is_a_regression(cli, tmp_path):
    for index, regressions in ((0, 2), (1, 0)):
        skipped = make_report()
        gone = make_report()
        gone.workloads[0].entrants[index].unavailable = "not here"
        for row, other in zip(skipped.workloads[0].rows, gone.workloads[0].rows, strict=True):
            row.results[index] = Result(row.results[index].contender, "skipped", "too slow")
            del other.results[index]
        for new, word in ((skipped, "skipped"), (gone, "unavailable")):
            status, out = compare(cli, tmp_path, make_report(), new)
            assert status == bool(regressions)
            assert out.count(f"REGRESSION: {word}") == regressions


def test_rows_from_a_busy_machine_are_not_judged(cli, tmp_path):
    new = make_report(ours=(9e-3, 2e-3))
    new.workloads[0].rows[0].busy = True
    status, out = compare(cli, tmp_path, make_report(), new)
    assert status == 0
    assert "machine was busy" in out


def test_compare_says_when_the_machine_or_the_work_differs(cli, tmp_path):
    new = make_report(lengths=(1, 9))
    new.machine["cpu"] = "Other"
    out = compare(cli, tmp_path, make_report(), new)[1]
    assert "The machine differs: cpu Chip -> Other." in out
    assert "The work differs" in out
    new.workloads[0].hidden += 1
    status, out = compare(cli, tmp_path, make_report(), new)
    assert status == 2
    assert "no timing in common" in out
