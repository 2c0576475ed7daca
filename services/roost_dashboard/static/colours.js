// A colour and a pattern for each holder, which stay the same as others come and go.

// As many as styles/theme.css has.
const HUES = 8;
const PATTERNS = 3;

let slots = new Map();

/** Work of one kind and name is one holder to the eye, on however many nodes. */
export const holderKey = (holder) => `${holder.kind} ${holder.name}`.trim();

/** A newcomer takes the free slot nearest to its name's own, so a reload changes little. */
export function assignColours(keys) {
  const kept = new Map(keys.filter((key) => slots.has(key)).map((key) => [key, slots.get(key)]));
  const taken = new Set(kept.values());
  for (const key of keys.filter((each) => !kept.has(each)).sort()) {
    kept.set(key, freeSlot(hash(key), taken));
    taken.add(kept.get(key));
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
