// Draws a story's tab of stacks: where each process that runs for its subject is.

import { Component, el, Fragment } from "../../dom.js";
import { counted, number } from "../../format.js";
import { Pages } from "../listing.js";
import { sentence } from "../notices.js";
import { clipped, empty, few, nodeLink, withCode } from "../parts.js";

const PROCESSES_PER_PAGE = 5;
const MAX_STACKS_OF_A_PROCESS = 20;
const UNANSWERED_SHOWN = 5;

export function stacksTab({ processes, unanswered, omitted }, nodes) {
  const silent = ({ node_id: id, error }) =>
    el("p.warning.stuck", { key: id }, "Node ", nodeLink(id, nodes), ` gave no answer: ${error}`);
  const show = (shown) =>
    shown.map((each) => el(Process, { key: `${each.node_id} ${each.pid}`, process: each, nodes }));
  return el(Fragment, null,
    few(unanswered, UNANSWERED_SHOWN, silent),
    !processes.length && !unanswered.length && empty("Nothing runs for it now."),
    el(Pages, { items: processes, size: PROCESSES_PER_PAGE, noun: "processes", show }),
    omitted > 0 && el("p.dim.footnote", null, `Processes left out: ${number(omitted)}.`),
  );
}

/** One process. Roost's own calls are folded away until the viewer asks for them. */
class Process extends Component {
  state = { whole: false };

  render({ process, nodes }, { whole }) {
    const labelled = (noun) => (each) => ({ ...each, noun });
    const all = [
      ...process.threads.map(labelled("thread")),
      ...process.coroutines.map(labelled("coroutine")),
    ];
    const own = all
      .map((each) => ({ ...each, frames: each.frames.filter((frame) => !frame.internal) }))
      .filter((each) => each.frames.length);
    const canFold = all.some((each) => each.frames.some((frame) => frame.internal));
    const toggle = { onClick: () => this.setState({ whole: !whole }), "aria-pressed": whole };
    const where = process.kind === "driver" ? process.hostname : nodeLink(process.node_id, nodes);
    const stacks = whole ? all : own;
    return el("article.card.process", null,
      el("div.reason-head", null,
        el("h3", null, `${process.kind} `, clipped(process.name)),
        el("span.dim", null, `pid ${process.pid}`, where && [" on ", where]),
        process.stopped && el("span.badge.stuck", null, "Stopped"),
        canFold && el("span.reason-facts", null, el("button", toggle, "All calls")),
      ),
      process.error && el("p.dim", null, withCode(sentence(process.error))),
      all.length > 0 && !stacks.length && el("p.dim", null, "It is in none of its own code."),
      few(stacks, MAX_STACKS_OF_A_PROCESS, stack),
    );
  }
}

/** Returns one stack, with the call that runs now first. */
function stack({ name, noun, count, frames, omitted_frames: omitted, holds_gil: holdsGil }) {
  const notes = [
    count > 1 && `and ${counted(count - 1, `other ${noun}`)} here`,
    holdsGil && "holds the GIL",
    omitted > 0 && `${counted(omitted, "call")} left out of its middle`,
  ];
  const call = (frame) =>
    el("li", { class: frame.internal && "dim" },
      el("strong", null, frame.function),
      el("span.dim", null, ` ${frame.file}:${frame.line}`),
    );
  return el("div.stack", null,
    el("p.dim", null, [`${noun} ${name}`, ...notes.filter(Boolean)].join(" · ")),
    el("ol.output", { tabIndex: 0 }, frames.map(call).reverse()),
  );
}
