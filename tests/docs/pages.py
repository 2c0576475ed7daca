"""The manual's pages, read as their rendered form reads: blocks, links, headings and code spans.

CONTRIBUTING.md says which kinds of block there are, and which comments may stand above one.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_NOTE = re.compile(r"<!-- (not run|needs|file|setup): (.+?) -->", re.DOTALL)


@dataclass(frozen=True)
class Block:
    """One fenced block of a page, with what the comments above it ask for."""

    # The page and line, as in `docs/guides/serve.md:8`.
    place: str
    kind: str
    text: str
    # From the comments above it: why it is not run, what it needs, a name to save it under, and a
    # hidden command.
    not_run: str = ""
    needs: str = ""
    file: str = ""
    setup: str = ""

    def lines(self):
        """Return each command of an `sh` block, which a backslash may continue."""
        return re.findall(r"^(?:.*\\\n)*.+", self.text, re.MULTILINE)

    def transcript(self):
        """Return each command of a `console` block, with the output that is shown under it."""
        return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", self.text, re.MULTILINE)

    def commands(self):
        """Return every command that the block gives to a shell, including its set-up."""
        typed = {"sh": self.lines(), "console": [command for command, _ in self.transcript()]}
        return [command for command in (self.setup, *typed.get(self.kind, ())) if command]


class Page:
    """One Markdown file of the manual."""

    def __init__(self, path, name=None):
        self.path = path
        self.name = name or path.name

    def __str__(self):
        return self.name

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text(encoding="utf-8"))

    def _spans(self, *types):
        spans = (span for token in self._tokens for span in token.children or ())
        return [span for span in spans if span.type in types]

    @cached_property
    def blocks(self):
        blocks, notes = [], {}
        for token in self._tokens:
            if token.type == "html_block":
                for name, value in _NOTE.findall(token.content):
                    notes[name.replace(" ", "_")] = value
                continue
            if token.type in ("fence", "code_block"):
                place = f"{self.name}:{token.map[0] + 1}"
                if token.info.strip() == "output" and blocks:
                    notes["needs"] = blocks[-1].needs
                blocks.append(Block(place, token.info.strip(), token.content, **notes))
            notes = {}
        return blocks

    def links(self):
        return [
            span.attrs.get("href") or span.attrs["src"]
            for span in self._spans("link_open", "image")
        ]

    def code_spans(self):
        return [span.content for span in self._spans("code_inline")]

    def anchors(self):
        """Return the anchors that GitHub makes from the page's headings."""
        anchors = set()
        for token, title in zip(self._tokens, self._tokens[1:], strict=False):
            if token.type == "heading_open":
                words = "".join(span.content for span in title.children)
                anchor = first = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
                repeat = 0
                while anchor in anchors:
                    repeat += 1
                    anchor = f"{first}-{repeat}"
                anchors.add(anchor)
        return anchors


PAGES = [
    Page(path, str(path.relative_to(ROOT)))
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
]

# xdist hands out whole files, so the pages' examples are shared between three.
FIRST_PAGES = [page for page in PAGES if re.search("README|getting-started|planning", page.name)]
SERVE_PAGES = [page for page in PAGES if re.search("serve|kuberay", page.name)]
OTHER_PAGES = [page for page in PAGES if page.blocks and page not in FIRST_PAGES + SERVE_PAGES]
