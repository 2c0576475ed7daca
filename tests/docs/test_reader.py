"""A page that is wrong does fail."""

import pytest

from tests.docs.matching import matches
from tests.docs.pages import Page
from tests.docs.reader import Reader

WRONG = {
    "```\nroost status\n```": "give it one of the kinds",
    "<!-- not run: too far up -->\n\nWords.\n\n```text\nhello\n```": "give it one of the kinds",
    "```sh\nmake --version\n```": "would reach outside the test",
    "<!-- not run: a sketch -->\n```sh\nroost up --lokal\n```": "has no option --lokal",
    "```usage\nroost launch FILE\n```": "has no command launch",
    "<!-- file: a.yaml -->\n```yaml\na: 1\n```": "no later command uses a.yaml",
    "```mermaid\nflowchart\n```": "starts with `sequenceDiagram`",
    "```mermaid\nsequenceDiagram\nparticipant A\nA->>B: hi\n```": "between declared participants",
    "```sh\ntrue\nfalse\n```": "The status was 1",
    "```console\n$ export WORD=one\n$ echo $WORD\ntwo\n```": "stdout\n *one",
    "```python\nprint(1)\n```\n```output\n2\n```": "page.md:4 is not what happens",
    "```yaml\navailable_node_types: {head: {resources: {cpu: 1}}}\n```": "warning",
}


@pytest.mark.parametrize(("text", "complaint"), WRONG.items(), ids=range(len(WRONG)))
def test_a_wrong_page_fails(text, complaint, sandbox):
    with pytest.raises(AssertionError, match=complaint):
        Reader(sandbox).follow(Page(sandbox.write("page.md", text + "\n")))


def test_only_what_varies_between_runs_is_masked():
    shown = "job a, for 0.4 s, id 98b67476a12143a2\n  needs 2 GPUs\n"
    assert matches(shown, "job a, for 12 s, id 0123456789abcdef needs\n2 GPUs")
    assert not matches(shown, "job a, for 12 s, id 0123456789abcdef needs 3 GPUs")
    assert not matches(shown, shown + "and more")
    assert matches("one\n...\nfour", "one\ntwo\nthree\nfour")
    assert matches("a notice\nresult", "result", stderr="a notice\nanother")
    assert not matches("a notice\nresult", "result")
