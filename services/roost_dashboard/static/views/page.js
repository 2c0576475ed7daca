// The whole page.

import { Component, el, Fragment, printable } from "../dom.js";
import { place } from "../place.js";
import { Charts } from "./charts.js";
import { Groups } from "./groups.js";
import { Header } from "./header.js";
import { Instances } from "./instances.js";
import { Nodes } from "./nodes.js";
import { failureNotice, warnings } from "./notices.js";
import { empty } from "./parts.js";
import { Story } from "./story.js";
import { verdict, Waiting } from "./waiting.js";
import { Work } from "./work.js";

const SECTIONS = {
  nodes: "Nodes",
  charts: "Over time",
  groups: "Groups",
  instances: "Instances",
  work: "Jobs and actors",
};

export function Page({ status, timeline, story }) {
  const { data, failure, loading } = status;
  const past = place.atMs !== null;
  const view = { status: data, past: past || loading || Boolean(failure) };
  document.title = printable(title(status, past));
  const classes = { past, loading, stale: failure && data, "with-story": place.story !== null };
  return el("div.page", { class: Object.keys(classes).filter((name) => classes[name]).join(" ") },
    el("div.top", null,
      el(Header, { status, timeline }),
      el("div", { role: "alert" }, failure && failureNotice(failure, data)),
      place.story !== null && el(Story, { id: place.story, story, status: data }),
    ),
    el("main", { "aria-busy": loading },
      !data && !failure && empty("Asking the cluster…"),
      data && el(Moment, { ...view, draw: present }),
      (data || timeline.data) && el(Charts, { timeline }),
      data && el(Moment, { ...view, draw: inventory }),
    ),
  );
}

function present(view) {
  return el(Fragment, null, contents(), warnings(view.status), el(Waiting, view), el(Nodes, view));
}

/** Buttons, since the URL's fragment holds the reader's place. */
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

function inventory(view) {
  return el(Fragment, null, el(Groups, view), el(Instances, view), el(Work, view));
}

/** Drawn again only for a new answer, and not for each step of a dragged slider. */
class Moment extends Component {
  shouldComponentUpdate({ status, past }) {
    return status !== this.props.status || past !== this.props.past;
  }

  render({ status, past, draw }) {
    return draw({ status, past, nodes: new Map(status.nodes.map((node) => [node.id, node])) });
  }
}

function title({ data, failure }, past) {
  let news = data && verdict(data.waiting, false);
  if (past) news = "Replay";
  if (failure) news = "No answer";
  return [news, data?.cluster_name, "Roost"].filter(Boolean).join(" · ");
}
