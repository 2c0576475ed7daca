// Draws a story's tab of logs: the last lines that its subject wrote, and new ones as they come.

import { Component, el, Fragment } from "../../dom.js";
import { commandLine, counted } from "../../format.js";
import { selection } from "../../selection.js";
import { empty } from "../parts.js";

// A viewer who is this near to the end is taken to be following it.
const AT_END_PX = 24;

export function logsTab({ lines, lacksStart, more, ended, other_cut_bytes: cutBytes }) {
  const { story, tab, task } = selection;
  const command = ["roost", "logs", task ?? story, ...(tab === "workers" ? ["--workers"] : [])];
  const cut = `Lines may be missing: its workers' output was cut by ${counted(cutBytes, "byte")}.`;
  let none = ended ? "It wrote nothing." : "It has written nothing yet.";
  if (more) none = "Reading the logs…";
  return el(Fragment, null,
    cutBytes > 0 && el("p.warning.stuck", null, cut),
    lacksStart && el("p.dim.footnote", null,
      `These are the last ${counted(lines.length, "line")}. For all of them, run `,
      el("code", null, commandLine(command)),
    ),
    lines.length ? el(Lines, { lines }) : empty(none),
  );
}

/** The lines. They scroll to each new one, unless the viewer has scrolled up. */
class Lines extends Component {
  componentDidMount() {
    this.base.scrollTop = this.base.scrollHeight;
  }

  shouldComponentUpdate({ lines }) {
    const { scrollHeight, scrollTop, clientHeight } = this.base;
    this.follows = scrollHeight - scrollTop - clientHeight < AT_END_PX;
    return lines !== this.props.lines;
  }

  componentDidUpdate() {
    if (this.follows) this.base.scrollTop = this.base.scrollHeight;
  }

  render({ lines }) {
    const line = ({ key, text, prefix, stderr, isCut, cutLength }) =>
      el("div", { key, class: isCut ? "cut" : stderr && "stderr" },
        prefix && el("span.dim", null, `${prefix} `),
        text,
        cutLength > 0 && el("span.cut", null, ` [and ${counted(cutLength, "more character")}]`),
      );
    // A screen reader would otherwise read out every new line.
    const props = { role: "log", "aria-live": "off", "aria-label": "Output", tabIndex: 0 };
    return el("div.output.log", props, lines.map(line));
  }
}
