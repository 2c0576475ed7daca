"""Tests the dashboard's page in Chromium, on one cluster that has work of every kind."""

import re
import sys

import pytest
from playwright.sync_api import expect

from roost.rpc.as_json import to_json
from tests.browser.chromium import stop_clock
from tests.browser.large import large_status
from tests.support.control_client import Control, shape
from tests.support.waiting import wait_until

HOSTILE = "<img src=x onerror=alert(1)>\"'&amp;</script>"
CLUSTER = {
    "cluster_name": "busy",
    "max_workers": 0,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 4, "GPU": 2, "constructor": 1}, "price": 1.5}
    },
}
DRIVER = """
import time, roost
roost.init()
@roost.remote(num_cpus=1)
class Model: pass
model = Model.options(name="replica-7").remote()
time.sleep(3600)
"""
SLEEP = ["sleep", "3600"]


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    cluster = start_module_cluster(CLUSTER, "--dashboard")
    control = cluster.control = Control(cluster.address, cluster.token)
    cluster.empty_ms = control.GetStatus().time_ms
    cluster.spawn(sys.executable, "-c", DRIVER)
    wait_until(lambda: [actor.state for actor in control.GetStatus().actors] == ["ALIVE"])
    control.CreateGroup(name="ring", bundles=[shape(CPU=1, GPU=1)])
    control.SubmitJob(name=HOSTILE, command=SLEEP, shape=shape(GPU=0.5))
    control.SubmitJob(name="patient", command=SLEEP, shape=shape(GPU=1))
    for number in range(5):
        control.CreateGroup(name=f"huge-{number}", bundles=[shape(CPU=64)])
    control.SubmitJob(name="mirror\u202egpj", command=SLEEP, shape=shape(**{"<b>TPU</b>": 1}))
    wait_until(lambda: sorted(control.reasons()) == ["BUSY", *["NO_NODE_TYPE"] * 6])
    return cluster


@pytest.fixture
def tab(cluster, open_tab):
    tab = open_tab(cluster)
    expect(headline(tab.page)).to_have_text("5 groups and 1 job can never run")
    return tab


@pytest.fixture
def page(tab):
    return tab.page


def headline(page):
    return page.locator("#waiting h2")


def story(page):
    return page.get_by_role("complementary")


def move_to(page, time_ms):
    """Change the URL's fragment as a pasted link does, and wait until the page has noticed."""
    page.evaluate(
        """(at) => new Promise((done) => {
            addEventListener("hashchange", () => done(), { once: true });
            location.hash = `at=${at}`;
        })""",
        time_ms,
    )


def moment_in_url(page):
    expect(page).to_have_url(re.compile(r"#at=\d+"))
    return int(re.search(r"at=(\d+)", page.url)[1])


def test_it_opens_on_the_worst_wait_with_its_fix_and_joins_equal_entries(cluster, page):
    huge, _, patient = page.locator("#waiting article").all()
    entries = {entry.name: entry for entry in cluster.control.Why().waiting}
    for card, entry in ((huge, entries["huge-0"]), (patient, entries["patient"])):
        expect(card.locator("dd")).to_have_text([entry.detail, entry.fix])
        expect(card).to_contain_text(entry.reason)
    expect(huge).to_be_in_viewport(ratio=1)
    expect(huge.get_by_role("heading")).to_have_text("5 groups huge-0, huge-1, huge-2")
    huge.get_by_role("button", name="and 2 more").click()
    expect(huge).to_contain_text("huge-3, huge-4")
    expect(page).to_have_title("5 groups and 1 job can never run · busy · Roost")


def test_each_gpu_shows_its_holder_in_the_colour_of_the_legend(page):
    for words, holder, share in (
        (r"1 of 1 held; group ring: 1 \(1 unused\)", "group ring", 1),
        (r"0.5 of 1 held; job <img", f"job {HOSTILE}", 0.5),
    ):
        bar = page.locator(".node").get_by_role("img", name=re.compile(rf"^GPU \d: {words}"))
        part = bar.locator(".part")
        assert part.bounding_box()["width"] == pytest.approx(
            share * bar.bounding_box()["width"], 0.05
        )
        swatch = page.get_by_role("button", name=holder).locator(".swatch")
        colour = swatch.evaluate("(swatch) => getComputedStyle(swatch).backgroundColor")
        expect(part).to_have_css("background-color", colour)
    colours = "(all) => new Set(all.map((each) => getComputedStyle(each).background)).size"
    assert page.locator(".legend .swatch").evaluate_all(colours) == 3
    expect(page.locator("#groups tr", has_text="ring")).to_contain_text("{1 CPU, 1 GPU} on head")
    expect(page.locator(".chart", has_text="Price")).to_contain_text("$1.50")


