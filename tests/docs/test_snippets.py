"""Every docstring example and every snippet of the manual runs, and its links lead somewhere."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import lrnjax
from tests.layers.conftest import compile_quickly as compile_quickly
from tests.models import graphs

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("lrnjax/**/*.py"))
    if ">>>" in path.read_text("utf-8")
]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert "lrnjax._ops.lrn.api" in MODULES and all(r.attempted for r in results)
    assert sum(r.failed for r in results) == 0


@pytest.fixture(scope="module")
def googlenet(tmp_path_factory):
    return graphs.save_googlenet(tmp_path_factory.mktemp("weights") / "googlenet.onnx")


# test_recipes.py runs the recipes.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p) and p.name != "recipes.md"], ids=lambda page: page.name
)
def test_snippets(page, googlenet, tmp_path, monkeypatch):
    """Top to bottom in one namespace. Some assert their own results."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / googlenet.name).hardlink_to(googlenet)
    namespace = {"__name__": "__main__"}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)


def test_the_type_checker_sees_the_readmes_snippet():
    (snippet,) = snippets(ROOT / "README.md")
    assert snippet.partition("import lrnjax\n")[2] in (ROOT / "tests/typing/user.py").read_text()


def test_the_api_page_has_every_function_with_its_signature():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    signatures = dict(re.findall(r"^```text\n(\w+)(\(.*?\))\n```", text, re.DOTALL | re.MULTILINE))
    functions = [name for name in lrnjax.__all__ if inspect.isfunction(getattr(lrnjax, name))]
    assert set(functions) - set(signatures) == {"choose_implementation", "prefer_implementation"}

    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    for name, signature in signatures.items():
        documented = eval(f"(lambda {signature[1:-1]}: None)")
        assert parameters(documented) == parameters(getattr(lrnjax, name))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    links = re.findall(r"\]\((?!https:)([^)]+)", prose)
    assert [link for link in links if not leads_somewhere(link)] == []
