// Draws the section at the top that counts recent failures, and lists them with the latest first.

import { el } from "../dom.js";
import { ago, counted, listed, number } from "../format.js";
import { groupBy, sum } from "../lists.js";
import { isActor, isRecent } from "../status.js";
import { Pages } from "./listing.js";
import { actorName, errorLine, section, storyLink, tabLink } from "./parts.js";

const FAILURES_PER_PAGE = 3;

/** Returns how many jobs and actors have failed lately, as in "2 jobs and 1 actor", or "". */
export function failedWork({ failed_jobs: jobs, failed_actors: actors }) {
  return listed([jobs && counted(jobs, "job"), actors && counted(actors, "actor")].filter(Boolean));
}

/** `failedTasks` is the answer about all jobs' failed tasks, and is null in a replay. */
export function Failures({ status, failedTasks }) {
  const functions = failingFunctions(status, failedTasks);
  const work = failedWork(status);
  const tasks = functions.length > 0 && counted(sum(functions, (each) => each.failed), "task");
  if (!work && !tasks) return null;
  const summary = work
    ? ["in the last 24 hours", tasks && ` · ${tasks} failed too`]
    : "in jobs that run or have lately ended";
  // A job that has failed stands for its tasks.
  const others = functions.filter(({ job }) => !job.failed);
  const items = [...endings(status), ...others.map(ofTasks)];
  const show = (shown) => el("ul.card.failures", null, shown.map(row));
  return section({ id: "failures", title: `${work || tasks} failed`, summary },
    items.length > 0 && el(Pages, { items, size: FAILURES_PER_PAGE, noun: "failures", show }),
  );
}

/** Returns the summaries of the functions that have failed in recent jobs, each with an example. */
function failingFunctions(status, answer) {
  const keyOf = (each) => `${each.job_id} ${each.name}`;
  const examples = groupBy(answer?.tasks ?? [], keyOf);
  return (answer?.summary ?? [])
    .filter((each) => each.failed > 0 && each.kind !== "constructor")
    .map((each) => ({
      ...each,
      job: status.byId.jobs.get(each.job_id) ?? status.byId.actors.get(each.job_id),
      example: examples.get(keyOf(each))?.[0],
    }))
    .filter(({ job }) => job && (job.ended_ms === null || isRecent(job, status)))
    .sort((a, b) => b.failed - a.failed);
}

/** Returns one entry for each way in which jobs or actors of one name have failed. */
function endings(status) {
  const failed = [...status.jobs, ...status.actors]
    .filter((item) => item.failed && isRecent(item, status))
    .sort((a, b) => b.ended_ms - a.ended_ms);
  const alike = groupBy(failed, (item) => `${item.class_name ?? item.name}\0${item.error}`);
  return [...alike.values()].map(([latest, ...earlier]) => ({
    key: latest.id,
    id: latest.id,
    who: [
      isActor(latest) ? "actor " : "job ",
      storyLink(latest.id, isActor(latest) ? actorName(latest) : latest.name),
    ],
    note: earlier.length > 0 && `and ${number(earlier.length)} more like it`,
    when: ago(latest.ended_ms, status.time_ms),
    error: latest.error,
    tone: "never",
  }));
}

function ofTasks({ job, name, kind, failed, example }) {
  return {
    key: `${job.id} ${kind} ${name}`,
    id: job.id,
    who: [`${counted(failed, kind)} `, tabLink(job.id, "tasks", name)],
    note: [isActor(job) ? "of actor " : "of job ", storyLink(job.id, job.name)],
    error: example?.error,
    tone: "stuck",
  };
}

function row({ key, id, who, note, when, error, tone }) {
  return el("li", { key, class: tone },
    el("div.reason-head", null,
      el("span.badge", null, "Failed"),
      el("h3", null, who),
      note && el("span.dim", null, note),
      el("span.reason-facts", null,
        when && el("span.dim", null, when),
        tabLink(id, "tasks", "Tasks"),
        tabLink(id, "logs", "Logs"),
      ),
    ),
    error && errorLine(error),
  );
}
