"""Tests the page's replay, charts and address in Chromium, on a recorded history of eight days."""

import re
from datetime import UTC, datetime
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.browser.chromium import stop_clock
from tests.browser.recorded import (
    DAY_MS,
    END_MS,
    HOUR_MS,
    MINUTE_MS,
    START_MS,
    WAIT_MS,
    eight_days,
    recorded_cluster,
)
from tests.support.waiting import wait_until

ZONE = "America/Los_Angeles"


@pytest.fixture(scope="module")
def cluster():
    with recorded_cluster(eight_days()) as cluster:
        yield cluster


@pytest.fixture
def open_at(cluster, open_tab):
    def open_at(fragment=""):
        tab = open_tab(cluster, fragment, timezone_id=ZONE)
        expect(tab.page.locator(".charts")).to_have_attribute("aria-busy", "false")
        return tab

    return open_at


def address(page):
    """Return the fields of the URL's fragment, with numbers as such."""
    fields = parse_qsl(urlsplit(page.evaluate("location.href")).fragment)
    return {name: int(value) if value.isdigit() else value for name, value in fields}


def local(time_ms):
    return datetime.fromtimestamp(time_ms // 1000, ZoneInfo(ZONE)).strftime("%Y-%m-%dT%H:%M:%S")


def place_of(time_ms, element, margin_px=0):
    """Return where a time is on the screen, on an element that spans the whole history."""
    element.scroll_into_view_if_needed()
    box, share = element.bounding_box(), (time_ms - START_MS) / (END_MS - START_MS)
    x = box["x"] + margin_px + share * (box["width"] - 2 * margin_px)
    return x, box["y"] + box["height"] / 2


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def chart(page, title):
    return page.get_by_role("group", name=f"{title} over time")


def test_each_jump_is_one_entry_in_the_history_and_the_address_has_the_charts(open_at):
    shared = {"at": WAIT_MS + HOUR_MS, "story": "w-1"}
    tab = open_at("#at={at}&story={story}".format(**shared))
    # The page also asks about the node at moments before it came.
    page, tab.expects_failed_requests = tab.page, True
    page.locator("aside li a").last.click()
    assert address(page) == shared | {"at": WAIT_MS}
    page.go_back()
    assert address(page) == shared
    expect(page.locator("#waiting h2")).to_contain_text("nothing was waiting")

    slider = page.get_by_role("slider")
    drag(page, place_of(START_MS + DAY_MS, slider, 9), place_of(END_MS - DAY_MS, slider, 9))
    slider.press("Home")
    assert address(page)["at"] == START_MS
    page.go_back()
    assert address(page)["at"] == pytest.approx(END_MS - DAY_MS, abs=2 * HOUR_MS)
    page.go_back()
    assert address(page) == shared

    page.get_by_label("Resource").select_option("CPU")
    page.get_by_label("Span").select_option(label="Last hour")
    assert address(page) == shared | {"span": HOUR_MS, "resource": "CPU"}
    with page.expect_response(f"**/api/timeline?last={HOUR_MS}") as asked:
        page.reload()
    assert asked.value.json()["points"][0]["time_ms"] > END_MS - HOUR_MS - MINUTE_MS
    expect(page.get_by_label("Resource")).to_have_value("CPU")
    page.go_back()
    expect(page.get_by_label("Span")).to_have_value("")


def test_a_legend_is_exact_for_a_moment_and_names_the_step_of_a_peak(open_at):
    quiet_ms = WAIT_MS + 5 * MINUTE_MS
    page = open_at(f"#at={quiet_ms}").page
    legend = chart(page, "Nodes").locator(".u-value")
    expect(legend).to_have_text([f"at {local(quiet_ms).replace('T', ' ')}", "1"])
    page.mouse.move(*place_of(WAIT_MS, chart(page, "Nodes").locator(".u-over")))
    expect(legend).to_have_text([re.compile(r"^peak 2026-03-04 [\d:]{8}.[\d:]{8}$"), "7"])


def test_a_click_near_a_short_wait_lands_on_it_and_a_drag_zooms(open_at):
    page = open_at().page
    plot, headline = chart(page, "Waiting work").locator(".u-over"), page.locator("#waiting h2")
    for element, margin_px in ((plot, 0), (page.get_by_role("slider"), 9)):
        x, y = place_of(WAIT_MS, element, margin_px)
        page.mouse.click(x - 3, y)
        expect(page).to_have_url(re.compile(f"at={WAIT_MS // 100_000}"))
        expect(headline).to_contain_text("tasks were")
        page.go_back()
        expect(headline).to_have_text("Nothing is waiting")

    start, end = (place_of(WAIT_MS + hours * HOUR_MS, plot) for hours in (-6, 6))
    with page.expect_response("**/api/timeline?since=*") as asked:
        drag(page, start, end)
    zoomed = {"from": WAIT_MS - 6 * HOUR_MS, "to": WAIT_MS + 6 * HOUR_MS}
    assert address(page) == pytest.approx(zoomed, abs=HOUR_MS)
    assert asked.value.json()["step_ms"] < 5 * MINUTE_MS
    expect(page.locator(".charts")).to_have_attribute("aria-busy", "false")
    page.get_by_role("button", name="Zoom out").press("Enter")
    assert address(page)["to"] - address(page)["from"] == pytest.approx(2 * DAY_MS, rel=0.1)
    page.get_by_role("slider").press("Home")
    page.get_by_role("button", name="Back to live").click()
    assert address(page) == {}


def test_a_typed_time_is_in_the_zone_named_and_is_refused_outside_the_history(open_at):
    page = open_at().page
    page.set_viewport_size({"width": 360, "height": 700})
    field, problem = page.get_by_label(f"Go to a time in {ZONE}"), page.locator(".problem")
    expect(page.locator(".zone")).to_have_text("PDT")
    for typed, words in (
        ("2026-02-01T12:00", "before the history starts. It is kept from 2026-03-01 15:00:00"),
        ("2026-04-01T12:00", "after the history ends"),
        ("2026-03-08T02:30", "skipped that time"),
    ):
        field.fill(typed)
        field.press("Enter")
        expect(problem).to_contain_text(words)
        expect(problem).to_be_in_viewport(ratio=1)
        assert address(page) == {}
    field.press("Escape")
    expect(field).to_have_value(re.compile(local(END_MS)[:16]))
    field.fill(local(WAIT_MS + 5000))
    field.press("Enter")
    assert address(page) == {"at": WAIT_MS + 5000}
    expect(problem).to_have_count(0)
    expect(page.locator(".zone")).to_have_text("PST")
    page.go_back()
    expect(field).to_have_value(re.compile(local(END_MS)[:16]))


def test_the_time_and_a_long_zone_fit_the_narrowest_window(cluster, open_tab):
    size = {"width": 320, "height": 600}
    page = open_tab(cluster, timezone_id="Asia/Kolkata", viewport=size).page
    expect(page.locator(".zone")).to_have_text("GMT+5:30")
    assert page.locator("header").evaluate("(header) => header.scrollWidth") == 320


def test_a_time_that_comes_twice_is_typed_on_the_side_that_is_shown(cluster, open_tab):
    """At 09:00 UTC that day, the zone's clocks went back from 02:00 to 01:00."""
    change_ms = int(datetime(2026, 11, 1, 9, tzinfo=UTC).timestamp() * 1000)
    tab = open_tab(cluster, timezone_id=ZONE)
    page, tab.expects_failed_requests = tab.page, True

    def until_november(route):
        route.fulfill(json=route.fetch().json() | {"now_ms": change_ms + DAY_MS})

    page.route("**/api/timeline", until_november)
    page.reload()
    field = page.get_by_label("Go to a time")
    for hour_ms, zone in ((change_ms, "PST"), (change_ms - HOUR_MS, "PDT")):
        page.evaluate(f"location.hash = 'at={hour_ms + 30 * MINUTE_MS}'")
        expect(field).to_have_value(re.compile("2026-11-01T01:30"))
        expect(page.locator(".zone")).to_have_text(zone)
        field.fill("2026-11-01T01:35")
        field.press("Enter")
        assert address(page) == {"at": hour_ms + 35 * MINUTE_MS}


def test_a_span_outside_the_history_says_so_and_back_to_live_leaves_it(cluster, open_tab):
    page = open_tab(cluster, f"#from={START_MS - DAY_MS}&to={START_MS - HOUR_MS}").page
    expect(page.locator("#charts")).to_contain_text("That span is outside the history")
    page.get_by_role("button", name="Back to live").click()
    assert address(page) == {}
    expect(chart(page, "Nodes")).to_be_visible()


def test_a_link_in_a_replay_has_the_charts_that_are_shown_now(open_at):
    page = open_at(f"#at={WAIT_MS}").page
    link = page.locator(".node h3 a").first
    expect(link).to_be_visible()
    page.get_by_label("Resource").select_option("CPU")
    assert "resource=CPU" in link.get_attribute("href")


def silence(page, path):
    """Make the page's requests for a path hang while `silent` is true, and list them in `asked`."""
    page.evaluate(
        """(path) => {
            const real = fetch;
            Object.assign(window, { silent: true, asked: [] });
            window.fetch = (url, { signal }) => {
                if (!silent || !url.startsWith(path)) return real(url, { signal });
                return new Promise((answer, fail) => {
                    asked.push(answer);
                    signal.onabort = fail;
                });
            };
        }""",
        path,
    )


def test_the_page_recovers_soon_after_a_long_silence(open_at):
    page = open_at().page
    stop_clock(page)
    silence(page, "api/status")
    page.get_by_role("slider").press("Home")
    page.go_back()
    wait_until(lambda: page.clock.fast_forward(600_000) or page.evaluate("asked.length > 6"))
    expect(page.locator(".mode")).to_have_text("Not live")
    page.evaluate("silent = false")
    page.clock.fast_forward(30_000)
    expect(page.locator("#waiting h2")).to_have_text("Nothing is waiting")


def test_a_silence_that_begins_with_a_zoom_in_a_replay_has_a_banner(open_at):
    page = open_at(f"#at={WAIT_MS}").page
    stop_clock(page)
    silence(page, "api/timeline?")
    page.get_by_role("button", name="Zoom in").press("Enter")
    wait_until(lambda: page.evaluate("asked.length"))
    page.clock.fast_forward(15_000)
    expect(page.get_by_role("alert")).to_contain_text("An answer is overdue.")


def test_a_slow_refusal_is_followed_by_a_longer_pause(open_at):
    page = open_at().page
    stop_clock(page)
    silence(page, "api/history")
    page.get_by_role("link", name="The cluster's story", exact=True).press("Enter")
    page.clock.fast_forward(4_000)
    page.evaluate("asked[0](Response.json({ error: 'unknown' }, { status: 404 }))")
    expect(page.locator("aside .warning")).to_have_text("Unknown.")
    for pause_ms, count in ((11_000, 1), (1_000, 2)):
        page.clock.fast_forward(pause_ms)
        assert page.evaluate("asked.length") == count


def test_charts_on_a_silent_connection_say_so_and_recover(open_at):
    page, held = open_at().page, []
    stop_clock(page)
    page.route("**/api/timeline", lambda route: route.continue_() if held else held.append(route))
    with page.expect_request("**/api/timeline"):
        page.reload()
    page.clock.fast_forward(15_000)
    expect(page.locator(".charts")).to_be_visible()
    with page.expect_request("**/api/timeline"):
        held.clear()
        page.clock.fast_forward(2_000)
    page.clock.fast_forward(8_000)
    expect(page.locator(".mode")).to_have_text("Charts not live")
    expect(page.get_by_role("alert")).to_contain_text("The charts are stale, from 2026-03-09")
    page.clock.fast_forward(7_000)
    expect(page.locator(".mode")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_be_empty()


def test_an_outage_during_a_replay_has_a_banner(cluster, open_at):
    page = open_at(f"#at={WAIT_MS}").page
    expect(page.locator("#waiting h2")).to_contain_text("tasks were")
    cluster.plane.away = True
    try:
        expect(page.get_by_role("alert")).to_contain_text("The cluster cannot be reached.")
    finally:
        cluster.plane.away = False
    expect(page.locator("#waiting h2")).to_contain_text("tasks were")
