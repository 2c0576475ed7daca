// The page's entry point. It points the feeds at what the viewer has selected, and draws the page
// again whenever an answer arrives or the selection changes.

import { draw, el } from "./dom.js";
import { Feed } from "./feed.js";
import { withChunks } from "./log_lines.js";
import { query, selection, watchSelection } from "./selection.js";
import { OF_RAY } from "./source.js";
import { withLookups } from "./status.js";
import { Page } from "./views/page.js";
import { mayHaveFailed } from "./views/story/subject.js";

const STATUS_POLLING = { everyMs: 1_000, overdueMs: 6_000 };
// The timeline is polled even in a replay, which is how an outage shows there.
const TIMELINE_POLLING = { everyMs: 2_000, overdueMs: 8_000, slowToStart: true };
const COST_POLLING = { everyMs: 10_000 };
const STORY_POLLING = { everyMs: 3_000, overdueMs: 30_000, slowToStart: true };
const TASKS_POLLING = { everyMs: 3_000, overdueMs: 10_000 };
const ALL_TASKS_POLLING = { everyMs: 5_000, overdueMs: 10_000 };
const LOGS_POLLING = { everyMs: 1_000, overdueMs: 10_000, paged: true };
// Taking a stack may pause the process, so it is done only when the viewer asks.
const STACKS_POLLING = { noRetry: true };
const LOG_TAIL_LINES = 500;
const COST_ROWS = 200;

const feeds = {
  status: new Feed(update, withLookups),
  timeline: new Feed(update),
  cost: new Feed(update),
  failedTasks: new Feed(update),
  history: new Feed(update),
  why: new Feed(update),
  tasks: new Feed(update),
  logs: new Feed(update, (page, before) => withChunks(before, page, LOG_TAIL_LINES)),
  stacks: new Feed(update),
};
let shownSubject = null;

function update() {
  const { atMs, span, costBy } = selection;
  feeds.status.follow(route("status", { at: atMs }), ifLive(STATUS_POLLING));
  if (!OF_RAY) {
    const during = { last: span.lastMs, since: span.fromMs, until: span.toMs };
    feeds.timeline.follow(route("timeline", during), TIMELINE_POLLING);
    feeds.cost.follow(route("cost", { ...during, by: costBy, limit: COST_ROWS }), COST_POLLING);
    const failedTasks = atMs === null ? route("tasks", { state: "FAILED" }) : null;
    feeds.failedTasks.follow(failedTasks, ALL_TASKS_POLLING);
    followStory();
  }
  draw(el(Page, feeds), document.getElementById("page"));
}

/** Asks for what the open tab of the story shows, and for nothing else. */
function followStory() {
  const { atMs, story, tab, task } = selection;
  const { history, why, tasks, logs, stacks } = feeds;
  const subject = JSON.stringify([story, tab, task]);
  if (subject !== shownSubject) [history, why, tasks, logs, stacks].forEach((f) => f.follow(null));
  shownSubject = subject;
  const on = (tabs, ...asked) => (story !== null && tabs.includes(tab) ? route(...asked) : null);
  history.follow(on([null], "history", { id: story, until: atMs }), ifLive(STORY_POLLING));
  const failed = story && feeds.status.data && mayHaveFailed(story, feeds.status.data);
  why.follow(failed ? on([null], "why", { id: story, at: atMs }) : null, ifLive(STORY_POLLING));
  tasks.follow(on(["tasks"], "tasks", { id: task ?? story }), TASKS_POLLING);
  const lines = { id: task ?? story, tail: LOG_TAIL_LINES, workers: tab === "workers" ? 1 : null };
  logs.follow(on(["logs", "workers"], "logs", lines), LOGS_POLLING);
  stacks.follow(on(["stack"], "stacks", { id: task ?? story }), STACKS_POLLING);
}

/** Returns how to poll a route that can show the past, which does not change. */
function ifLive(polling) {
  return selection.atMs === null ? polling : {};
}

function route(name, fields) {
  return [`api/${name}`, query(fields)].filter(Boolean).join("?");
}

watchSelection(update);
update();
