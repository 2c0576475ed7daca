"""The examples of the pages that no other file here takes, a new one included."""

import pytest

from tests.docs.pages import OTHER_PAGES
from tests.docs.reader import Reader


@pytest.mark.parametrize("page", OTHER_PAGES, ids=str)
def test_the_examples_do_what_the_page_shows(page, sandbox):
    Reader(sandbox).follow(page)
