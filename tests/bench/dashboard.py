"""What a large cluster costs the dashboard's page: python -m tests.bench.dashboard

The status is made up, and is handed to the page in place of a small cluster's.
"""

import contextlib
import statistics

from tests.browser.chromium import Tab, running_chromium
from tests.browser.large import large_status
from tests.integration.control import cluster_file
from tests.support.sandbox import Cluster

NODES, WAITING, REFRESHES = 1000, 5000, 8
# From a key to the next frame.
TYPE_INTO = """async (input, text) => {
    const started = performance.now();
    input.value = text;
    input.dispatchEvent(new Event("input"));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - started;
}"""


def refresh_ms(tab):
    """The processor time of the page's thread, for each answer."""
    tools = tab.context.new_cdp_session(tab.page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy_s(answers):
        for _ in range(answers):
            tab.page.wait_for_event("response", lambda answer: answer.url.endswith("status"))
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    before_s = busy_s(1)
    return 1000 * (busy_s(REFRESHES) - before_s) / REFRESHES


def main():
    with contextlib.closing(Cluster()) as cluster, running_chromium() as browser:
        cluster.up(cluster_file({"resources": {"CPU": 1}}), "--dashboard")
        with contextlib.closing(Tab(browser, cluster.started["dashboard"]["link"])) as tab:
            status = large_status(NODES, WAITING)
            tab.answer_status_with(status)
            tab.page.get_by_text("BUSY").first.wait_for()
            print(f"{NODES:,} nodes, {len(status.actors):,} actors, {WAITING:,} waiting entries")
            print(f"elements: {tab.page.locator('*').count():,}")
            print(f"a refresh: {refresh_ms(tab):.0f} ms")
            field, text = tab.page.get_by_label("Filter nodes"), "replica-7999"
            keys_ms = [field.evaluate(TYPE_INTO, text[: n + 1]) for n in range(len(text))]
            print(f"a key in the nodes' filter: {statistics.median(keys_ms):.0f} ms")


if __name__ == "__main__":
    main()