def test_hostile_names_stay_text_and_fit_a_narrow_dark_window(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("#waiting")).to_contain_text("<b>TPU</b>")
    expect(page.locator("#waiting")).to_contain_text("mirror\\u202egpj")
    page.locator("#work").get_by_role("link", name=HOSTILE).click()
    expect(story(page).get_by_role("heading").first).to_have_text(f"job {HOSTILE}")
    expect(story(page).get_by_role("listitem").last).to_contain_text(HOSTILE)
    assert page.locator(":is(main, aside) :is(img, script, b)").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 64


def test_an_actor_is_found_by_name_and_its_story_leads_to_its_node(page):
    page.get_by_label("Filter jobs and actors").fill("REPLICA model")
    expect(page.locator("#work tbody tr")).to_have_count(1)
    page.locator("#work").get_by_role("link", name="replica-7").click()
    expect(story(page)).to_contain_text("was placed on")
    story(page).get_by_role("link", name="head").click()
    expect(story(page).get_by_role("listitem").last).to_contain_text("joined")
    expect(page).to_have_url(re.compile("#story="))
    page.reload()
    expect(story(page).get_by_role("heading").first).to_have_text("node head")


def test_a_filter_puts_the_exact_name_first_and_matches_no_id_by_chance(cluster, tab, page):
    status = cluster.control.GetStatus()
    del status.jobs[:], status.actors[:]
    status.nodes.add(id="n", instance_id="spot-3", state="ALIVE")
    for number in reversed(range(80)):
        names = {"id": f"7{number:02x}7ab7c", "name": f"worker-{number}", "class_name": "Shard"}
        status.actors.add(state="ALIVE", job_id="77", **names)
    status.actors.add(id="e1", name="Éclair", state="ALIVE", node_id="n", detail="Out of MEMORY")
    for name in ("Łódź-Søren", "rank-070", "rank-107", "rank-007"):
        status.actors.add(id=f"z{name}", name=name, state="ALIVE")
    tab.answer_status_with(status)
    names = page.locator("#work td:first-child")
    for typed, found in (
        ("worker 7", ["worker-7", *(f"worker-{number}" for number in range(79, 70, -1))]),
        ("WORKER 17", ["worker-17"]),
        ("rank 7", ["rank-007", "rank-070"]),
        ("lodz soren", ["Łódź-Søren"]),
        ("7107a", ["worker-16"]),
        *((typed, ["Éclair"]) for typed in ("eclair", '"éclair"', "spot-3", "of memory")),
    ):
        page.get_by_label("Filter jobs and actors").fill(typed)
        expect(names).to_have_text(found)


def test_unnamed_actors_stay_apart_each_with_its_gpu_and_a_long_name_is_whole(cluster, tab, page):
    status, name = cluster.control.GetStatus(), "llama-70b-instruct-finetune-on-support-tickets-v12"
    (head,) = status.nodes
    del head.holders[:]
    for index, id in enumerate(["aaaa1111", "bbbb2222"]):
        status.actors.add(id=id, class_name="Embedder", state="ALIVE", node_id=head.id)
        held = {"resources": {"CPU": 1, "GPU": 1}, "count": 1}
        holder = head.holders.add(id=id, kind="actor", name="Embedder", **held)
        holder.devices.add(resource="GPU", index=index, amount=1)
    status.jobs.add(id="j", name=name, state="PENDING")
    tab.answer_status_with(status)
    tab.expects_failed_requests = True
    lines = page.locator(".node .holders li")
    expect(lines).to_have_text([re.compile("aaaa1111.*GPU 0"), re.compile("bbbb2222.*GPU 1")])
    page.locator(".node").get_by_title("actor Embedder bbbb2222: 1").first.click()
    expect(page).to_have_url(re.compile("story=bbbb2222"))
    expect(story(page).locator(".facts")).to_contain_text("1 CPU, 1 GPU, on GPU 1")
    page.keyboard.press("Escape")
    link = page.locator("#work").get_by_role("link", name=name)
    assert link.evaluate("(a) => [a.scrollWidth <= a.clientWidth, a.scrollHeight < 30]") == [1, 1]


