// Keeps what the viewer has selected: a moment, an open story and the charts' span. The URL's
// fragment has the first two, so that a link shows others the same.

import { OF_RAY } from "./source.js";

// The URL is updated after this delay, as browsers refuse to change it at every step of a slider.
const SAVE_AFTER_MS = 150;

/** `atMs` is null when live. `story` is an id, "" for the cluster's, and null when closed. */
export const selection = { ...fromUrl(), spanMs: null };

let onChange = () => {};
let saveTimer = null;

export function watchSelection(listener) {
  onChange = listener;
  window.addEventListener("hashchange", () => apply(fromUrl()));
}

/**
 * Changes the selection and the URL. A change of story gets an entry in the browser's history, so
 * that Back closes a story, which on a phone covers the page.
 */
export function go(changes) {
  const { story } = selection;
  apply(changes);
  if (selection.story !== story) history.pushState(null, "", linkTo({}));
  else saveTimer = setTimeout(() => history.replaceState(null, "", linkTo({})), SAVE_AFTER_MS);
}

function apply(changes) {
  clearTimeout(saveTimer);
  Object.assign(selection, changes);
  onChange();
}

/** Returns the URL of the current selection with these changes. */
export function linkTo(changes) {
  const { atMs, story } = { ...selection, ...changes };
  const fragment = query({ at: atMs, story });
  return location.pathname + (fragment && `#${fragment}`);
}

/** Returns a query string of the fields that are not null. */
export function query(fields) {
  return String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== null)));
}

function fromUrl() {
  const fields = new URLSearchParams(OF_RAY ? "" : location.hash.slice(1));
  const at = fields.get("at") ?? "";
  return { atMs: /^\d{1,15}$/.test(at) ? Number(at) : null, story: fields.get("story") };
}
