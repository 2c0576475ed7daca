// Draws the first section: what work waits, why, and what would fix it.

import { Component, el } from "../dom.js";
import { clock, counted, duration, listed, number } from "../format.js";
import { groupBy, sum } from "../lists.js";
import { entryKeys, groupByReason, OUTLOOKS } from "../outlooks.js";
import { toStory } from "../selection.js";
import { OF_RAY } from "../source.js";
import { Listing, Pages } from "./listing.js";
import { selectionLink, storyLink, whyAndFix } from "./parts.js";

const REASONS_PER_PAGE = 6;
const NAMES_SHOWN = 3;
const NAMES_PER_PAGE = 30;
// Each outlook's verb, for one thing and for several.
const PRESENT_VERBS = {
  never: ["can never run", "can never run"],
  stuck: ["is stuck", "are stuck"],
  queued: ["is queued", "are queued"],
  coming: ["is on its way", "are on their way"],
};
const PAST_VERBS = {
  never: ["could never run", "could never run"],
  stuck: ["was stuck", "were stuck"],
  queued: ["was queued", "were queued"],
  coming: ["was on its way", "were on their way"],
};

const total = (entries) => sum(entries, (entry) => entry.count);

/** Returns how many of each kind there are, as in "1 group and 12 tasks". */
function kinds(entries) {
  const byKind = groupBy(entries, (entry) => entry.kind);
  return listed([...byKind].map(([kind, ofKind]) => counted(total(ofKind), kind)));
}

/** Returns one phrase for each outlook that has work, worst first. */
function phrases(waiting, past) {
  const byOutlook = groupBy(waiting, (entry) => entry.outlook);
  return [...OUTLOOKS.keys()].filter((outlook) => byOutlook.has(outlook)).map((outlook) => {
    const entries = byOutlook.get(outlook);
    const [singular, plural] = (past ? PAST_VERBS : PRESENT_VERBS)[outlook];
    return `${kinds(entries)} ${total(entries) === 1 ? singular : plural}`;
  });
}

/** Returns the page's headline: the phrase for the worst outlook, or that nothing waits. */
export function verdict(waiting, past) {
  return phrases(waiting, past)[0] ?? `Nothing ${past ? "was" : "is"} waiting`;
}

export function Waiting({ status, past }) {
  const jobs = new Map(status.jobs.map((job) => [job.id, job.name]));
  const summary = phrases(status.waiting, past).slice(1).join(" · ");
  const headline = verdict(status.waiting, past);
  let title = headline;
  if (past) title = `At ${clock(status.time_ms)}, ${headline.replace("Nothing", "nothing")}`;
  return el(Listing, {
    head: { id: "waiting", title, summary },
    items: groupByReason(status.waiting),
    termsOf: ({ entries, entries: [{ reason, outlook, detail }] }) => ({
      names: entries.map((entry) => entry.name),
      text: [reason, outlook, detail, ...entries.flatMap((e) => [e.kind, jobs.get(e.job_id)])],
      hidden: entries.map((entry) => entry.id),
    }),
    noun: "causes",
    hint: "Filter by name, job or reason",
    size: REASONS_PER_PAGE,
    short: status.waiting.length <= REASONS_PER_PAGE,
    none: allClear(status, past),
    show: (shown) =>
      el("div.reason-cards", null, shown.map((each) => el(ReasonCard, { ...each, jobs }))),
  });
}

function allClear(status, past) {
  if (OF_RAY) return el("p.card.all-clear.good", null, "No work waits for resources in Ray.");
  const unused = !past && !status.jobs.length && !status.groups.length;
  return el("p.card.all-clear.good", null,
    unused
      ? ["No work has come yet. Try ", el("code", null, "roost submit --cpu 1 -- echo hello"), "."]
      : ["To see what waited at other times, drag the slider above, or read ",
          selectionLink(toStory(""), null, "the cluster's story"), "."],
  );
}

export function reasonBadges({ outlook, reason }) {
  return [
    el("span.badge", { class: outlook }, OUTLOOKS.get(outlook) ?? outlook),
    el("code.reason", null, reason),
  ];
}

/** A card for the entries that wait for one reason. It names a few, and the rest on request. */
class ReasonCard extends Component {
  state = { open: false };

  render({ entries, jobs }, { open }) {
    const [first] = entries;
    const [badge, reason] = reasonBadges(first);
    const longestS = entries.reduce((most, entry) => Math.max(most, entry.waiting_s), 0);
    const oneJob = first.kind !== "job" && entries.every((entry) => entry.job_id === first.job_id);
    const hidden = entries.length - NAMES_SHOWN;
    const toggle = { onClick: () => this.setState({ open: !open }), "aria-expanded": open };
    return el("article.card.reason-card", { class: first.outlook },
      el("div.reason-head", null,
        badge,
        el("h3", null,
          el("span", null, total(entries) === 1 ? first.kind : kinds(entries)),
          " ",
          names(entries.slice(0, NAMES_SHOWN)),
        ),
        hidden > 0 && el("button.quiet", toggle, `and ${number(hidden)} more`),
        oneJob && jobs.has(first.job_id) &&
          el("span.dim", null, "of job ", storyLink(first.job_id, jobs.get(first.job_id))),
        el("span.reason-facts", null, reason, el("span.dim", null, `for ${duration(longestS)}`)),
      ),
      open && hidden > 0 && el(Pages, {
        items: entries.slice(NAMES_SHOWN),
        size: NAMES_PER_PAGE,
        noun: "more",
        show: (shown) => el("p", null, names(shown)),
      }),
      whyAndFix(first),
    );
  }
}

function names(entries) {
  return [...entryKeys(entries)].map(([entry, key], index) =>
    el("span", { key }, index > 0 && ", ", storyLink(entry.id, entry.name)),
  );
}
