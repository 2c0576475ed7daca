// Where the reader is: a moment, and an open story. The URL's fragment holds both, to be shared.

// Browsers refuse to change the URL as often as a dragged slider would.
const SAVE_AFTER_MS = 150;

/** `atMs` is null when live. `story` is an id, "" for the cluster's, and null when closed. */
export const place = { ...fromUrl(), spanMs: null };

let onMove = () => {};
let saving = null;

export function watchPlace(listener) {
  onMove = listener;
  window.addEventListener("hashchange", () => move(fromUrl()));
}

/** The browser's Back button undoes a change of story, which on a phone covers the page. */
export function go(changes) {
  const { story } = place;
  move(changes);
  if (place.story !== story) history.pushState(null, "", linkTo({}));
  else saving = setTimeout(() => history.replaceState(null, "", linkTo({})), SAVE_AFTER_MS);
}

function move(changes) {
  clearTimeout(saving);
  Object.assign(place, changes);
  onMove();
}

export function linkTo(changes) {
  const { atMs, story } = { ...place, ...changes };
  const fragment = query({ at: atMs, story });
  return location.pathname + (fragment && `#${fragment}`);
}

/** Leaves out what is null. */
export function query(fields) {
  return String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== null)));
}

function fromUrl() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const at = fields.get("at") ?? "";
  return { atMs: /^\d{1,15}$/.test(at) ? Number(at) : null, story: fields.get("story") };
}
