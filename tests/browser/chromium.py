"""Headless Chromium, and a tab that notices whatever a page should never do."""

import contextlib
import json
import shutil
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

from roost.rpc.as_json import to_json

NAMES = ("chromium", "chromium-browser", "google-chrome")
# Without these flags, Chromium calls Google's servers.
_QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
)


def find_chromium():
    return next(filter(None, map(shutil.which, NAMES)), None)


@contextlib.contextmanager
def running_chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        with contextlib.closing(browser):
            yield browser


def stop_clock(page):
    """Make the page's timers stand still, until the test moves its clock."""
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 600)


class Tab:
    """A browser tab that collects what its page should never do.

    `faults` has each console error, uncaught exception, dialog and request to another origin.
    """

    def __init__(self, browser, link, **options):
        self.faults = []
        # Chromium logs each request that fails. A test that means one to fail says so here.
        self.expects_failed_requests = False
        self._host = urlsplit(link).netloc
        options = {"viewport": {"width": 1280, "height": 900}} | options
        self.context = browser.new_context(**options)
        self.page = self.context.new_page()
        self.page.on("console", self._on_console)
        self.page.on("request", self._on_request)
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("dialog", lambda dialog: self.faults.append(f"dialog: {dialog.message}"))
        self.page.goto(link)

    def _on_console(self, message):
        expected = self.expects_failed_requests and "Failed to load resource" in message.text
        # A cluster on an overloaded machine may be out of reach for a moment.
        if message.type == "error" and not expected and "status of 503" not in message.text:
            self.faults.append(message.text)

    def _on_request(self, request):
        if urlsplit(request.url).netloc != self._host:
            self.faults.append(f"request to {request.url}")

    def answer_status_with(self, status):
        """Give the page this `GetStatusResponse` in place of the cluster's, from here on."""
        body = json.dumps(to_json(status))
        self.page.route("**/api/status", lambda route: route.fulfill(body=body))

    def close(self):
        self.page.unroute_all(behavior="ignoreErrors")
        self.context.close()
