// Asks the questions that the reader's place calls for, and draws the answers.

import { draw, el } from "./dom.js";
import { Feed } from "./feed.js";
import { place, query, watchPlace } from "./place.js";
import { Page } from "./views/page.js";

const STATUS_PACE = { everyMs: 1_000, overdueMs: 6_000 };
const TIMELINE_PACE = { everyMs: 2_000 };
const STORY_PACE = { everyMs: 3_000 };
// A span's start moves on in this many steps, so that its question seldom changes.
const STEPS_PER_SPAN = 60;

const feeds = { status: new Feed(update), timeline: new Feed(update), story: new Feed(update) };
let toldStory = null;

function update() {
  const { atMs, story } = place;
  // The past does not change.
  const ifLive = (pace) => (atMs === null ? pace : {});
  if (story !== toldStory) feeds.story.forget();
  toldStory = story;
  feeds.status.follow(route("status", { at: atMs }), ifLive(STATUS_PACE));
  feeds.timeline.follow(route("timeline", { since: spanStartMs() }), TIMELINE_PACE);
  const history = story === null ? null : route("history", { id: story, until: atMs });
  feeds.story.follow(history, ifLive(STORY_PACE));
  draw(el(Page, feeds), document.getElementById("page"));
}

function route(name, fields) {
  return [`api/${name}`, query(fields)].filter(Boolean).join("?");
}

function spanStartMs() {
  const nowMs = feeds.timeline.data?.now_ms;
  if (place.spanMs === null || !nowMs) return null;
  return nowMs - (nowMs % (place.spanMs / STEPS_PER_SPAN)) - place.spanMs;
}

watchPlace(update);
update();
