"""The README and the pages under docs/ lead where they say, and list what they promise to."""

import re
from pathlib import Path

import pytest

from torch_suite import exceptions

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page: Path) -> list[str]:
    """The relative ones."""
    targets = re.findall(r"\]\(([^)]*)\)", prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    def resolves(link: str) -> bool:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in links(page) if not resolves(link)]


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# `accl`'s set-up\n```\n# Code\n```\n"
        "[1](#accls-set-up) [2](a.md#accls-set-up) [3](b.md) [4](a.md#other) [5](#code)"
    )
    assert broken_links(page) == ["b.md", "a.md#other", "#code"]


def test_the_architecture_names_files_that_exist():
    named = re.findall(
        r"`([\w/]+/\w+\.(?:h|cpp|cuh))`", prose(ROOT / "docs/internals/architecture.md")
    )
    assert named
    assert [path for path in named if not (ROOT / "csrc" / path).exists()] == []


def test_the_readme_lists_every_page():
    assert {str(page.relative_to(ROOT)) for page in PAGES} - set(links(README)) == set()


def test_the_exceptions_to_torchs_suite_are_listed():
    listed = set(re.findall(r"`(test_\w+)`", prose(ROOT / "docs/internals/testing.md")))
    assert listed == {*exceptions.CANNOT_PASS, *exceptions.NEED_OWN_GPUS, *exceptions.VARIABLES}
