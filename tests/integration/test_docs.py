"""The manual says what the product does."""

import re
import sys
from pathlib import Path

from roost.core.reasons import Code
from tests.integration.control import cluster_file

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_reason_is_documented_with_its_outlook():
    rows = re.findall(r"^\| (.+?) \| `([A-Z_]+)` \|", (ROOT / "docs/reasons.md").read_text(), re.M)
    expected = {code: "its cause's" if "WAITING_FOR" in code else code.outlook for code in Code}
    assert {code: outlook for outlook, code in rows} == expected


def test_every_link_leads_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_grpc_example_runs(start_cluster):
    cluster = start_cluster(cluster_file({"resources": {"CPU": 1}}))
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/grpc-api.md").read_text(), re.S)
    env = {"ROOST_ADDRESS": cluster.address, "ROOST_TOKEN": cluster.token}
    assert cluster.run(sys.executable, "-c", example, env=env).stdout == "hello\nSUCCEEDED\n"
