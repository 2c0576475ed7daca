// Lays out the whole page from the feeds: the header, the sections and the open story.

import { Component, el, Fragment, printable } from "../dom.js";
import { linkTo, selection, toStory } from "../selection.js";
import { OF_RAY } from "../source.js";
import { Charts } from "./charts.js";
import { Cost } from "./cost.js";
import { failedWork, Failures } from "./failures.js";
import { Groups } from "./groups.js";
import { Header } from "./header.js";
import { Instances } from "./instances.js";
import { Nodes } from "./nodes.js";
import { outageNotice, warnings } from "./notices.js";
import { empty } from "./parts.js";
import { Queues } from "./queues.js";
import { aboutRay } from "./ray.js";
import { Story } from "./story/story.js";
import { verdict, Waiting } from "./waiting.js";
import { Work } from "./work.js";

const SECTIONS = {
  nodes: "Nodes",
  charts: "Over time",
  cost: "Cost",
  groups: "Groups",
  instances: "Instances",
  work: "Jobs and actors",
};

export function Page({ status, timeline, cost, failedTasks, ...storyFeeds }) {
  const { data, failure, loading } = status;
  const past = selection.atMs !== null;
  const charted = linkTo({ atMs: null, ...toStory(null) });
  const view = { status: data, past: past || loading || Boolean(failure), charted };
  document.title = printable(title(status, past));
  const classes = { past, loading, stale: failure && data, "with-story": selection.story !== null };
  return el("div.page", { class: Object.keys(classes).filter((name) => classes[name]).join(" ") },
    el("div.top", null,
      el(Header, { status, timeline }),
      el("div", { role: "alert" }, outageNotice(status, timeline, past)),
      selection.story !== null &&
        el(Story, { id: selection.story, feeds: storyFeeds, status: data }),
    ),
    el("main", { "aria-busy": loading },
      !data && !failure && empty("Asking the cluster…"),
      data && !OF_RAY && contents(),
      data && warnings(data, !failure && failedTasks.failure),
      data && el(Failures, { status: data, failedTasks: failedTasks.data }),
      data && el(StatusSections, { ...view, draw: aboveCharts }),
      !OF_RAY && (data || timeline.data) && el(Charts, { timeline, status: data }),
      !OF_RAY && data && el(Cost, { cost }),
      data && el(StatusSections, { ...view, draw: OF_RAY ? aboutRay : belowCharts }),
    ),
  );
}

function aboveCharts(view) {
  return el(Fragment, null, el(Waiting, view), el(Queues, view), el(Nodes, view));
}

/** Returns the table of contents. It has buttons and not links, as the URL's fragment is in use. */
function contents() {
  const jump = ([id, label]) => {
    const onClick = () => {
      document.getElementById(id).scrollIntoView();
      document.getElementById(`${id}-title`).focus({ preventScroll: true });
    };
    return el("button.quiet", { onClick }, label);
  };
  return el("nav", { "aria-label": "Sections" }, Object.entries(SECTIONS).map(jump));
}

function belowCharts(view) {
  return el(Fragment, null, el(Groups, view), el(Instances, view), el(Work, view));
}

/**
 * Sections that are drawn again only for a new status, and not at each step of a dragged slider.
 * `charted` is the part of the address that their links keep besides the moment.
 */
class StatusSections extends Component {
  shouldComponentUpdate(next) {
    return ["status", "past", "charted"].some((name) => next[name] !== this.props[name]);
  }

  render({ status, past, draw }) {
    return draw({ status, past, nodes: status.byId.nodes });
  }
}

function title({ data, failure }, past) {
  let headline = data && verdict(data.waiting, false);
  if (data && failedWork(data)) headline += ` · ${failedWork(data)} failed`;
  if (past) headline = "Replay";
  if (failure) headline = "No answer";
  return [headline, data?.cluster_name, "Roost"].filter(Boolean).join(" · ");
}
