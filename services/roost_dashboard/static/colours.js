// A colour and a pattern for each holder, which stay the same as others come and go.

import { groupBy } from "./lists.js";

// As many as styles/theme.css has.
const HUES = 8;
const PATTERNS = 3;
const MAX_REMEMBERED = 5_000;
// A number or a hexadecimal id at the end of a name.
const SERIAL = /(?<=[^a-z0-9])[0-9a-f]{6,32}$|[0-9]{1,20}$/i;

const remembered = new Map();
let slots = new Map();
let crowded = false;

const fullKey = (holder) => `${holder.kind} ${holder.name}`.trim();

/** With more names than colours, `replica-1` and `replica-2` are both `replica-*`. */
export const holderName = ({ name }) => (crowded ? name.replace(SERIAL, "*") : name);

/** Work of one kind and name is one holder to the eye, on however many nodes. */
export const holderKey = (holder) => `${holder.kind} ${holderName(holder)}`.trim();

/** Gives all of a status's holders their colours, and returns them by key. */
export function assignColours(holders) {
  // The lower mark keeps a count that wavers from changing every colour each second.
  crowded = new Set(holders.map(fullKey)).size > (crowded ? HUES : HUES * PATTERNS);
  const byKey = groupBy(holders, holderKey);
  assignSlots([...byKey.keys()]);
  return byKey;
}

/**
 * A newcomer takes the slot that it had before, or else the free one nearest to its name's own, so
 * that a replay or a reload changes little.
 */
function assignSlots(keys) {
  const kept = new Map(keys.filter((key) => slots.has(key)).map((key) => [key, slots.get(key)]));
  const taken = new Set(kept.values());
  const newcomers = keys.filter((key) => !kept.has(key)).sort();
  if (remembered.size > MAX_REMEMBERED) remembered.clear();
  for (const key of newcomers.sort((a, b) => remembered.has(b) - remembered.has(a))) {
    const before = remembered.get(key);
    const slot = before === undefined || taken.has(before) ? freeSlot(hash(key), taken) : before;
    kept.set(key, slot);
    remembered.set(key, slot);
    taken.add(slot);
  }
  slots = kept;
}

export function colourClass(key) {
  const slot = slots.get(key);
  return slot === undefined ? "" : `hue-${slot % HUES} pattern-${Math.floor(slot / HUES)}`;
}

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
