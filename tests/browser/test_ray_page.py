"""Tests the page of `roost dashboard --ray`, on recorded replies of Ray."""

import contextlib
import re
from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.browser.chromium import Tab
from tests.ray_cluster.replay import Replay
from tests.ray_cluster.watching import file_of, start_dashboard


def test_it_shows_only_what_ray_has_and_marks_that_stale_in_an_outage(browser, sandbox):
    with contextlib.ExitStack() as stack:
        ray = stack.enter_context(contextlib.closing(Replay("bundle_full")))
        _, access = start_dashboard(sandbox, ray.address, "--cluster", file_of("fractional"))
        tab = Tab(browser, access["link"] + "#at=1000&story=second", timezone_id="Asia/Kolkata")
        stack.callback(tab.close)
        page, alert, asked = tab.page, tab.page.get_by_role("alert"), set()
        page.on("request", lambda request: asked.add(urlsplit(request.url).path))
        expect(page.locator("h1")).to_have_text(f"Ray at {ray.address}")
        expect(page.locator("#waiting")).to_contain_text("BUNDLE_FULL")
        expect(page.locator("#nodes")).to_contain_text("group shares")
        expect(page.locator(".holders li")).to_have_text([re.compile("shares"), "HolderGPU 0"])
        expect(page.locator("#unseen")).to_contain_text("runs Ray 2.60")
        expect(page.locator("main section")).to_have_count(3)
        # There is no other moment to go to, and no story to open.
        expect(page.locator("header :is(input, button), main a")).to_have_count(0)
        page.locator(".node .part").first.click()
        assert page.get_by_role("complementary").count() == 0

        replies, ray.replies = ray.replies, {}
        expect(alert).to_contain_text(re.compile(r"is stale, from [\d :-]+ GMT\+5:30\."))
        expect(page.locator(".mode")).to_have_text("Not live")
        ray.replies = replies
        expect(page.locator(".mode")).to_have_text("Live")
        expect(alert).to_be_empty()
        assert {path for path in asked if path.startswith("/api")} == {"/api/status"}
        assert tab.faults == []
