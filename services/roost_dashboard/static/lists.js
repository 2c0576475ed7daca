// Sums, groups and sorts arrays for the views.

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
