// Draws the story's panel: what happened to one demand, node or instance, or to the cluster. Its
// other tabs have the subject's tasks, logs and stacks.

import { Component, el, Fragment } from "../../dom.js";
import { clock, counted, shortId } from "../../format.js";
import { entryKeys, waitsOf } from "../../outlooks.js";
import { go, selection, toMoment, toStory } from "../../selection.js";
import { Pages } from "../listing.js";
import { sentence } from "../notices.js";
import { empty, selectionLink, storyLink, whyAndFix, withCode } from "../parts.js";
import { reasonBadges } from "../waiting.js";
import { failureChain } from "./chain.js";
import { logsTab } from "./logs.js";
import { stacksTab } from "./stacks.js";
import { idOf, subjectOf } from "./subject.js";
import { tasksTab } from "./tasks.js";

const WAITS_PER_PAGE = 3;
// By a tab's name in the selection: its label, its feed, and what draws that feed's data.
const TABS = {
  tasks: { label: "Tasks", feed: "tasks", draw: tasksTab },
  logs: { label: "Logs", feed: "logs", draw: logsTab },
  workers: { label: "Workers' logs", feed: "logs", draw: logsTab },
  stack: { label: "Stack", feed: "stacks", draw: stacksTab },
};
// What has left the status may still have records.
const TABS_OF_UNLISTED = ["tasks", "logs"];

const close = () => go(toStory(null));

/** Closes the panel on Esc, unless that clears a field. */
function closeOnEscape({ key, target }) {
  const clears = target.matches("[type=search], [aria-invalid=true]") && target.value;
  if (key === "Escape" && !clears) close();
}

/**
 * The panel. It takes the focus as it opens and gives it back as it closes. The page stays usable.
 */
export class Story extends Component {
  componentDidMount() {
    this.opener = document.activeElement;
    this.base.focus({ preventScroll: true });
    document.addEventListener("keydown", closeOnEscape);
  }

  componentDidUpdate({ id }) {
    const lostFocus = this.hadFocus && document.activeElement === document.body;
    if (id === this.props.id && !lostFocus) return;
    if (document.activeElement.closest("main")) this.opener = document.activeElement;
    this.base.focus({ preventScroll: true });
  }

  componentWillUnmount() {
    document.removeEventListener("keydown", closeOnEscape);
    if (this.base.contains(document.activeElement)) this.opener.focus({ preventScroll: true });
  }

  render({ id: asked, feeds, status }) {
    this.hadFocus = this.base?.contains(document.activeElement);
    const { tab, task } = selection;
    const id = asked && status ? idOf(asked, status) : asked;
    const subject = id && status && subjectOf(id, status);
    const lastEvent = feeds.history.data?.events.findLast((event) => event.subject === id);
    let title = lastEvent?.name || id;
    if (subject) title = `${subject.kind} ${subject.name || shortId(id)}`;
    const nodes = status?.byId.nodes ?? new Map();
    const shownId = (subject || lastEvent) && ["Id", el("code", null, id)];
    return el("aside.story", { tabIndex: -1, "aria-labelledby": "story-title" },
      el("div.story-head", null,
        el("h2", { id: "story-title" }, id ? title : "The cluster's story"),
        el("button", { onClick: close, title: "Esc" }, "Close"),
      ),
      id && tabs(asked, subject ? subject.tabs : TABS_OF_UNLISTED),
      el("div.story-body", { key: `${id} ${tab} ${task}`, tabIndex: 0 },
        tab ? recordsTab(TABS[tab], feeds, nodes) : el(Fragment, null,
          failure(feeds.why, subject, nodes),
          subject && waits(id, subject, status),
          el("dl.facts", null, [...(subject?.facts ?? []), shownId].filter(Boolean).map(fact)),
          events(feeds.history),
        ),
      ),
    );
  }
}

function tabs(id, offered) {
  const link = (tab, label) =>
    selectionLink(toStory(id, tab), { key: label, "aria-current": tab === selection.tab }, label);
  const shown = Object.keys(TABS).filter((tab) => offered.includes(tab) || tab === selection.tab);
  return shown.length > 0 && el("nav.tabs", { "aria-label": "Tabs of the story" },
    link(null, "Story"),
    shown.map((tab) => link(tab, TABS[tab].label)),
  );
}

/** Returns a tab other than the first. Those show only the present. */
function recordsTab({ feed: name, draw }, feeds, nodes) {
  const { atMs, task } = selection;
  const { data, failure: problem, loading } = feeds[name];
  return el(Fragment, null,
    atMs !== null && el("p.warning.replay", null, "This tab always shows the present."),
    task && el("p.dim.footnote", null,
      "Only task ", el("code", null, task), ". ", selectionLink({ task: null }, null, "Show all"),
    ),
    name === "stacks" && el("p.dim.footnote.retake", null,
      "The call that runs now comes first.",
      el("button", { onClick: () => feeds.stacks.refresh() }, "Take again"),
    ),
    problem && failureWarning(problem, data),
    !data && !problem && empty("Asking the cluster…"),
    data && el("div.records", { "aria-busy": loading }, draw(data, nodes)),
  );
}

function failureWarning({ message }, data) {
  const words = [data && "This is stale. ", withCode(sentence(message))];
  return el("p.warning.stuck", { role: "alert" }, words);
}

/** Returns the chain of causes. Until that is known, it has the subject's own error. */
function failure(why, subject, nodes) {
  const links = why.data?.failure.length ? why.data.failure : subject?.failure && [subject.failure];
  // A node has a link however it left, which is no failure if it was only idle.
  return links && links[0].kind !== "node" && failureChain(links, nodes);
}

function waits(id, subject, status) {
  const show = (shown) => [...entryKeys(shown)].map((keyed) => reason(keyed, id, subject));
  const items = waitsOf(status.waiting)(id);
  return el(Pages, { items, size: WAITS_PER_PAGE, noun: "waits", show });
}

function reason([entry, key], id, subject) {
  const what = entry.count > 1 ? counted(entry.count, entry.kind) : entry.kind;
  const who = entry.id === id && entry.kind === subject.kind && entry.name === subject.name
    ? entry.count > 1 && el("span.dim", null, what)
    : el("span", null, `${what} `, storyLink(entry.id, entry.name));
  return el("div.card.reason-card", { key, class: entry.outlook },
    el("div.reason-head", null, reasonBadges(entry), who),
    whyAndFix(entry),
  );
}

function fact([label, content]) {
  return content && el("div", { key: label }, el("dt", null, label), el("dd", null, content));
}

function events({ data, failure: problem, loading }) {
  const seen = new Map();
  const line = (event) => {
    // One batch of the log may hold several events.
    seen.set(event.sequence, (seen.get(event.sequence) ?? 0) + 1);
    const moment = { title: "Show the page at this moment" };
    return el("li", { key: `${event.sequence} ${seen.get(event.sequence)}`, class: event.outlook },
      selectionLink(toMoment(event.time_ms), moment, clock(event.time_ms)),
      el("div", null, el("p.prose", null, event.description), whyAndFix(event)),
    );
  };
  return el("div.events", { "aria-busy": loading },
    el("h3", null, "What happened, newest first"),
    problem && failureWarning(problem, data),
    !data && !problem && empty("Reading the history…"),
    data?.events.length === 0 && empty("The history has nothing on it up to this moment."),
    el("ol", null, data?.events.map(line).reverse()),
    data?.omitted > 0 && el("p.dim", null,
      `${counted(data.omitted, "older event")} left out: see `,
      el("code", null, "roost history --all"),
    ),
  );
}
