import json
import re

import pytest

from tests.support import ROOT, cli, found
from tools.generate import derived_files

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "fixtures/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_generated_pages_are_current():
    for path, text in derived_files().items():
        assert path.read_text() == text, "run `make generate`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(#([^)]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readmes_example_is_the_one_that_is_run():
    assert blocks("README.md", "python")[0] in (ROOT / "examples/ragged_attention.py").read_text()


def test_the_formats_example_is_valid():
    assert found(json.loads(blocks("docs/format.md", "json")[0])) == []


@pytest.mark.parametrize("page", ["README.md", "docs/validate.md"])
def test_the_shown_finding_is_what_validate_prints(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    command, _, shown = blocks(page, "console")[0].partition("\n")
    _, out, err = cli(*command.split()[2:])
    assert out + err == shown
