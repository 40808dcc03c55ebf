"""The manual's Python examples run, and its links lead somewhere."""

import re
import shutil

import pytest

from .helpers.builders import ROOT
from .helpers.scripted_models import write_scripted
from .helpers.vision_oracle import vision_oracle

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUOTES_SOURCE = ROOT / "docs/architecture.md"
WEATHER_CALL = ["<tool_call>", '\n{"name": "weather", "arguments": {"city": "Ipoh"}}\n', "</tool_call>"]


def examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page != QUOTES_SOURCE], ids=name_of)
def test_a_pages_examples_run_one_after_another(page, tmp_path, monkeypatch):
    write_scripted(tmp_path, WEATHER_CALL, control=["<tool_call>", "</tool_call>"], name="model")
    (tmp_path / "before").mkdir()
    shutil.copy(ROOT / "tests/data/report-version-2.json", tmp_path / "before/report.json")
    seeing = vision_oracle("qwen3vl")
    (tmp_path / "vision").mkdir()
    shutil.copy(seeing.path, tmp_path / "vision/model.gguf")
    shutil.copy(seeing.mmproj, tmp_path / "vision")
    (tmp_path / "photo.png").write_bytes(seeing.pictures[0])
    monkeypatch.chdir(tmp_path)
    variables = {}
    for example in examples(page):
        exec(compile(example, name_of(page), "exec"), variables)
    if "tools" in variables:
        assert variables["messages"][2]["content"] == "It is raining in Ipoh."


def test_the_family_that_the_manual_quotes_is_as_the_source_has_it():
    (quoted,) = examples(QUOTES_SOURCE)
    assert quoted in (ROOT / "kopitiam_mlx/models/families/glm.py").read_text()


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("reports/*.md"))], ids=name_of)
def test_links_within_the_project_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []
