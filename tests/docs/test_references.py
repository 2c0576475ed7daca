"""All that the manual names is there: pages, headings, files, modules, targets and options."""

import re
from functools import cache

import pytest

from roost.core.model.reasons import ReasonCode
from tests.docs.pages import PAGES, ROOT, Page
from tests.docs.rules import unknown_words

_FOLDERS = ("deploy", "docs", "protos", "scripts", "services", "shared", "tests")
every_page = pytest.mark.parametrize("page", PAGES, ids=str)


@cache
def _paths():
    found = (path for folder in _FOLDERS for path in (ROOT / folder).rglob("*"))
    return [f"/{path.relative_to(ROOT)}" for path in found if "__pycache__" not in path.parts]


def _code(page):
    return [*page.code_spans(), *(line for block in page.blocks for line in block.commands())]


def _leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.path.parent / file if file else page.path
    return target.exists() and (not anchor or anchor in Page(target).anchors())


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    links = [link for link in page.links() if not link.startswith("https://")]
    assert [link for link in links if not _leads_somewhere(page, link)] == []


@every_page
def test_paths_are_in_the_repository(page):
    from_the_top = rf"(?<![\w/.-])(?:{'|'.join(_FOLDERS)})/[\w./*-]*[\w*]"
    paths = [path for code in _code(page) for path in re.findall(from_the_top, code)]
    # To kubectl, `deploy/roost-head` is a Deployment.
    paths = [path for path in paths if not path.startswith("deploy/roost-")]
    assert [path for path in paths if not any(ROOT.glob(path))] == []

    # A page may also name a source file or a package by the end of its path.
    readers_own = "".join(block.text + block.file for block in page.blocks)
    ends = [
        f"/{span.rstrip('/')}"
        for span in page.code_spans()
        if re.fullmatch(r"[a-z_][a-z0-9_/]*(\.py|\.proto|/\w+/)", span) and span not in readers_own
    ]
    assert [end for end in ends if not any(path.endswith(end) for path in _paths())] == []


@every_page
def test_commands_exist(page):
    code = "\n".join(_code(page))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"\bmake ([a-z][\w-]*)", code)) <= set(targets)

    modules = [ROOT / name.replace(".", "/") for name in re.findall(r"-m (tests\.[\w.]+)", code)]
    runnable = [(each.with_suffix(".py"), each / "__main__.py") for each in modules]
    assert [files for files in runnable if not any(file.exists() for file in files)] == []

    assert [word for span in page.code_spans() for word in unknown_words(span)] == []


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in Page(ROOT / "README.md").links()}
    assert {page.name for page in PAGES} - linked == {"README.md"}


def test_every_reason_is_documented_with_its_outlook():
    rows = re.findall(
        r"^\| (.+?) \| `([A-Z_]+)` \|", (ROOT / "docs/reference/reasons.md").read_text(), re.M
    )
    following = ("WAITING_FOR_GROUP", "WAITING_FOR_INPUT", "RECONSTRUCTING")
    expected = {code: "its cause's" if code in following else code.outlook for code in ReasonCode}
    assert {code: outlook for outlook, code in rows} == expected
