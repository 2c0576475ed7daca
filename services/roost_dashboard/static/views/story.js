// Draws the story's panel: what happened to one demand, node or instance, or to the cluster.

import { Component, el } from "../dom.js";
import { clock, counted, shortId } from "../format.js";
import { entryKeys, waitsOf } from "../outlooks.js";
import { go, toMoment } from "../selection.js";
import { Pages } from "./listing.js";
import { sentence } from "./notices.js";
import { empty, selectionLink, storyLink, whyAndFix, withCode } from "./parts.js";
import { idOf, subjectOf } from "./subject.js";
import { reasonBadges } from "./waiting.js";

const WAITS_PER_PAGE = 3;

const close = () => go({ story: null });
const closeOnEscape = (event) => event.key === "Escape" && close();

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
    if (id === this.props.id) return;
    if (document.activeElement.closest("main")) this.opener = document.activeElement;
    this.base.focus({ preventScroll: true });
    this.base.scrollTop = 0;
  }

  componentWillUnmount() {
    document.removeEventListener("keydown", closeOnEscape);
    if (this.base.contains(document.activeElement)) this.opener.focus({ preventScroll: true });
  }

  render({ id: asked, story, status }) {
    const id = asked && status ? idOf(asked, status) : asked;
    const subject = id && status && subjectOf(id, status);
    const waits = subject ? waitsOf(status.waiting)(id) : [];
    const lastEvent = story.data?.events.findLast((event) => event.subject === id);
    const isKnown = subject || lastEvent;
    const facts = [...(subject?.facts ?? []), ["Id", isKnown && el("code", null, id)]];
    let title = lastEvent?.name || id;
    if (subject) title = `${subject.kind} ${subject.name || shortId(id)}`;
    const show = (shown) => [...entryKeys(shown)].map((keyed) => reason(keyed, id, subject));
    return el("aside.story", { tabIndex: -1, "aria-labelledby": "story-title" },
      el("div.story-head", null,
        el("h2", { id: "story-title" }, id ? title : "The cluster's story"),
        el("button", { onClick: close, title: "Esc" }, "Close"),
      ),
      el(Pages, { key: `waits ${id}`, items: waits, size: WAITS_PER_PAGE, noun: "waits", show }),
      el("dl.facts", { key: id }, facts.map(fact)),
      events(story),
    );
  }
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

function events({ data, failure, loading }) {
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
    failure && el("p.warning", null, withCode(sentence(failure.message))),
    !data && !failure && empty("Reading the log…"),
    data?.events.length === 0 && empty("The log has nothing on it up to this moment."),
    el("ol", null, data?.events.map(line).reverse()),
    data?.omitted > 0 && el("p.dim", null,
      `${counted(data.omitted, "older event")} left out: see `,
      el("code", null, "roost history --all"),
    ),
  );
}