def test_a_story_opens_by_name_and_the_back_button_leaves_it(cluster, open_tab):
    page = open_tab(cluster, "#story=patient").page
    expect(story(page).get_by_role("heading").first).to_have_text("job patient")
    expect(story(page).locator(".reason-card")).to_contain_text("BUSY")
    page.keyboard.press("Escape")
    page.locator("#groups").get_by_role("link", name="ring").click()
    expect(story(page).get_by_role("heading").first).to_have_text("group ring")
    page.go_back()
    expect(story(page)).to_have_count(0)
    expect(headline(page)).to_contain_text("never run")


def test_a_running_job_shows_what_of_its_work_waits(cluster, tab, page):
    status = cluster.control.GetStatus()
    job = next(job for job in status.jobs if job.name == HOSTILE)
    job.command[:] = ["sh", "-c", "echo hi"]
    task = {"kind": "task", "job_id": job.id, "count": 3}
    status.waiting.add(id="b1", name="load", reason="BUSY", outlook="queued", **task)
    status.waiting.add(id="b2", name="fit", reason="DEADLOCK", outlook="stuck", fix="Undo", **task)
    tab.answer_status_with(status)
    row = page.locator("#work tr", has_text=HOSTILE)
    expect(row).to_contain_text("DEADLOCK")
    row.get_by_role("link").first.click()
    expect(story(page).locator(".reason-card")).to_contain_text(
        ["3 tasks fitFixUndo", "3 tasks load"]
    )
    expect(story(page).locator(".facts")).to_contain_text("sh -c 'echo hi'")


def test_entries_that_share_an_id_keep_their_names_and_their_cards(cluster, tab, page):
    status = cluster.control.GetStatus()
    del status.waiting[:]
    task = {"id": "b1", "kind": "task", "count": 1, "reason": "BUSY", "outlook": "queued"}
    for name, detail in (("load", "first"), ("fit", "second"), ("fit", "third")):
        status.waiting.add(name=name, detail=detail, **task)
    tab.answer_status_with(status)
    cards = page.locator("#waiting article")
    expect(cards.locator(".why .prose")).to_have_text(["first", "second", "third"])
    shown = cards.element_handles()
    status.cluster_name = "later"
    tab.answer_status_with(status)
    expect(page.locator("h1")).to_have_text("later")
    assert all(card.evaluate("(card) => card.isConnected") for card in shown)

    tab.expects_failed_requests = True
    cards.last.get_by_role("link").click()
    expect(story(page).locator("h2")).to_have_text("task load, fit")
    expect(story(page).locator(".reason-card")).to_contain_text(
        ["task load", "task fit", "task fit"]
    )


def test_a_job_whose_driver_is_away_says_so(cluster, tab, page):
    status = cluster.control.GetStatus()
    del status.jobs[:], status.actors[:]
    status.jobs.add(id="j1", name="laptop.py", state="RUNNING", driver_away=True)
    tab.answer_status_with(status)
    row = page.locator("#work tr", has_text="laptop.py")
    expect(row).to_contain_text("driver is away")
    tab.expects_failed_requests = True
    row.get_by_role("link").first.click()
    expect(story(page).locator(".facts")).to_contain_text("may yet reconnect")


def test_of_many_resources_the_full_one_is_shown_by_its_name(cluster, tab, page):
    status = cluster.control.GetStatus()
    (head,) = status.nodes
    head.total.update({f"licence_{letter}": 1 for letter in "abcdefghijkz"})
    head.available.update({f"licence_{letter}": 1 for letter in "abcdefghijk"})
    tab.answer_status_with(status)
    for place in (page.locator("#nodes table"), page.locator(".node")):
        name = place.locator(".resource-name", has_text="licence_z")
        expect(name).to_be_visible()
        assert name.evaluate("(name) => name.scrollWidth <= name.clientWidth")


