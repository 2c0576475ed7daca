// The page's entry point. It points the three feeds at what the viewer has selected, and draws the
// page again whenever an answer arrives or the selection changes.

import { draw, el } from "./dom.js";
import { Feed } from "./feed.js";
import { query, selection, watchSelection } from "./selection.js";
import { OF_RAY } from "./source.js";
import { Page } from "./views/page.js";

const STATUS_POLLING = { everyMs: 1_000, overdueMs: 6_000 };
const TIMELINE_POLLING = { everyMs: 2_000 };
const STORY_POLLING = { everyMs: 3_000 };
// The start of the charts' span moves on in this many steps, so that the timeline's URL seldom
// changes.
const STEPS_PER_SPAN = 60;

const feeds = { status: new Feed(update), timeline: new Feed(update), story: new Feed(update) };
let shownStory = null;

function update() {
  const { atMs, story } = selection;
  // The past does not change, so it is asked for only once.
  const ifLive = (polling) => (atMs === null ? polling : {});
  if (story !== shownStory) feeds.story.forget();
  shownStory = story;
  feeds.status.follow(route("status", { at: atMs }), ifLive(STATUS_POLLING));
  if (!OF_RAY) feeds.timeline.follow(route("timeline", { since: spanStartMs() }), TIMELINE_POLLING);
  const history = story === null ? null : route("history", { id: story, until: atMs });
  feeds.story.follow(history, ifLive(STORY_POLLING));
  draw(el(Page, feeds), document.getElementById("page"));
}

function route(name, fields) {
  return [`api/${name}`, query(fields)].filter(Boolean).join("?");
}

function spanStartMs() {
  const nowMs = feeds.timeline.data?.now_ms;
  if (selection.spanMs === null || !nowMs) return null;
  return nowMs - (nowMs % (selection.spanMs / STEPS_PER_SPAN)) - selection.spanMs;
}

watchSelection(update);
update();
