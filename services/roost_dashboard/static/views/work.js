// Draws the section that lists jobs and actors, with the worst wait of each.

import { el } from "../dom.js";
import { counted, shortId } from "../format.js";
import { byState } from "../lists.js";
import { OUTLOOKS, waitsOf } from "../outlooks.js";
import { Listing } from "./listing.js";
import {
  actorName, clipped, empty, nodeLink, nodeTerms, Prose, stateBadge, storyLink, table,
} from "./parts.js";
import { reasonBadges } from "./waiting.js";

const ROWS_PER_PAGE = 10;
const LIVE_STATES = ["PENDING", "RESTARTING", "STARTING", "RUNNING", "ALIVE"];
const ENDED_STATES = ["FAILED", "DEAD", "CANCELLED", "SUCCEEDED", "ENDED"];

export function Work({ status, nodes }) {
  const countLive = (items) => items.filter(({ state }) => LIVE_STATES.includes(state)).length;
  const [jobs, actors] = [countLive(status.jobs), countLive(status.actors)];
  const summary = `${counted(jobs, "job")} and ${counted(actors, "actor")} have not ended`;
  const waits = waitsOf(status.waiting);
  const row = (item) => {
    const [worst] = waits(item.id);
    const detail = details(item).filter(Boolean).join("; ");
    const cells = [
      storyLink(item.id, isActor(item) ? actorName(item) : item.name),
      clipped(kind(item)),
      el("code.dim", null, shortId(item.id)),
      stateBadge(item.state),
      nodeLink(item.node_id, nodes),
      [worst && waitBadges(worst, item), detail && el(Prose, { text: detail })],
    ];
    return { key: item.id, cells };
  };
  const termsOf = (item) => {
    const reason = waits(item.id).slice(0, 1).flatMap((e) => [e.reason, OUTLOOKS.get(e.outlook)]);
    const node = nodeTerms(nodes.get(item.node_id));
    return {
      names: [isActor(item) ? actorName(item) : item.name],
      text: [kind(item), item.state, ...node, ...reason, ...details(item)],
      hidden: [item.id, item.job_id, item.node_id],
    };
  };
  return el(Listing, {
    head: { id: "work", title: "Jobs and actors", summary: jobs + actors > 0 && summary },
    items: byState([...status.jobs, ...status.actors], [...LIVE_STATES, ...ENDED_STATES]),
    termsOf,
    noun: "jobs and actors",
    hint: "Filter by any column",
    size: ROWS_PER_PAGE,
    none: empty("There are no jobs or actors."),
    show: (items) => table(["Name", "Kind", "Id", "State", "Node", "Detail"], items.map(row)),
  });
}

function waitBadges(entry, item) {
  const own = entry.id === item.id && entry.kind !== "task";
  const whose = !own && el("span.dim", null, `its ${entry.kind}`);
  return el("div.wait", { class: entry.outlook }, whose, reasonBadges(entry));
}

const isActor = (item) => "class_name" in item;

function kind(item) {
  if (isActor(item)) return `actor ${item.class_name}`;
  return item.command.length ? "job" : "job (a driver)";
}

function details(item) {
  const exited = item.exit_code && `exit status ${item.exit_code}`;
  const tries = item.retries && `${item.tries} of ${item.retries + 1} tries used`;
  const away = item.driver_away && "its driver is away";
  return [item.detail || exited || away, tries, item.restarts && counted(item.restarts, "restart")];
}
