// Small tools for arrays.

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

/** The items whose text has every word of `filter`, in any case. */
export function matching(items, filter, textOf) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return items;
  return items.filter((item) => {
    const text = textOf(item).toLowerCase();
    return words.every((word) => text.includes(word));
  });
}
