// Draws why something failed: each step from it to the first cause, with its error and traceback.

import { Component, el } from "../../dom.js";
import { clock, counted, withoutColours } from "../../format.js";
import { clipped, errorLine, nodeLink, storyLink, tabLink, taskLink } from "../parts.js";

/** Returns the chain of `links`. The first cause's traceback is open. */
export function failureChain(links, nodes) {
  const step = (link, nth) => {
    const isFirstCause = nth === links.length - 1;
    let lead = "Failed";
    if (nth > 0) lead = isFirstCause ? "First cause" : "Caused by";
    const isTask = link.kind === "task";
    const facts = [
      link.kind !== "node" && link.node_id && ["on ", nodeLink(link.node_id, nodes)],
      link.attempts > 1 && counted(link.attempts, "attempt"),
      link.time_ms && `at ${clock(link.time_ms)}`,
    ];
    const logs = (isTask ? taskLink : tabLink)(link.id, "logs", "Logs");
    let who = isTask ? clipped(link.name) : storyLink(link.id, link.name);
    if (link.kind === "node") who = nodeLink(link.id, nodes);
    return el("li", { key: `${link.kind} ${link.id}` },
      el("div.reason-head", null,
        el("span.badge", null, lead),
        el("h3", null, `${link.kind} `, who),
        facts.map((fact) => fact && el("span.dim", null, fact)),
        (!isTask || link.node_id) && el("span.reason-facts", null, logs),
      ),
      errorLine(link.error),
      link.traceback && el(Traceback, { text: link.traceback, open: isFirstCause }),
    );
  };
  return el("ol.card.chain.never", { "aria-label": "Why it failed" }, links.map(step));
}

/** A traceback that can be folded away. It opens at its end, which is nearest to the error. */
export class Traceback extends Component {
  componentDidMount() {
    this.base.open = Boolean(this.props.open);
  }

  render({ text }) {
    const onToggle = ({ target: { lastChild: lines } }) => (lines.scrollTop = lines.scrollHeight);
    return el("details.traceback", { onToggle },
      el("summary", null, "Traceback"),
      el("pre.output", { tabIndex: 0 }, withoutColours(text).trimEnd()),
    );
  }
}
