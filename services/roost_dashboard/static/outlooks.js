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

/**
 * A map from each entry to a key that stays the same while its words change.
 * Entries can differ in nothing but their words, as when two tasks lack different arguments.
 */
export function entryKeys(entries) {
  const alike = groupBy(entries, (e) => `${e.id} ${e.kind} ${e.name} ${e.reason}`);
  return new Map([...alike].flatMap(([key, its]) => its.map((e, nth) => [e, `${key} ${nth}`])));
}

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
  const [before, taken, keys] = [keysOfEntries, new Set(), entryKeys(waiting)];
  keysOfEntries = new Map();
  const found = [...alike.values()].map((entries) => {
    const inherited = entries.map((entry) => before.get(keys.get(entry)));
    const key = inherited.find((old) => old !== undefined && !taken.has(old)) ?? nextKey++;
    taken.add(key);
    for (const entry of entries) keysOfEntries.set(keys.get(entry), key);
    return { key, entries };
  });
  return found.sort((a, b) => worstFirst(a.entries[0], b.entries[0]));
}
