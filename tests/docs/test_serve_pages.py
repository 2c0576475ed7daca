"""The examples of the pages about Serve and KubeRay."""

import pytest

from tests.docs.pages import SERVE_PAGES
from tests.docs.reader import Reader


@pytest.mark.parametrize("page", SERVE_PAGES, ids=str)
def test_the_examples_do_what_the_page_shows(page, sandbox):
    Reader(sandbox).follow(page)
