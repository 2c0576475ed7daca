// Sums, groups, sorts and filters arrays for the views.

const searchTexts = new WeakMap();

/** Compares text so that node-2 comes before node-10. */
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

export const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);

/** Returns a Map from each key to its items, with keys in the order of their first item. */
export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/**
 * Returns the items in the order of `states`. An unlisted state comes first, as it may need a look.
 */
export function byState(items, states) {
  return [...items].sort((a, b) => states.indexOf(a.state) - states.indexOf(b.state));
}

/**
 * Returns the items whose terms contain every word of `filter`, in any case. A filter in double
 * quotes must equal one whole term.
 */
export function matching(items, filter, termsOf) {
  const [, quoted] = filter.match(/^"(.+)"$/) ?? [];
  if (quoted) return items.filter((item) => termsOf(item).includes(quoted));
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return items;
  return items.filter((item) => {
    if (!searchTexts.has(item)) searchTexts.set(item, termsOf(item).join(" ").toLowerCase());
    return words.every((word) => searchTexts.get(item).includes(word));
  });
}
