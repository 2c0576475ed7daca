// Provides the small elements that all sections use: links, badges, tables and explanations.

import { Component, el, printable } from "../dom.js";
import { number, shortId, withoutColours } from "../format.js";
import { go, linkTo, selection, toStory } from "../selection.js";
import { OF_RAY } from "../source.js";

const TONES = new Map([
  ...["ALIVE", "RUNNING", "CREATED", "SUCCEEDED"].map((state) => [state, "good"]),
  ...["LAUNCHING", "STARTING"].map((state) => [state, "coming"]),
  ...["PENDING", "DRAINING", "STOPPING", "RESCHEDULING", "RESTARTING"].map((s) => [s, "queued"]),
  ["WAITING", "queued"],
  ["FAILED", "never"],
]);

const QUOTED = /(?<=^|[ (])`([^`]+)`(?=$|[ ).,:;?])/;

export const actorName = (actor) => actor.name || actor.class_name;

export function nodeName(node) {
  return node.head ? "head" : node.instance_id || shortId(node.id);
}

/** Returns the names of a node that a filter may match: none if it is known only by its id. */
export const nodeTerms = (node) => (node?.head || node?.instance_id ? [nodeName(node)] : []);

export function section({ id, title, summary, tools }, ...content) {
  const heading = el("h2", { id: `${id}-title`, tabIndex: -1 }, title);
  return el("section", { id, "aria-labelledby": `${id}-title` },
    el("div.section-head", null, heading, el("p.dim", null, summary), tools),
    ...content,
  );
}

/**
 * Returns a link that changes the selection. With a modifier key it opens elsewhere, as any link
 * does.
 */
export function selectionLink(changes, props, ...content) {
  const onClick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
  return el("a", { ...props, href: linkTo(changes), onClick }, ...content);
}

/** Returns the props of a name that may be cut short to fit. Its tooltip has all of it. */
const nameProps = (name) => ({ class: "name", title: printable(name) });

export const clipped = (name) => el("span", nameProps(name), name);

export function storyLink(id, name) {
  const label = name || shortId(id);
  if (OF_RAY) return clipped(label);
  return selectionLink(toStory(id), nameProps(label), label);
}

export const tabLink = (id, tab, label) => selectionLink(toStory(id, tab), nameProps(label), label);

/** Returns a link to a tab of the open story that shows only one task. */
export const taskLink = (task, tab, label) => selectionLink({ tab, task }, null, label);

/**
 * Returns a link to a node's story. `nodes` maps ids to nodes, and lacks those that left long ago.
 */
export function nodeLink(id, nodes) {
  return id && storyLink(id, nodes.has(id) ? nodeName(nodes.get(id)) : "");
}

export function stateBadge(state) {
  return el("span.state", { class: TONES.get(state) }, state.toLowerCase());
}

/** Returns a job's or actor's state. The API calls an actor DEAD whether or not it ended well. */
export function workState({ state, failed }) {
  if (state !== "DEAD") return state;
  return failed ? "FAILED" : "ENDED";
}

/** Returns an exception's last line, or the cause of a failure in words. */
export const errorLine = (text) => el("p.error", null, withoutColours(text));

export const empty = (text) => el("p.empty", null, text);

/** Returns the first `most` of `items` as `show` draws them, and then how many more there are. */
export function few(items, most, show) {
  const left = items.length - most;
  const rest = left > 0 && el("span.dim", { key: "rest" }, `and ${number(left)} more`);
  return [...items.slice(0, most).map(show), rest];
}

/** Returns a drop-down list. Each option is `[text, value]`. */
export function select(label, options, value, onChoice) {
  const props = { value, "aria-label": label, onChange: (event) => onChoice(event.target.value) };
  return el("select", props, options.map(([text, key]) => el("option", { key, value: key }, text)));
}

/** Returns a table. Each row is `{key, cells}`. */
export function table(headings, rows) {
  const head = el("tr", null, headings.map((heading) => el("th", { scope: "col" }, heading)));
  const cell = (content, index) => el("td", { "data-heading": headings[index] }, content);
  return el("table.card", { style: { "--columns": String(headings.length - 1) } },
    el("thead", null, head),
    el("tbody", null, rows.map(({ key, cells }) => el("tr", { key }, cells.map(cell)))),
  );
}

/**
 * Returns the text with what is in backticks set as code. Text of several lines is a program's
 * output, and is left as it is.
 */
export function withCode(text) {
  if (text.includes("\n")) return text;
  return text.split(QUOTED).map((part, index) => (index % 2 ? el("code", null, part) : part));
}

/**
 * Text that stops updating while some of it is selected, as its ticking seconds would clear that.
 */
export class Prose extends Component {
  shouldComponentUpdate() {
    const highlight = getSelection();
    const selected = !highlight.isCollapsed && highlight.containsNode(this.base, true);
    return !selected || selection.atMs !== null;
  }

  render({ text }) {
    return el("span.prose", null, withCode(text));
  }
}

export function whyAndFix({ detail, fix }) {
  const line = (label, text) =>
    text && el("div", { class: label.toLowerCase() },
      el("dt", null, label),
      el("dd", null, el(Prose, { text })),
    );
  return el("dl.explanation", null, line("Why", detail), line("Fix", fix));
}
