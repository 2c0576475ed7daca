// Names the four outlooks of waiting work, and groups the status's waiting entries for display.

import { groupBy } from "./lists.js";

/** Maps each outlook to its name on the page, worst first. */
export const OUTLOOKS = new Map([
  ["never", "Can never run"],
  ["stuck", "Stuck"],
  ["queued", "Queued"],
  ["coming", "On its way"],
]);

const ORDER = [...OUTLOOKS.keys()];
const worstFirst = (a, b) => ORDER.indexOf(a.outlook) - ORDER.indexOf(b.outlook);

/**
 * Returns a Map from each entry to a key that stays the same while the entry's words change.
 * Entries can differ in nothing but their words, as when two tasks lack different arguments, so
 * equal ones are numbered.
 */
export function entryKeys(entries) {
  const alike = groupBy(entries, (e) => `${e.id} ${e.kind} ${e.name} ${e.reason}`);
  const keys = new Map();
  for (const [key, equal] of alike) {
    equal.forEach((entry, nth) => keys.set(entry, `${key} ${nth}`));
  }
  return keys;
}

/**
 * Returns a function that gives the entries about an id, and for a job those about its work too.
 */
export function waitsOf(waiting) {
  const own = groupBy(waiting, (entry) => entry.id);
  const ofWork = groupBy(waiting.filter((e) => e.id !== e.job_id), (entry) => entry.job_id);
  return (id) => [...(own.get(id) ?? []), ...(ofWork.get(id) ?? [])].sort(worstFirst);
}

let groupKeyOfEntry = new Map();
let nextKey = 0;

/**
 * Returns one `{key, entries}` for each distinct reason, detail and fix, worst outlook first. A
 * group keeps its key while any of its entries lasts, although their words change.
 */
export function groupByReason(waiting) {
  const alike = groupBy(waiting, (e) => `${e.outlook}\0${e.reason}\0${e.detail}\0${e.fix}`);
  const [before, taken, keys] = [groupKeyOfEntry, new Set(), entryKeys(waiting)];
  groupKeyOfEntry = new Map();
  const found = [...alike.values()].map((entries) => {
    const inherited = entries.map((entry) => before.get(keys.get(entry)));
    const key = inherited.find((old) => old !== undefined && !taken.has(old)) ?? nextKey++;
    taken.add(key);
    for (const entry of entries) groupKeyOfEntry.set(keys.get(entry), key);
    return { key, entries };
  });
  return found.sort((a, b) => worstFirst(a.entries[0], b.entries[0]));
}
