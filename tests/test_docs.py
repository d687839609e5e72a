"""The Python in each page of the manual runs, block after block, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page, *, mxnet=False):
    """The README has a block for MXNet among the others. That one, like MXNet's page, runs in on_mxnet."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return "\n".join(block for block in blocks if page.name != "README.md" or ("mxnet" in block) == mxnet)


RUN_HERE = [page for page in PAGES if code_of(page) and page.name != "mxnet.md"]


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), str(page), "exec"), {"__name__": "page"})


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page)):
        file, _, anchor = target.partition("#")
        yield ((page.parent / file).resolve() if file else page), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    for file, anchor in links_of(page):
        assert file.exists()
        assert not anchor or anchor in anchors_of(file), file.name


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links_of(PAGES[0])}
