"""The manual's examples that need Ray's wheel."""

import sys

import pytest

from tests.docs.pages import PAGES
from tests.libraries.running import PROGRAMS

WITH_WHEEL = [page for page in PAGES if any(block.needs == "wheel" for block in page.blocks)]


@pytest.mark.parametrize("page", WITH_WHEEL, ids=str)
def test_the_examples_do_what_the_page_shows(page, runner):
    runner.command(sys.executable, PROGRAMS / "follow_page.py", page.name)
