// Draws the notices at the top of the page: that a request failed, or that the cluster needs
// attention.

import { el } from "../dom.js";
import { REFUSED, SIGNED_OUT, UNREACHABLE } from "../feed.js";
import { clock, counted, number, zoneName } from "../format.js";
import { OF_RAY } from "../source.js";
import { withCode } from "./parts.js";

const LINK_COMMAND = `roost dashboard --link${OF_RAY ? " --ray ADDRESS" : ""}`;
const SIGN_IN_ADVICE = `To sign in, open the link that \`${LINK_COMMAND}\` prints.`;

const zoned = (timeMs) => `${clock(timeMs)} ${zoneName(timeMs)}`;

/** Returns the banner for a feed that has failed, or null. A replay's status is never stale. */
export function outageNotice(status, timeline, past) {
  const failure = status.failure ?? timeline.failure;
  if (!failure) return null;
  const { kind, message } = failure;
  let [headline, advice] = {
    [SIGNED_OUT]: ["You are signed out.", SIGN_IN_ADVICE],
    [UNREACHABLE]: ["The cluster cannot be reached.", `${sentence(message)} Trying again.`],
    [REFUSED]: ["This cannot be shown.", sentence(message)],
  }[kind];
  let stale = status.data && `What you see is stale, from ${zoned(status.data.time_ms)}.`;
  if (!status.failure) {
    stale = timeline.data && `The charts are stale, from ${zoned(timeline.data.now_ms)}.`;
    const clusterAnswers = kind === REFUSED || (kind === UNREACHABLE && !past);
    if (clusterAnswers) headline = "The history cannot be read.";
  }
  return el("p.failure", null,
    el("strong", null, headline),
    stale && el("span", null, stale),
    el("span", null, withCode(advice)),
  );
}

/** Returns the message with a capital letter and a full stop. */
export function sentence(message) {
  return message.charAt(0).toUpperCase() + message.slice(1) + (message.endsWith(".") ? "" : ".");
}

/** Returns what needs attention. `tasksFailure` is set if the failed tasks cannot be read. */
export function warnings(status, tasksFailure) {
  const roles = status.services.map((service) => service.role);
  const omitted = Object.entries(status.omitted).map(([list, count]) => `${number(count)} ${list}`);
  const lines = [
    // A past status lists no services at all, which must not look like a missing autoscaler.
    roles.length && status.max_workers && !roles.includes("autoscaler") &&
      "No autoscaler answers, so no node will be launched or removed.",
    ...(OF_RAY ? status.ray.warnings.map(sentence) : []),
    status.store_full && sentence(status.store_full),
    tasksFailure && `Failed tasks cannot be counted now. ${sentence(tasksFailure.message)}`,
    omitted.length && `The cluster is too large to show whole. Left out: ${omitted.join(", ")}.`,
    status.malformed_reports &&
      `The GCS has set aside ${counted(status.malformed_reports, "malformed report")}.`,
  ];
  return el("div", null, lines.filter(Boolean).map((line) => el("p.warning.stuck", null, line)));
}
