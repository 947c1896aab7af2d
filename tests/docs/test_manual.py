"""The manual's samples run, its links lead somewhere, and it names everything that is public."""

import ast
import inspect
import re
from pathlib import Path

import pytest

from kvferry import engine
from kvferry.engine.api.options import Keywords

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SAMPLE = re.compile(r"^(<!-- not run: .*-->\n+)?```python\n((?s:.*?))^```", re.MULTILINE)


def samples(page):
    """Each is padded, so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    return ["\n" * text.count("\n", 0, found.start(2)) + found[2] for found in SAMPLE.finditer(text) if not found[1]]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
async def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for sample in samples(page):
        outcome = eval(compile(sample, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
        if inspect.iscoroutine(outcome):
            await outcome
    assert any(getattr(value, "__module__", "").startswith("kvferry") for value in namespace.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_the_api_page_names_all_that_is_public():
    text = (ROOT / "docs" / "api.md").read_text()
    classes = engine.Engine, engine.BlockingEngine, engine.Handle, engine.PrefixCache
    members = [name for kind in classes for name in vars(kind) if not name.startswith("_")]
    names = [*engine.__all__, *members, *Keywords.__optional_keys__, *engine.Reason]
    assert [name for name in names if not re.search(rf"`[^`\n]*\b{name}\b", text)] == []


def test_ci_runs_the_readme_command():
    command = (ROOT / ".ci" / "run").read_text().splitlines()[-1]
    assert command in PAGES[0].read_text()
