// Turns the pages of a log into a bounded list of lines, as a terminal would show them.

import { withoutColours } from "./format.js";

const MAX_LINES = 1_000;
const MAX_LINE_LENGTH = 2_000;

let nextKey = 0;

/**
 * Returns the `page` with `lines`: those of the pages `before`, and then its own. `lacksStart` is
 * true if earlier lines may exist, as only `tailLines` were asked for or the oldest were dropped.
 */
export function withChunks(before, page, tailLines) {
  const lines = page.chunks.length ? [...(before?.lines ?? [])] : (before?.lines ?? []);
  for (const chunk of page.chunks) addChunk(lines, chunk);
  const inTail = !before || before.inTail;
  const lacksStart = before?.lacksStart || lines.length > (inTail ? tailLines - 1 : MAX_LINES);
  const kept = lines.length > MAX_LINES ? lines.slice(-MAX_LINES) : lines;
  return { ...page, chunks: null, lines: kept, lacksStart, inTail: inTail && page.more };
}

function addChunk(lines, { text, stderr, source, pid, cut_bytes: cutBytes }) {
  const writer = [source, pid && `pid=${pid}`].filter(Boolean).join(" ");
  const prefix = writer && `(${writer})`;
  const parts = text.split("\n");
  parts.forEach((part, nth) => {
    const open = nth === parts.length - 1;
    if (open && !part) return;
    const last = lines.at(-1);
    const continues = last?.open && !cutBytes && last.stderr === stderr && last.prefix === prefix;
    const start = continues ? lines.pop() : { key: nextKey++, text: "", cutLength: 0 };
    const line = { stderr, prefix, isCut: cutBytes > 0, open: open && !cutBytes };
    lines.push({ ...start, ...line, ...extended(start, part) });
  });
}

/** Returns a line's text after more is written. A carriage return starts it again, as for a bar. */
function extended(line, written) {
  const drawn = (line.returned ? `\r${written}` : written).replace(/\r+$/, "");
  const restart = drawn.lastIndexOf("\r");
  const start = restart < 0 ? line : { text: "", cutLength: 0 };
  const text = withoutColours(start.text + drawn.slice(restart + 1));
  return {
    text: text.slice(0, MAX_LINE_LENGTH),
    cutLength: start.cutLength + Math.max(text.length - MAX_LINE_LENGTH, 0),
    returned: written.endsWith("\r"),
  };
}
