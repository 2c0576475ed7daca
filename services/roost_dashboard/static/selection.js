// Keeps what the viewer has selected. The URL's fragment has all of it, so that a link shows others
// the same, and each change is an entry in the browser's history.

import { OF_RAY } from "./source.js";

// A gesture's later steps reach the URL after this delay, as browsers refuse to change it at every
// step of a slider.
const SAVE_AFTER_MS = 150;

/**
 * `atMs` is null when live. `story` is an id, "" for the cluster's, and null when closed. `span` is
 * what the charts cover: `{lastMs}`, `{fromMs, toMs}`, or `{}` for all that is kept. `resource` is
 * the one that they show, or null for the usual one.
 */
export const selection = fromUrl();

let onChange = () => {};
let saveTimer = null;

export function watchSelection(listener) {
  onChange = listener;
  window.addEventListener("hashchange", () => apply(fromUrl()));
}

/** Changes the selection, as a new entry in the browser's history. */
export function go(changes) {
  const before = linkTo({});
  if (saveTimer !== null) save();
  apply(changes);
  if (linkTo({}) !== before) history.pushState(null, "", linkTo({}));
}

/** Changes the selection within the current entry, as a drag does after its first step. */
export function adjust(changes) {
  apply(changes);
  saveTimer = setTimeout(save, SAVE_AFTER_MS);
}

function save() {
  cancelSave();
  history.replaceState(null, "", linkTo({}));
}

function cancelSave() {
  clearTimeout(saveTimer);
  saveTimer = null;
}

function apply(changes) {
  cancelSave();
  Object.assign(selection, changes);
  onChange();
}

/** Returns the changes that show a moment, or for null the present, and end a zoom off it. */
export function toMoment(atMs) {
  const { fromMs, toMs } = selection.span;
  const outside = toMs && (atMs === null || atMs < fromMs || atMs > toMs);
  return outside ? { atMs, span: {} } : { atMs };
}

/** Returns the URL of the current selection with these changes. */
export function linkTo(changes) {
  const { atMs: at, story, span: { lastMs, fromMs, toMs }, resource } = { ...selection, ...changes };
  const fragment = query({ at, story, span: lastMs, from: fromMs, to: toMs, resource });
  return location.pathname + (fragment && `#${fragment}`);
}

/** Returns a query string of the fields that have a value. */
export function query(fields) {
  const given = Object.entries(fields).filter(([, value]) => value !== null && value !== undefined);
  return String(new URLSearchParams(given));
}

function fromUrl() {
  const fields = new URLSearchParams(OF_RAY ? "" : location.hash.slice(1));
  const ms = (name) => (/^\d{1,15}$/.test(fields.get(name)) ? Number(fields.get(name)) : null);
  let span = ms("span") ? { lastMs: ms("span") } : {};
  if (ms("from") !== null && ms("from") < ms("to")) span = { fromMs: ms("from"), toMs: ms("to") };
  return { atMs: ms("at"), story: fields.get("story"), span, resource: fields.get("resource") };
}
