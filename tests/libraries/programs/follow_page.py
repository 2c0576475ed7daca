"""Runs those examples of the named page that need Ray's wheel."""

import contextlib
import sys

from tests.docs.pages import PAGES
from tests.docs.reader import Reader
from tests.support.sandbox import Sandbox

(page,) = (each for each in PAGES if each.name == sys.argv[1])
with contextlib.closing(Sandbox()) as sandbox:
    Reader(sandbox).follow(page, needs="wheel")
