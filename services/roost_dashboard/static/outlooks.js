// The four outlooks, and waiting entries put together for reading.

import { groupBy } from "./lists.js";

/** Worst first, each with its name on the page. */
export const OUTLOOKS = new Map([
  ["never", "Can never run"],
  ["stuck", "Stuck"],
  ["queued", "Queued"],
  ["coming", "On its way"],
]);

const ORDER = [...OUTLOOKS.keys()];
const worstFirst = (a, b) => ORDER.indexOf(a.outlook) - ORDER.indexOf(b.outlook);

/** Entries share an id where they are about one backlog's functions, or one actor's calls. */
export const entryKey = (entry) => `${entry.id} ${entry.kind} ${entry.name} ${entry.reason}`;

/** The entries that are about `id`, and for a job those about its work too. */
export function waitsOf(waiting) {
  const own = groupBy(waiting, (entry) => entry.id);
  const ofWork = groupBy(waiting.filter((e) => e.id !== e.job_id), (entry) => entry.job_id);
  return (id) => [...(own.get(id) ?? []), ...(ofWork.get(id) ?? [])].sort(worstFirst);
}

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
  return found.sort((a, b) => worstFirst(a.entries[0], b.entries[0]));
}
