// The page's entry point. It points the three feeds at what the viewer has selected, and draws the
// page again whenever an answer arrives or the selection changes.

import { draw, el } from "./dom.js";
import { Feed } from "./feed.js";
import { query, selection, watchSelection } from "./selection.js";
import { OF_RAY } from "./source.js";
import { withLookups } from "./status.js";
import { Page } from "./views/page.js";

const STATUS_POLLING = { everyMs: 1_000, overdueMs: 6_000 };
// The timeline is polled even in a replay, which is how an outage shows there.
const TIMELINE_POLLING = { everyMs: 2_000, overdueMs: 8_000, slowToStart: true };
const STORY_POLLING = { everyMs: 3_000, overdueMs: 30_000, slowToStart: true };

const feeds = {
  status: new Feed(update, withLookups),
  timeline: new Feed(update),
  story: new Feed(update),
};
let shownStory = null;

function update() {
  const { atMs, story, span } = selection;
  // The past does not change, so it is asked for only once.
  const ifLive = (polling) => (atMs === null ? polling : {});
  if (story !== shownStory) feeds.story.forget();
  shownStory = story;
  feeds.status.follow(route("status", { at: atMs }), ifLive(STATUS_POLLING));
  const timeline = route("timeline", { last: span.lastMs, since: span.fromMs, until: span.toMs });
  if (!OF_RAY) feeds.timeline.follow(timeline, TIMELINE_POLLING);
  const history = story === null ? null : route("history", { id: story, until: atMs });
  feeds.story.follow(history, ifLive(STORY_POLLING));
  draw(el(Page, feeds), document.getElementById("page"));
}

function route(name, fields) {
  return [`api/${name}`, query(fields)].filter(Boolean).join("?");
}

watchSelection(update);
update();
