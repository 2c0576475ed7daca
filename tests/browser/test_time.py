"""Tests the page's replay, charts and address in Chromium, on a recorded history of eight days."""

import re
from datetime import datetime
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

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


def test_charts_on_a_silent_connection_say_so_and_recover(open_at):
    page, held = open_at().page, []
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 600)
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
