"""Tests the page's failures, tasks, logs, stacks and measured use in Chromium, on one cluster."""

import re
import sys
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from roost.rpc.as_json import to_json
from roost.v1.logs_pb2 import ReadLogsResponse
from tests.support.control_client import Control, shape
from tests.support.waiting import wait_until

CLUSTER = {
    "cluster_name": "night",
    "max_workers": 0,
    "head_node_type": "head",
    "available_node_types": {"head": {"resources": {"CPU": 4, "GPU": 2}}},
}
ERROR = "ValueError: bad <b>row</b> 7"
FAILS = """
import roost

@roost.remote
def parse(row):
    print(f"reading <i>{row}</i>")
    if row == 7:
        raise ValueError(f"bad \\033[31m<b>row</b>\\033[0m {row}")

rows = [parse.remote(row) for row in range(30)]
roost.wait(rows, num_returns=30)
roost.get(rows)
"""
CANNOT_START = """
import roost

@roost.remote
class Database:
    def __init__(self): raise ConnectionError("no database")
    def rows(self): pass

roost.get(Database.remote().rows.remote())
"""
RUNS = """
import os, sys, time, roost

@roost.remote
class Model:
    def crash(self): os._exit(3)
    def leave(self): roost.actor.exit_actor()
    def chat(self, count): print("\\n".join(f"line {n}" for n in range(count)))
    def ponder(self): time.sleep(3600)

@roost.remote(num_cpus=0)
def flaky(): raise KeyError("colour")

names = "crashed", "retired", "chatty"
crashed, retired, chatty = (Model.options(name=name).remote() for name in names)
thinker = Model.options(name="thinker", num_cpus=1, num_gpus=1).remote()
calls = [crashed.crash.remote(), retired.leave.remote(), chatty.chat.remote(600)]
calls += [flaky.remote() for _ in range(2)]
thinker.ponder.remote()
roost.wait(calls, num_returns=len(calls))
print("ready", flush=True)
time.sleep(3600)
"""


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    cluster = start_module_cluster(CLUSTER, "--dashboard")
    control = cluster.control = Control(cluster.address, cluster.token)
    runs = cluster.spawn(sys.executable, cluster.write("serve.py", RUNS).name)
    for name, program in (("report.py", CANNOT_START), ("etl.py", FAILS)):
        assert cluster.run(sys.executable, cluster.write(name, program).name).returncode == 1
    assert "ready\n" in runs.stdout
    wait_until(lambda: (now := control.GetStatus()).failed_jobs == now.failed_actors == 2)
    # More end after the failures than the status lists.
    for _ in range(60):
        control.CancelJob(job_id=control.SubmitJob(command=["true"], shape=shape(TPU=1)).job.id)
    return cluster


def story(page):
    return page.get_by_role("complementary")


def open_story_tab(page, label):
    story(page).get_by_role("navigation").get_by_role("link", name=label, exact=True).click()


def test_failures_are_counted_at_the_top_and_sort_first_after_many_later_endings(cluster, open_tab):
    page = open_tab(cluster).page
    expect(page.locator("#failures h2")).to_have_text("2 jobs and 2 actors failed")
    expect(page).to_have_title(re.compile("2 jobs and 2 actors failed"))
    expect(page.locator("#failures li", has_text="job etl.py")).to_contain_text(ERROR)
    rows, search = page.locator("#work tbody tr"), page.get_by_label("Filter jobs and actors")
    first = rows.locator("td:first-child").all_inner_texts()[:4]
    assert set(first) == {"crashed", "etl.py", "Database", "report.py"}
    for name, state in (("crashed", "failed"), ("retired", "ended")):
        search.fill(name)
        expect(rows.locator(".state")).to_have_text([state])
    search.fill("long ago")
    expect(page.locator("#work .empty")).to_contain_text("Look up long ago in the history")

    # The tasks of a job that runs on are failures too.
    expect(page.locator("#failures .section-head")).to_contain_text(re.compile(r"\d tasks failed"))
    page.get_by_role("button", name="Next failures").click()
    expect(page.locator("#failures li", has_text="2 tasks flaky")).to_contain_text(
        "KeyError: 'colour'"
    )


def test_a_failed_job_leads_to_its_first_cause_its_tasks_and_their_logs(cluster, open_tab):
    page = open_tab(cluster).page
    page.locator("#failures").get_by_role("link", name="etl.py").click()
    chain = story(page).get_by_role("list", name="Why it failed").get_by_role("listitem")
    expect(chain.get_by_role("heading")).to_have_text(["job etl.py", "task parse"])
    expect(chain.last.locator(".badge, .error")).to_have_text(["First cause", ERROR])
    expect(chain.last.get_by_text("raise ValueError")).to_be_visible()
    expect(chain.last.locator("pre")).to_contain_text(ERROR)

    chain.last.get_by_role("link", name="Logs").click()
    expect(story(page).get_by_role("log")).to_contain_text("reading <i>7</i>")
    expect(story(page).get_by_role("log")).not_to_contain_text("<i>8</i>")
    expect(story(page)).to_be_focused()
    story(page).get_by_role("link", name="Show all").click()
    expect(story(page).get_by_role("log")).to_contain_text("reading <i>8</i>")

    open_story_tab(page, "Tasks")
    page.reload()
    expect(story(page).locator("td")).to_contain_text(["parse", "1", "29"])
    tasks = story(page).locator(".tasks > li")
    expect(tasks).to_have_count(10)
    expect(tasks.first).to_contain_text(ERROR)
    assert page.locator(":is(main, aside) :is(b, i)").count() == 0
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.locator(".story-body").evaluate("(body) => body.scrollWidth <= body.clientWidth")


