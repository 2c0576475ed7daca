// Gives each holder of resources a colour and a pattern, which stay the same as others come and go.
// A slot is one pair of a hue and a pattern.

import { groupBy } from "./lists.js";

// These must match the classes hue-N and pattern-N in styles/theme.css.
const HUES = 8;
const PATTERNS = 3;
const MAX_LAST_SLOTS = 5_000;
// A number or a hexadecimal id at the end of a name.
const NUMBERED_SUFFIX = /(?<=[^a-z0-9])[0-9a-f]{6,32}$|[0-9]{1,20}$/i;

const lastSlots = new Map();
let slots = new Map();
let mergeNumbered = false;

const fullKey = (holder) => `${holder.kind} ${holder.name}`.trim();

/**
 * Returns the name to show. With more names than slots, `replica-1` and `replica-2` are both
 * `replica-*`.
 */
const holderName = ({ name }) => (mergeNumbered ? name.replace(NUMBERED_SUFFIX, "*") : name);

/** Returns the key by which holders share a colour: their kind and name, on whichever nodes. */
export const holderKey = (holder) => `${holder.kind} ${holderName(holder)}`.trim();

/** Gives all of a status's holders their colours, and returns them by key. */
export function assignColours(holders) {
  // Merging stops at a lower count than it starts, so that a count which wavers does not change
  // every colour each second.
  mergeNumbered = new Set(holders.map(fullKey)).size > (mergeNumbered ? HUES : HUES * PATTERNS);
  const byKey = groupBy(holders, holderKey);
  assignSlots([...byKey.keys()]);
  return byKey;
}

/**
 * Gives each key a slot. A new key takes the slot that it last had, or else the first free one from
 * its hash on, so that a replay or a reload changes few colours.
 */
function assignSlots(keys) {
  const kept = new Map(keys.filter((key) => slots.has(key)).map((key) => [key, slots.get(key)]));
  const taken = new Set(kept.values());
  const newcomers = keys.filter((key) => !kept.has(key)).sort();
  if (lastSlots.size > MAX_LAST_SLOTS) lastSlots.clear();
  for (const key of newcomers.sort((a, b) => lastSlots.has(b) - lastSlots.has(a))) {
    const before = lastSlots.get(key);
    const slot = before === undefined || taken.has(before) ? freeSlot(hash(key), taken) : before;
    kept.set(key, slot);
    lastSlots.set(key, slot);
    taken.add(slot);
  }
  slots = kept;
}

export function colourClass(key) {
  const slot = slots.get(key);
  return slot === undefined ? "" : `hue-${slot % HUES} pattern-${Math.floor(slot / HUES)}`;
}

/** Returns a free slot, trying every hue of one pattern before the next pattern. */
function freeSlot(start, taken) {
  for (let step = 0; step < HUES * PATTERNS; step++) {
    const slot = step - (step % HUES) + ((start + step) % HUES);
    if (!taken.has(slot)) return slot;
  }
  return start % (HUES * PATTERNS);
}

function hash(text) {
  return [...text].reduce((value, letter) => (value * 31 + letter.codePointAt(0)) % 1_000_003, 0);
}
