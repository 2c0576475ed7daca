// Wraps Preact, which no other module imports. Every element is made by `el`, which treats a string
// as text and never as markup.

import { h, render } from "./vendor/preact/preact.module.js";

export { Component, Fragment } from "./vendor/preact/preact.module.js";

// Control characters but for tab and newline, and those that reorder the text around them.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

/** Returns the text with each unsafe character written as a \u escape. */
export function printable(text) {
  return text.replace(UNSAFE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Returns an element. `what` is a component, or a tag with its classes, as in "p.note.dim". */
export function el(what, props, ...children) {
  const safe = children.map(safeChild);
  if (typeof what !== "string") return h(what, props, ...safe);
  const [tag, ...classes] = what.split(".");
  const names = [...classes, props?.class].filter(Boolean).join(" ") || undefined;
  return h(tag, { ...props, class: names }, ...safe);
}

function safeChild(child) {
  if (Array.isArray(child)) return child.map(safeChild);
  return typeof child === "string" ? printable(child) || null : child;
}

/** Renders the tree into `root`, and keeps the keyboard's focus where it was. */
export function draw(tree, root) {
  const focused = document.activeElement;
  render(tree, root);
  // An element that moves in its list loses the focus.
  if (document.activeElement === document.body && focused.isConnected) {
    focused.focus({ preventScroll: true });
  }
}
