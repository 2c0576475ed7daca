// Reads a timeline for the charts and the slider: the time that it covers, and what a pointer on it
// means. A point holds the peaks of a step, which on a history of days is an hour long.

import { amountIn } from "./format.js";
import { OUTLOOKS } from "./outlooks.js";

// How far from a narrow peak a pointer may be, and still pick it.
const REACH_PX = 5;

/** A line's `key` is its name in a point's `peak_ms`, and `read` gives its value in a point. */
export const WAITING_LINES = [...OUTLOOKS.keys()].map((outlook) => ({
  outlook,
  key: `waiting.${outlook}`,
  read: (point) => amountIn(point.waiting, outlook),
}));

/** Returns the time that the points cover, and the limits of the whole history. */
export function rangeOf({ points, step_ms: stepMs, kept_since_ms: keptSinceMs, now_ms: nowMs }) {
  const startMs = Math.max(points[0]?.time_ms ?? 0, keptSinceMs);
  const endMs = Math.min(points.length ? points.at(-1).time_ms + stepMs : nowMs, nowMs);
  return { startMs, endMs, keptSinceMs, nowMs };
}

/**
 * Returns the step that a pointer at `timeMs` picks, where `lines` are drawn `widthPx` wide.
 * That is the one within reach which stands out most, or else the one under the pointer. The result
 * has its `index`, whether it `standsOut`, and the moment `atMs` at which it peaked.
 */
export function pick(timeline, lines, timeMs, widthPx) {
  const { points, step_ms: stepMs } = timeline;
  const { startMs, endMs } = rangeOf(timeline);
  const inRange = (index) => Math.min(Math.max(index, 0), points.length - 1);
  const under = inRange(Math.floor((timeMs - points[0].time_ms) / stepMs));
  const reach = Math.round((REACH_PX * (endMs - startMs)) / widthPx / stepMs);
  const around = points.slice(inRange(under - reach - 1), inRange(under + reach + 1) + 1);
  const nearestFirst = [...Array(reach + 1).keys()].flatMap((n) => [under - n, under + n]);
  let best = { index: under, rise: 0 };
  for (const line of lines) {
    const least = Math.min(...around.map(line.read));
    for (const index of nearestFirst.map(inRange)) {
      const rise = line.read(points[index]) - least;
      if (rise > best.rise) best = { index, rise, line };
    }
  }
  const { time_ms: stepStartMs, peak_ms: peakMs } = points[best.index];
  const peaked = best.line ?? lines.find((line) => peakMs[line.key]);
  const atMs = Math.max(peakMs[peaked?.key] ?? stepStartMs, startMs);
  return { index: best.index, standsOut: best.rise > 0, atMs };
}
