"""The examples of the pages that a newcomer reads first."""

import pytest

from tests.docs.pages import FIRST_PAGES
from tests.docs.reader import Reader


@pytest.mark.parametrize("page", FIRST_PAGES, ids=str)
def test_the_examples_do_what_the_page_shows(page, sandbox):
    Reader(sandbox).follow(page)
