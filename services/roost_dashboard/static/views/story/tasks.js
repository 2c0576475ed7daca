// Draws a story's tab of tasks: their counts by function, and those that failed, run or ended last.

import { el, Fragment } from "../../dom.js";
import { counted, elapsed, number, shortId } from "../../format.js";
import { byState, sum } from "../../lists.js";
import { Listing, Pages } from "../listing.js";
import {
  clipped, empty, errorLine, nodeLink, nodeTerms, stateBadge, table, taskLink,
} from "../parts.js";
import { Traceback } from "./chain.js";

const FUNCTIONS_PER_PAGE = 6;
const TASKS_PER_PAGE = 10;
const STATES = ["FAILED", "RUNNING", "WAITING", "FINISHED", "CANCELLED"];
const COUNTS = ["Failed", "Running", "Waiting", "Finished", "Cancelled"];
const PARTIAL = "These counts may be too low: records were cut for space, or lost with a node.";

export function tasksTab({ summary, tasks, omitted, partial }, nodes) {
  if (!summary.length && !tasks.length) return empty("No task is recorded for it.");
  const left = sum(Object.values(omitted), (count) => count);
  const failedLeft = omitted.FAILED ? `, of which ${number(omitted.FAILED)} failed` : "";
  return el(Fragment, null,
    partial && el("p.warning.stuck", null, PARTIAL),
    functions(summary),
    el(Listing, {
      head: { id: "tasks", title: "Tasks", summary: "Those that failed come first" },
      items: byState(tasks, STATES),
      termsOf: (task) => ({
        names: [task.name],
        text: [task.state, task.error, ...nodeTerms(nodes.get(task.node_id))],
        hidden: [task.id, String(task.pid)],
      }),
      noun: "tasks",
      hint: "Filter by name, state or error",
      size: TASKS_PER_PAGE,
      short: tasks.length <= TASKS_PER_PAGE,
      none: empty("No single task is kept."),
      show: (shown) => el("ul.card.tasks", null, shown.map((task) => row(task, nodes))),
    }),
    left > 0 && el("p.dim.footnote", null, `Not listed: ${counted(left, "task")}${failedLeft}.`),
  );
}

/** Returns the table of counts. It has no column for a state that no task is in. */
function functions(summary) {
  const states = COUNTS.filter((state) => summary.some((each) => each[state.toLowerCase()]));
  const row = (each) => {
    const count = (state) => {
      const value = each[state.toLowerCase()];
      const tone = value ? state === "Failed" && "failed" : "dim";
      return el("span", { class: tone }, number(value));
    };
    const times = [each.mean_s, each.max_s].map((s) => each.finished > 0 && elapsed(s));
    const cells = [clipped(each.name), ...states.map(count), ...times];
    return { key: `${each.job_id} ${each.kind} ${each.name}`, cells };
  };
  const show = (shown) =>
    el("div.counts", null, table(["Function", ...states, "Mean", "Longest"], shown.map(row)));
  return el(Pages, { items: summary, size: FUNCTIONS_PER_PAGE, noun: "functions", show });
}

function row(task, nodes) {
  const facts = [
    task.node_id && ["on ", nodeLink(task.node_id, nodes)],
    task.state === "RUNNING" && task.pid > 0 && `pid ${task.pid}`,
    task.attempts > 1 && counted(task.attempts, "attempt"),
    task.duration_s !== null && elapsed(task.duration_s),
  ];
  return el("li", { key: task.id },
    el("div.reason-head", null,
      stateBadge(task.state),
      el("h3", { title: task.id }, clipped(task.name || shortId(task.id))),
      facts.map((fact) => fact && el("span.dim", null, fact)),
      el("span.reason-facts", null,
        task.state === "RUNNING" && taskLink(task.id, "stack", "Stack"),
        task.attempts > 0 && taskLink(task.id, "logs", "Logs"),
      ),
    ),
    task.error && errorLine(task.error),
    task.traceback && el(Traceback, { text: task.traceback }),
  );
}
