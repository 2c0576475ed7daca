// Draws the section that lists jobs and actors, with the worst wait or the error of each.

import { el } from "../dom.js";
import { ago, counted, shortId } from "../format.js";
import { OUTLOOKS, waitsOf } from "../outlooks.js";
import { isActor, isRecent } from "../status.js";
import { Listing } from "./listing.js";
import {
  actorName, clipped, empty, errorLine, nodeLink, nodeTerms, Prose, stateBadge, storyLink, table,
  workState,
} from "./parts.js";
import { reasonBadges } from "./waiting.js";

const ROWS_PER_PAGE = 10;
const LIVE_STATES = ["PENDING", "RESTARTING", "STARTING", "RUNNING", "ALIVE"];

const nameOf = (item) => (isActor(item) ? actorName(item) : item.name);

export function Work({ status, nodes }) {
  const countLive = (items) => items.filter(({ state }) => LIVE_STATES.includes(state)).length;
  const [jobs, actors] = [countLive(status.jobs), countLive(status.actors)];
  const summary = `${counted(jobs, "job")} and ${counted(actors, "actor")} have not ended`;
  const waits = waitsOf(status.waiting);
  const row = (item) => {
    const [worst] = waits(item.id);
    const detail = details(item).filter(Boolean).join("; ");
    const cells = [
      storyLink(item.id, nameOf(item)),
      clipped(kind(item)),
      el("code.dim", null, shortId(item.id)),
      [
        stateBadge(workState(item)),
        item.ended_ms && el("span.dim.when", null, ` ${ago(item.ended_ms, status.time_ms)}`),
      ],
      nodeLink(item.node_id, nodes),
      [
        worst && waitBadges(worst, item),
        item.error && errorLine(item.error),
        detail && el(Prose, { text: detail }),
      ],
    ];
    return { key: item.id, cells };
  };
  const termsOf = (item) => {
    const reason = waits(item.id).slice(0, 1).flatMap((e) => [e.reason, OUTLOOKS.get(e.outlook)]);
    const node = nodeTerms(nodes.get(item.node_id));
    return {
      names: [nameOf(item)],
      text: [kind(item), workState(item), ...node, ...reason, item.error, ...details(item)],
      hidden: [item.id, item.job_id, item.node_id],
    };
  };
  return el(Listing, {
    head: { id: "work", title: "Jobs and actors", summary: jobs + actors > 0 && summary },
    items: sorted(status),
    termsOf,
    noun: "jobs and actors",
    hint: "Filter by any column",
    size: ROWS_PER_PAGE,
    none: empty("There are no jobs or actors."),
    elsewhere: (filter) => [
      "Only the latest endings are listed. Look up ", storyLink(filter.trim(), filter.trim()),
      " in the history.",
    ],
    show: (items) => table(["Name", "Kind", "Id", "State", "Node", "Detail"], items.map(row)),
  });
}

/** Returns recent failures, then live work, then older failures and other endings, latest first. */
function sorted(status) {
  const rank = (item) => {
    if (item.failed) return isRecent(item, status) ? -1 : LIVE_STATES.length;
    const live = LIVE_STATES.indexOf(item.state);
    return live < 0 ? LIVE_STATES.length + 1 : live;
  };
  const order = (a, b) => rank(a) - rank(b) || b.ended_ms - a.ended_ms;
  return [...status.jobs, ...status.actors].sort(order);
}

function waitBadges(entry, item) {
  const own = entry.id === item.id && entry.kind !== "task";
  const whose = !own && el("span.dim", null, `its ${entry.kind}`);
  return el("div.wait", { class: entry.outlook }, whose, reasonBadges(entry));
}

function kind(item) {
  if (isActor(item)) return `actor ${item.class_name}`;
  return item.command.length ? "job" : "job (a driver)";
}

function details(item) {
  const exited = item.exit_code && `exit status ${item.exit_code}`;
  const used = item.tries - (item.preemptions ?? 0);
  const tries = item.retries && `${used} of ${item.retries + 1} tries used`;
  const away = item.driver_away && "its driver is away";
  const ending = !item.error && (item.detail || exited || away);
  const preemptions = item.preemptions && counted(item.preemptions, "preemption");
  return [ending, tries, item.restarts && counted(item.restarts, "restart"), preemptions];
}
