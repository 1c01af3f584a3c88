import re

import pytest

from tests.docs.snippets import PAGES, blocks
from tests.support import ROOT
from tools.generate import derived_files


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


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text()
    pages = (page.relative_to(ROOT / "docs").as_posix() for page in (ROOT / "docs").rglob("*.md"))
    assert [page for page in pages if f"({page})" not in index] == ["README.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_names_its_language_so_that_it_is_run(page):
    assert len(re.findall(r"^ *```", page.read_text(), re.MULTILINE)) == 2 * len(blocks(page))


def test_the_readmes_example_is_the_one_in_examples():
    (example,) = (block.text for block in blocks(ROOT / "README.md") if block.language == "python")
    assert example in (ROOT / "examples/ragged_attention.py").read_text()
