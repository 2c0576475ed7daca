"""Measures the dashboard's page on a large cluster: `python -m tests.bench.dashboard`.

It times the page alone with a made-up status, and then the whole path from a GCS with simulated
nodes.
"""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.bench.stand_ins import stand_ins
from tests.browser.chromium import Tab, running_chromium
from tests.browser.large import large_status
from tests.support.control_client import Control, cluster_file, shape
from tests.support.sandbox import Cluster
from tests.support.waiting import wait_until

NODES, WAITING, REFRESHES = 1000, 5000, 8
GROUPS, JOBS = 50, 1200
# JavaScript that returns the milliseconds from a keystroke to the next frame.
TYPE_INTO = """async (input, text) => {
    const started = performance.now();
    input.value = text;
    input.dispatchEvent(new Event("input"));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - started;
}"""


def refresh_ms(tab):
    """Return the CPU time that the page's thread spends on each new status."""
    tools = tab.context.new_cdp_session(tab.page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy_s(answers):
        for _ in range(answers):
            tab.page.wait_for_event("response", lambda answer: answer.url.endswith("status"))
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    before_s = busy_s(1)
    return 1000 * (busy_s(REFRESHES) - before_s) / REFRESHES


@contextlib.contextmanager
def timed(what):
    started_s = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - started_s:.1f} s")


def the_page_alone(browser, link):
    with contextlib.closing(Tab(browser, link)) as tab:
        status = large_status(NODES, WAITING)
        tab.answer_status_with(status)
        tab.page.get_by_text("BUSY").first.wait_for()
        print(f"Made up: {NODES:,} nodes, {len(status.actors):,} actors, {WAITING:,} waiting")
        print(f"elements: {tab.page.locator('*').count():,}")
        print(f"a refresh: {refresh_ms(tab):.0f} ms")
        field, text = tab.page.get_by_label("Filter nodes"), "replica-7999"
        keys_ms = [field.evaluate(TYPE_INTO, text[: n + 1]) for n in range(len(text))]
        print(f"a key in the nodes' filter: {statistics.median(keys_ms):.0f} ms")


def fill(control):
    """Create the groups and jobs. Each bundle and each job takes half a node."""
    wait_until(lambda: len(control.workers()) == NODES)
    half = shape(CPU=16, GPU=4)
    for number in range(GROUPS):
        control.CreateGroup(name=f"train-{number}", bundles=[half] * (NODES // GROUPS))

    def submit(number):
        control.SubmitJob(name=f"eval-{number}", command=["true"], shape=half)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(submit, range(JOBS)))


def the_whole_path(browser, link):
    print(f"Real: {NODES:,} stand-in nodes, {GROUPS} groups, {JOBS:,} jobs")
    with timed("from the link to the first reason"):
        tab = Tab(browser, link)
        tab.page.get_by_text("BUSY").first.wait_for()
    with contextlib.closing(tab):
        with timed("a step back"):
            tab.page.get_by_role("slider").press("ArrowLeft")
            tab.page.locator("main[aria-busy=false] #waiting h2", has_text="At ").wait_for()
        with timed("a story"):
            tab.page.locator(".node h3 a").first.click()
            tab.page.locator("aside li").first.wait_for()


def main():
    with contextlib.closing(Cluster()) as cluster, running_chromium() as browser:
        cluster.up(cluster_file({"resources": {"CPU": 1}}), "--dashboard")
        link = cluster.started["dashboard"]["link"]
        the_page_alone(browser, link)
        with stand_ins(cluster.state_dir, NODES, CPU=64, GPU=8):
            fill(Control(cluster.address, cluster.token))
            the_whole_path(browser, link)


if __name__ == "__main__":
    main()
