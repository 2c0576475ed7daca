// The four outlooks, and waiting entries put together for reading.

import { groupBy } from "./lists.js";

/** Worst first, each with its name on the page. */
export const OUTLOOKS = new Map([
  ["never", "Can never run"],
  ["stuck", "Stuck"],
  ["queued", "Queued"],
  ["coming", "On its way"],
]);

export const entryKey = (entry) => `${entry.id} ${entry.reason}`;

let keysOfEntries = new Map();
let nextKey = 0;

/**
 * Entries with the same reason, detail and fix become one `{key, entries}`, worst outlook first.
 * A key lasts while any of its entries does, although their words change.
 */
export function causes(waiting) {
  const alike = groupBy(waiting, (e) => `${e.outlook}\0${e.reason}\0${e.detail}\0${e.fix}`);
  const [before, taken] = [keysOfEntries, new Set()];
  keysOfEntries = new Map();
  const found = [...alike.values()].map((entries) => {
    const inherited = entries.map((entry) => before.get(entryKey(entry)));
    const key = inherited.find((old) => old !== undefined && !taken.has(old)) ?? nextKey++;
    taken.add(key);
    for (const entry of entries) keysOfEntries.set(entryKey(entry), key);
    return { key, entries };
  });
  const order = [...OUTLOOKS.keys()];
  const rank = (cause) => order.indexOf(cause.entries[0].outlook);
  return found.sort((a, b) => rank(a) - rank(b));
}
