// Finds the items of a list that match what the viewer has typed in its filter.

// A shorter run of hexadecimal digits would match some id or other by chance.
const MIN_ID_PREFIX = 4;

const foldedTerms = new WeakMap();

// The letters that Unicode does not split into plain ones and an accent.
const PLAIN_LETTERS = { ø: "o", ł: "l", đ: "d", ħ: "h", æ: "ae", œ: "oe" };

/** Returns text in lower case and without its accents. */
function fold(text) {
  const lower = text.normalize("NFKD").replace(/\p{Mn}/gu, "").toUpperCase().toLowerCase();
  return lower.replace(/[^\0-\x7f]/g, (letter) => PLAIN_LETTERS[letter] ?? letter);
}

/** Returns folded text's words and numbers, so that `worker 7` names `worker-007` and `worker7`. */
const spaced = (text) => text.replace(/(?<!\d)0+(?=\d)/g, "").match(/\p{L}+|\d+/gu)?.join(" ");

/**
 * Returns the items that have every word of `filter`, whatever its case and accents. One whose name
 * it is comes first, and then those whose names have all the words. A filter in double quotes must
 * equal one whole term.
 *
 * `termsOf` gives an item's `names`, its other `text`, and `hidden` terms such as ids.
 */
export function matching(items, filter, termsOf) {
  const [, quoted] = filter.match(/^"(.+)"$/) ?? [];
  if (quoted) return withTerm(items, quoted, termsOf);
  const words = fold(filter).split(/\s+/).filter(Boolean).map(matcher);
  if (!words.length) return items;
  const [whole, exact, alike, named, others] = [fold(filter).trim(), [], [], [], []];
  const wholeSpaced = spaced(whole) ?? whole;
  for (const item of items) {
    const { names, text, hidden } = folded(item, termsOf);
    if (!words.every((word) => word.isIn(text) || hidden.some(word.isHidden))) continue;
    if (names.includes(whole)) exact.push(item);
    else if (names.some((name) => spaced(name) === wholeSpaced)) alike.push(item);
    else if (names.some((name) => words.every((word) => word.isIn(name)))) named.push(item);
    else others.push(item);
  }
  return [...exact, ...alike, ...named, ...others];
}

function withTerm(items, term, termsOf) {
  const having = (equals) => items.filter((item) => {
    const { names, text, hidden } = termsOf(item);
    return [...names, ...text, ...hidden].some((each) => each && equals(each));
  });
  const same = having((each) => each === term);
  return same.length ? same : having((each) => fold(each) === fold(term));
}

/** Returns the tests of one word. A number matches only the start of one, so 7 is not in 17. */
function matcher(word) {
  const number = /^\d+$/.test(word) && new RegExp(`(?<![1-9]0*)${word}`);
  const isIn = (text) => (number ? number.test(text) : text.includes(word));
  const startsId = (term) => (word.length < MIN_ID_PREFIX ? term === word : term.startsWith(word));
  return { isIn, isHidden: /^[0-9a-f]+$/.test(word) ? startsId : isIn };
}

function folded(item, termsOf) {
  if (!foldedTerms.has(item)) {
    const terms = termsOf(item);
    const [names, text, hidden] = [terms.names, terms.text, terms.hidden].map((each) =>
      each.filter(Boolean).map(fold),
    );
    foldedTerms.set(item, { names, text: [...names, ...text].join("\n"), hidden });
  }
  return foldedTerms.get(item);
}
