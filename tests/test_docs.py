"""Checks the manual's links, repository paths and quoted error messages against the source tree."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCS_DIRECTORY = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS_DIRECTORY.rglob("*.md")])
SOURCE_DIRECTORIES = ("actors", "benchmarks", "configs", "docs", "k8s", "serve_app", "tests")
CODE_BLOCK_PATTERN = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
REPOSITORY_PATH_PATTERN = re.compile(rf"(?<![\w/.-])(?:{'|'.join(SOURCE_DIRECTORIES)})/[\w/.-]*\w")


@pytest.fixture(params=PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def page(request):
    return request.param


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def list_relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)) if "://" not in link]


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


def list_missing_paths(text):
    return [path for path in REPOSITORY_PATH_PATTERN.findall(text) if not (ROOT / path).exists()]


def read_string_literals():
    """Return the product's string literals, one per line. Each literal part of an f-string is a separate line."""
    literals = []
    for path in [*ROOT.glob("actors/**/*.py"), *ROOT.glob("serve_app/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                literals.append(node.value)
    return "\n".join(literals)


def test_page_links_and_anchors_resolve(page):
    assert [link for link in list_relative_links(page) if not is_valid_link(page, link)] == []


def test_page_repository_paths_exist(page):
    if page.name == "CHANGELOG.md":
        pytest.skip("the changelog may name removed files")
    assert list_missing_paths(page.read_text()) == []


def test_index_links_to_every_page():
    index = DOCS_DIRECTORY / "README.md"
    linked_pages = {DOCS_DIRECTORY / link for link in list_relative_links(index)}
    assert set(DOCS_DIRECTORY.rglob("*.md")) - linked_pages == {index}


def test_source_references_to_pages_exist():
    source_paths = list(ROOT.glob("*.yaml"))
    for directory in SOURCE_DIRECTORIES:
        source_paths += [path for path in (ROOT / directory).rglob("*") if path.suffix in (".py", ".yaml", ".txt")]
    missing_paths = [path for source_path in source_paths for path in list_missing_paths(source_path.read_text())]
    assert [path for path in missing_paths if path.endswith(".md")] == []


def test_troubleshooting_messages_occur_in_source():
    text = (DOCS_DIRECTORY / "use" / "troubleshooting.md").read_text().partition("## Symptoms")[0]
    fragments = []
    for first_cell in re.findall(r"^\| (`.*?) \|", text, re.MULTILINE):
        for message in re.findall(r"`([^`]+)`", first_cell):
            fragments += [fragment.strip() for fragment in message.split("...")]
    literals = read_string_literals()
    assert fragments
    assert [fragment for fragment in fragments if fragment not in literals] == []