def test_a_fix_shows_its_commands_as_code_and_a_programs_output_as_it_is(cluster, tab, page):
    status, output = cluster.control.GetStatus(), "sh: `make` failed\nat line 2"
    for entry in status.waiting:
        entry.detail, entry.fix = output, f"Run `roost logs {HOSTILE}`, or ask a`b`."
    tab.answer_status_with(status)
    card = page.locator("#waiting article").first
    expect(card.locator("dd")).to_have_text([output, f"Run roost logs {HOSTILE}, or ask a`b`."])
    expect(card.locator("dd code")).to_have_text([f"roost logs {HOSTILE}"])


def test_long_names_and_errors_fit_at_any_width(cluster, tab, page):
    status, name, error = cluster.control.GetStatus(), "w" * 120, "no capacity\n" * 200
    status.node_types.add(name=name, resources={name: 1}, launch_error=error)
    status.instances.add(id=name, type=name, state="ENDED", detail=error)
    status.actors.add(id="a", name=name, class_name=name, state="DEAD", detail=error)
    tab.answer_status_with(status)
    page.locator("#work").get_by_role("link", name="patient").click()
    expect(page.locator("#instances td a")).to_have_attribute("title", name)
    for width in (360, 900, 1000, 1280, 1500):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.locator("main").evaluate("(main) => main.scrollWidth <= main.clientWidth"), (
            width
        )
        for words in page.locator("#instances .prose").all():
            box = words.bounding_box()
            assert (box["width"] > 60, box["height"] < 150) == (True, True), (width, box)


def test_the_slider_replays_the_page_and_its_moment_can_be_shared(cluster, page, open_tab):
    page.get_by_role("slider").press("Home")
    expect(headline(page)).to_contain_text("nothing was waiting")
    expect(page.locator("header")).to_contain_text("Replay")
    expect(page.locator("#waiting")).not_to_contain_text("roost submit")
    expect(page.locator("#groups")).to_contain_text("There are no placement groups")
    shared = open_tab(cluster, f"#at={moment_in_url(page)}").page
    expect(headline(shared)).to_have_text(headline(page).inner_text())
    shared.get_by_role("button", name="Back to live").click()
    expect(headline(shared)).to_contain_text("can never run")
    expect(shared).not_to_have_url(re.compile("#"))

    start_ms = moment_in_url(page)
    page.get_by_role("slider").press("End")
    expect(page).not_to_have_url(re.compile("#"))
    page.locator(".u-over").first.click()
    assert start_ms < moment_in_url(page) < cluster.control.GetStatus().time_ms
    expect(headline(page)).to_contain_text("At ")


def test_a_late_answer_is_never_shown_and_requests_do_not_pile_up(cluster, page):
    # The page's timers stand still, so that it does not give up on the request that is held.
    stop_clock(page)
    held = []
    page.route("**/api/status?at=*", lambda route: held.append(route))
    with page.expect_request("**/api/status?at=*"):
        move_to(page, cluster.empty_ms)
    busy_ms = cluster.control.GetStatus().time_ms
    for time_ms in (busy_ms - 2, busy_ms - 1, busy_ms):
        move_to(page, time_ms)
    with page.expect_request(f"**/api/status?at={busy_ms}"):
        held[0].continue_()
    assert "never run" in headline(page).inner_text()
    expect(page.locator("main")).to_have_attribute("aria-busy", "true")
    # Playwright hands over requests only during a call of its own.
    _, last = wait_until(lambda: page.title() and held[1:] and held)
    # Not left to the cluster, as a page whose timers stand still would never try again.
    last.fulfill(json=to_json(cluster.control.GetStatus()))
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    assert "could never run" in headline(page).inner_text()


def test_a_moment_that_is_not_kept_shows_nothing_of_another(tab):
    tab.expects_failed_requests = True
    move_to(tab.page, 1000)
    expect(tab.page.get_by_role("alert")).to_contain_text("cannot be shown")
    expect(headline(tab.page)).to_have_count(0)


