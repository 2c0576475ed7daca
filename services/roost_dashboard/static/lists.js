// Small tools for arrays.

const texts = new WeakMap();

/** Compares text so that node-2 comes before node-10. */
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

export const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);

/** A Map of arrays, in the order in which each key first comes. */
export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/** In the order of `states`. One that is not listed comes first, as it may need a look. */
export function byState(items, states) {
  return [...items].sort((a, b) => states.indexOf(a.state) - states.indexOf(b.state));
}

/** The items whose terms hold every word of `filter`, in any case, or else all of a quoted one. */
export function matching(items, filter, termsOf) {
  const [, quoted] = filter.match(/^"(.+)"$/) ?? [];
  if (quoted) return items.filter((item) => termsOf(item).includes(quoted));
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return items;
  return items.filter((item) => {
    if (!texts.has(item)) texts.set(item, termsOf(item).join(" ").toLowerCase());
    return words.every((word) => texts.get(item).includes(word));
  });
}
