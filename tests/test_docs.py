"""The manual's links lead somewhere, and every page can be reached."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_FOLDERS = "attnfast", "benchmarks", "csrc", "examples", "mk", "tests", "triton_kernels"
SOURCE_SUFFIXES = {".py", ".h", ".cpp", ".cu", ".cuh", ".mk", ".txt", ".toml"}


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The relative links and images."""
    without_code = re.sub(r"`[^`]*`", "", prose_of(page))
    return re.findall(r"\]\((?!\w+:)([^)]+)\)", without_code)


def target_of(link, page):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def resolves(link, page):
    target, anchor = target_of(link, page), link.partition("#")[2]
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert [link for link in links_of(page) if not resolves(link, page)] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The user's `to_dict`\n```sh\n# comment\n```\n`x[0](y)` [a](https://example.com)\n"
        "[`b`](page.md#the-users-to_dict) [c](#comment) ![d](gone.png)\n"
    )
    assert {link: resolves(link, page) for link in links_of(page)} == {
        "page.md#the-users-to_dict": True,
        "#comment": False,
        "gone.png": False,
    }


def test_every_page_that_the_source_names_exists():
    files = [*ROOT.iterdir(), *(x for name in SOURCE_FOLDERS for x in (ROOT / name).rglob("*"))]
    named = {
        (link, str(file.relative_to(ROOT)))
        for file in files
        if file.suffix in SOURCE_SUFFIXES or file.name == "Makefile"
        for link in re.findall(r"\bdocs/[\w/]+\.md(?:#[\w-]+)?", file.read_text(encoding="utf-8"))
    }
    assert named
    assert {(link, file) for link, file in named if not resolves(link, README)} == set()


def test_every_page_can_be_reached_from_the_readme():
    unseen, waiting = set(PAGES) - {README}, [README]
    while waiting:
        page = waiting.pop()
        found = unseen & {target_of(link, page) for link in links_of(page)}
        unseen -= found
        waiting += found
    assert unseen == set()
