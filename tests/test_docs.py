"""The manual's links, anchors, paths and names lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest

import darkpy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = [".ci", "benchmarks", "cfg", "darkpy", "docs", "kernels", "scripts", "tests"]
SOURCE_SUFFIXES = (".py", ".h", ".cu", ".cpp")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, target):
    path, _, anchor = target.partition("#")
    file = page.parent / path if path else page
    return file.exists() and (not anchor or anchor in anchors(file))


@every_page
def test_links_and_anchors_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [target for target in targets if not leads_somewhere(page, target)] == []


@every_page
def test_cited_paths_exist(page):
    """A source file may be cited by the end of its path. NAME stands for any name."""
    files = [f"/{path.relative_to(ROOT)}" for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    words = {word.rstrip(".") for word in re.findall(r"[\w./-]+", page.read_text())}
    words = {word for word in words if "NAME" not in word and not word.startswith(("..", "/"))}

    paths = [word for word in words if "/" in word and word.split("/")[0] in FOLDERS]
    assert [path for path in paths if not (ROOT / path).exists()] == []

    sources = [word for word in words if Path(word).suffix in SOURCE_SUFFIXES]
    assert [source for source in sources if not any(file.endswith(f"/{source}") for file in files)] == []


def test_a_linked_name_is_in_the_file_that_it_links_to():
    links = [
        (name, page.parent / path)
        for page in PAGES
        for name, path in re.findall(r"\[`([\w.]+)`\]\(([^)#]+)\)", prose(page))
        if path.endswith(SOURCE_SUFFIXES) and not name.endswith(SOURCE_SUFFIXES)
    ]
    assert len(links) > 50
    absent = [
        (name, file.name)
        for name, file in links
        if not set(name.split(".")) <= set(re.findall(r"\w+", file.read_text()))
    ]
    assert absent == []


def test_the_api_reference_has_every_export_and_keyword():
    code = " ".join(re.findall(r"`+([^`]+)`+", (ROOT / "docs/api.md").read_text()))
    methods = [darkpy.Model.detect, darkpy.Model.detect_video, darkpy.Model.valid]
    functions = [darkpy.load, darkpy.train, darkpy.check, *methods]
    keywords = [name for function in functions for name in inspect.signature(function).parameters]
    assert {*darkpy.__all__, *keywords} - set(re.findall(r"\w+", code)) == set()
