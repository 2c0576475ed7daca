// Draws the section that lists the instances asked of the provider, and the launches that fail.

import { el } from "../dom.js";
import { duration, number } from "../format.js";
import { byState, groupBy } from "../lists.js";
import { Listing } from "./listing.js";
import { clipped, empty, few, Prose, stateBadge, storyLink, table } from "./parts.js";

const INSTANCES_PER_PAGE = 8;
const FAILURES_SHOWN = 8;

export function Instances({ status }) {
  const instances = byState(status.instances, ["LAUNCHING", "STOPPING", "RUNNING", "ENDED"]);
  const counts = [...groupBy(instances, (instance) => instance.state)].map(
    ([state, inState]) => `${number(inState.length)} ${state.toLowerCase()}`,
  );
  const failing = status.node_types.filter((type) => type.launch_error);
  const summary = [`${status.provider} provider`, ...counts].join(" · ");
  return el(Listing, {
    head: { id: "instances", title: "Instances", summary },
    items: instances,
    termsOf: ({ id, type, state, detail, node_id: nodeId }) =>
      ({ names: [id], text: [type, state, detail], hidden: [nodeId] }),
    noun: "instances",
    hint: "Filter by name, type or state",
    size: INSTANCES_PER_PAGE,
    none: empty("No instance has been launched."),
    above: () => few(failing, FAILURES_SHOWN, failure),
    show: (shown) => table(["Instance", "Type", "State", "Age", "Detail"], shown.map(row)),
  });
}

function failure({ name, launch_error: text }) {
  const lead = el("strong", null, `Launches of ${name} fail: `);
  return el("p.warning.stuck", { key: name }, lead, el(Prose, { text }));
}

function row({ id, type, state, age_s: ageS, detail }) {
  const cells = [
    storyLink(id, id),
    clipped(type),
    stateBadge(state),
    duration(ageS),
    detail && el(Prose, { text: detail }),
  ];
  return { key: id, cells };
}