def test_the_keyboard_reaches_a_story_and_a_refresh_disturbs_nothing(cluster, page):
    link = page.locator("#waiting").get_by_role("link", name="patient")
    page.get_by_role("button", name="and 2 more").press("Enter")
    for _ in range(4):
        page.keyboard.press("Tab")
    expect(link).to_be_focused()
    page.keyboard.press("Enter")
    expect(story(page)).to_be_focused()
    expect(story(page).get_by_role("listitem").first).to_contain_text("BUSY")
    page.keyboard.press("Escape")
    expect(link).to_be_focused()

    fix = page.locator("#waiting .fix .prose").last
    fix.evaluate("(fix) => { getSelection().selectAllChildren(fix); scrollTo(0, 40); }")
    extra = cluster.control.CreateGroup(name="extra", bundles=[shape(CPU=65)]).group
    try:
        expect(headline(page)).to_contain_text("6 groups")
        expect(link).to_be_focused()
        expect(page.locator("#waiting")).to_contain_text("huge-4")
        assert page.evaluate("String(getSelection())") == fix.inner_text()
        assert page.evaluate("scrollY") == 40
    finally:
        cluster.control.RemoveGroup(group_id=extra.id)


def test_the_keyboard_does_not_go_behind_a_story_that_covers_the_page(page):
    page.set_viewport_size({"width": 320, "height": 600})
    link = page.locator("#waiting").get_by_role("link", name="patient")
    link.press("Enter")
    expect(story(page).get_by_role("listitem").first).to_contain_text("BUSY")
    story(page).get_by_role("link").last.press("Tab")
    assert page.locator("main :focus").count() == 0
    story(page).press("Escape")
    expect(link).to_be_focused()


def test_selected_words_hold_still_while_their_seconds_tick(cluster, tab, page):
    why = page.locator("#waiting .why .prose").first
    why.evaluate("(why) => getSelection().selectAllChildren(why)")
    before = why.inner_text()
    status = cluster.control.GetStatus()
    status.cluster_name = "later"
    for entry in status.waiting:
        entry.detail += " The next try is in 4 s."
    tab.answer_status_with(status)
    expect(page.locator("h1")).to_have_text("later")
    assert page.evaluate("String(getSelection())") == before
    page.evaluate("getSelection().removeAllRanges()")
    expect(why).to_contain_text("The next try is in 4 s.")


def test_a_hidden_page_asks_nothing(cluster, page):
    show = """(shown) => {
        Object.defineProperty(document, "hidden", { value: !shown, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.clock.install()
    page.evaluate(show, False)
    page.evaluate(
        """() => {
            const real = fetch;
            window.asked = [];
            window.fetch = (url, options) => asked.push(url) && real(url, options);
        }"""
    )
    move_to(page, cluster.empty_ms)
    page.clock.run_for(10_000)
    assert page.evaluate("asked") == []
    page.evaluate(show, True)
    wait_until(lambda: page.evaluate("asked"))


def test_queues_are_listed_once_there_is_more_than_the_default(tab, page):
    expect(page.locator("#queues")).to_have_count(0)
    status = large_status(nodes=4, waiting=1)
    status.queues.add(name="default", weight=1)
    status.queues.add(name="lab", weight=2, share=0.25, used={"GPU": 8}, waiting=3)
    tab.answer_status_with(status)
    cells = page.locator("#queues tbody tr").last.locator("th, td")
    expect(cells).to_have_text(["lab", "25%", "8 GPU", "3", "2", "", ""])


def test_a_thousand_nodes_make_a_small_page_that_can_be_searched(tab, page):
    status = large_status(nodes=1000, waiting=5000)
    status.omitted["jobs"] = 12
    status.store_full = "Redis is full"
    status.nodes.add(id="laptop", type="a100", state="ALIVE")
    tab.answer_status_with(status)
    expect(headline(page)).to_have_text("5,000 actors are queued")
    expect(page.locator("#waiting h3").first).to_contain_text("4,000 actors")
    expect(page.get_by_text("Left out: 12 jobs")).to_be_visible()
    expect(page.get_by_text("Redis is full.")).to_be_visible()
    expect(page.locator("#nodes")).to_contain_text("1,000 workers of at most 1,000 · 1 joined by")
    expect(page.locator("#nodes tbody tr").first).to_contain_text("250 of 250, and 1 by hand")
    expect(page.locator(".legend button")).to_have_text(["actor replica-*"])
    assert page.locator("*").count() < 3000
    page.get_by_role("button", name="l4", exact=True).click()
    expect(page.locator("#nodes")).to_contain_text("12 of 250 nodes")
    page.get_by_role("button", name="Next nodes").click()
    expect(page.locator(".node h3").first).to_have_text("l4-50")
    page.get_by_label("Filter nodes").fill("replica-7999")
    expect(page.locator(".node h3")).to_have_text(["l40s-999"])
