// Draws the section that lists the queues: each one's share, what it holds and how much waits.

import { el } from "../dom.js";
import { amounts, number } from "../format.js";
import { Listing } from "./listing.js";
import { clipped, table } from "./parts.js";

const QUEUES_PER_PAGE = 8;
const HEADINGS = ["Queue", "Share", "Holds", "Waiting", "Weight", "Guaranteed", "Limit"];

/** Draws nothing if there is only the default queue, with nothing set. */
export function Queues({ status: { queues = [] } }) {
  const isSet = ({ guaranteed, limit }) => Object.keys({ ...guaranteed, ...limit }).length > 0;
  if (queues.length < 2 && !queues.some(isSet)) return null;
  return el(Listing, {
    head: { id: "queues", title: "Queues" },
    items: queues,
    termsOf: ({ name }) => ({ names: [name], text: [], hidden: [] }),
    noun: "queues",
    hint: "Filter by name",
    size: QUEUES_PER_PAGE,
    short: queues.length <= QUEUES_PER_PAGE,
    show: (shown) => table(HEADINGS, shown.map(row)),
  });
}

function row({ name, removed, share, used, waiting, weight, guaranteed, limit }) {
  const cells = [
    clipped(removed ? `${name} (removed)` : name),
    `${Math.round(share * 100)}%`,
    amounts(used),
    number(waiting),
    String(weight),
    amounts(guaranteed),
    amounts(limit),
  ];
  return { key: name, cells };
}
