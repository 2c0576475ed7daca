// Keeps what the viewer has selected. The URL's fragment has all of it, so that a link shows others
// the same, and each change is an entry in the browser's history.

import { OF_RAY } from "./source.js";

// A gesture's later steps reach the URL after this delay, as browsers refuse to change it at every
// step of a slider.
const SAVE_AFTER_MS = 150;
const TABS = ["tasks", "logs", "workers", "stack"];
const COST_BY = ["queue", "type"];

/**
 * `atMs` is null when live. `story` is an id, "" for the cluster's, and null when closed. `tab` is
 * one of its TABS, or null for the first, and `task` narrows that tab to one task. `span` is what
 * the charts cover: `{lastMs}`, `{fromMs, toMs}`, or `{}` for all that is kept. `resource` is the
 * one that they show, or null for the usual one. `costBy` is what the rows of the cost are, or null
 * for jobs.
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

/** Returns the changes that open a story on a tab, or for null close it. */
export const toStory = (story, tab = null) => ({ story, tab, task: null });

/** Returns the URL of the current selection with these changes. */
export function linkTo(changes) {
  const { atMs, story, tab, task, span, resource, costBy } = { ...selection, ...changes };
  const charts = { span: span.lastMs, from: span.fromMs, to: span.toMs, resource };
  const fragment = query({ at: atMs, story, tab, task, ...charts, cost: costBy });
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
  const [story, task, resource] = ["story", "task", "resource"].map((name) => fields.get(name));
  const tab = story && TABS.includes(fields.get("tab")) ? fields.get("tab") : null;
  const costBy = COST_BY.includes(fields.get("cost")) ? fields.get("cost") : null;
  return { atMs: ms("at"), story, tab, task: tab && task, span, resource, costBy };
}