def test_a_job_that_died_of_a_constructor_shows_that_exception_first(cluster, open_tab):
    page = open_tab(cluster, "#story=report.py").page
    errors = story(page).locator(".chain .error")
    expect(errors.first).to_have_text("ConnectionError: no database")
    expect(story(page).locator(".chain h3").last).to_have_text("actor Database")
    expect(errors.last).to_have_text("ConnectionError: no database")


def test_an_ended_job_says_how_long_it_took_however_long_ago_that_was(cluster, open_tab):
    tab, status = open_tab(cluster, "#story=etl.py"), cluster.control.GetStatus()
    (job,) = [job for job in status.jobs if job.name == "etl.py"]
    job.age_s, job.ended_ms = 7200 + 45, status.time_ms - 7_200_000
    tab.answer_status_with(status)
    expect(story(tab.page).locator(".facts")).to_contain_text("Took45 s")
    expect(story(tab.page).locator(".facts")).not_to_contain_text("Age")


def test_a_log_shows_its_end_follows_it_and_stays_small(cluster, open_tab):
    page = open_tab(cluster, "#story=chatty&tab=logs").page
    lines = story(page).get_by_role("log").locator("> div")
    expect(lines.last).to_contain_text("line 599")
    expect(lines.last).to_be_in_viewport()
    expect(story(page)).to_contain_text("last 500 lines. For all of them, run roost logs chatty")

    def chunk(text, cut_bytes=0):
        return {"text": text, "cut_bytes": cut_bytes, "stderr": False, "source": "", "pid": 0}

    later = [
        [chunk("more\n" * 2000), chunk("5 MB were cut\n", 5_000_000), chunk("10%\r20%\r")],
        [chunk("\x1b[32mdone\x1b[0m\r\nsp"), chunk("lit\n" + "x" * 2500 + "\n")],
    ]

    def answer(route):
        # The cursor stays valid, as a poll may reach the real server while the tab closes.
        (cursor,) = parse_qs(urlsplit(route.request.url).query)["cursor"]
        page_of_log = to_json(ReadLogsResponse(cursor=cursor, more=len(later) > 1))
        route.fulfill(json=page_of_log | {"chunks": later.pop(0) if later else []})

    page.route("**/api/logs?*cursor=*", answer)
    expect(lines.last).to_have_text("x" * 2000 + " [and 500 more characters]")
    assert lines.all_text_contents()[-5:-1] == ["more", "5 MB were cut", "done", "split"]
    expect(lines).to_have_count(1000)
    expect(lines.last).to_be_in_viewport()


def test_a_holder_shows_its_use_and_pid_and_its_stack_is_taken_on_a_click(cluster, open_tab):
    tab, asked = open_tab(cluster), []
    page = tab.page
    page.on("request", lambda request: "stacks" in request.url and asked.append(request))
    expect(page.locator(".node .resource", has_text="CPU")).to_contain_text(re.compile(r"\d used"))
    holder = page.locator(".holders li", has_text="thinker")
    expect(holder).to_contain_text(re.compile(r"GPU \d.*\d CPU, \d+Mi used"))
    holder.get_by_role("link").click()
    (pid,) = [actor.pid for actor in cluster.control.GetStatus().actors if actor.name == "thinker"]
    expect(story(page).locator(".facts")).to_contain_text(
        re.compile(rf"pid\s{pid}.*uses.*Mi memory")
    )

    open_story_tab(page, "Stack")
    calls = story(page).locator(".stack li")
    expect(calls).to_have_text([re.compile(r"ponder .*serve\.py:\d+")])
    story(page).get_by_role("button", name="All calls").click()
    assert calls.count() > 1
    tab.expects_failed_requests = True
    page.route("**/api/stacks*", lambda route: route.fulfill(status=403, json={"error": "no"}))
    story(page).get_by_role("button", name="Take again").click()
    expect(story(page).get_by_role("alert")).to_have_text("No.")
    assert len(asked) == 2


def test_the_nodes_being_emptied_and_what_could_be_saved_are_shown(cluster, open_tab):
    tab, status = open_tab(cluster), cluster.control.GetStatus()
    status.consolidation.moving_node_ids.append("w-1")
    status.consolidation.could_save_per_hour = 2
    tab.answer_status_with(status)
    expect(tab.page.locator(".consolidation")).to_have_text(
        "Emptying 1 node to save money. "
        "About $2.00 an hour could be saved if more work were preemptible."
    )


def test_what_holds_a_gpu_idle_is_pointed_out(cluster, open_tab):
    """The measurements are made up, as the machine may have no GPU."""
    tab, status = open_tab(cluster), cluster.control.GetStatus()
    (head,) = status.nodes
    (holder,) = [each for each in head.holders if each.name == "thinker"]
    index = holder.devices[0].index
    who = {"id": holder.id, "kind": "actor", "name": "thinker", "node_id": head.id}
    status.idle_gpus.add(devices=[index], amount=1, idle_s=720, **who)
    head.devices[index].used = 0
    tab.answer_status_with(status)
    expect(tab.page.locator(".idle-gpus")).to_contain_text(
        f"1 GPU is held and idleactor thinker has left GPU {index} of head idle for 12 min."
    )
    expect(tab.page.locator(".holders li", has_text="thinker")).to_contain_text("idle 12 min")
    expect(
        tab.page.get_by_role("img", name=re.compile(f"^GPU {index}: .*0.0 used"))
    ).to_be_visible()
