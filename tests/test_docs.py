"""The code in docstrings and pages runs, and their links lead somewhere."""

import doctest
import importlib
import re

import pytest

import dparrays.lang as dl
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("package", ["dparrays", "dparrays.torch"])
def test_every_public_name_has_an_example_that_runs(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        examples = [test for test in doctest.DocTestFinder().find(getattr(module, name)) if test.examples]
        assert examples, name
        assert not any(doctest.DocTestRunner().run(test).failed for test in examples), name


@pytest.mark.parametrize("page", list(filter(code_blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    """Its blocks continue one another, and check their own results."""
    scope = {}
    for block in code_blocks(page):
        exec(compile(block, str(page), "exec"), scope)
    assert re.search(r"^ *(assert |\S*assert_)", "".join(code_blocks(page)), re.M)


def test_the_reference_names_the_whole_language():
    text = " ".join(re.findall("`.*?`", (ROOT / "docs/lang.md").read_text()))
    for name in dl.__all__:
        assert re.search(rf"\b{name}\b", text), name
        assert getattr(dl, name).__doc__, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()
