// Draws the header: the cluster's name, and the controls that choose which moment is shown.

import { Component, el } from "../dom.js";
import { clock, duration, localTime } from "../format.js";
import { OUTLOOKS } from "../outlooks.js";
import { go, selection } from "../selection.js";
import { OF_RAY } from "../source.js";

const STEPS = 100;
const KEY_STEPS = {
  ArrowLeft: -1,
  ArrowDown: -1,
  PageDown: -10,
  ArrowRight: 1,
  ArrowUp: 1,
  PageUp: 10,
};

export function Header({ status, timeline }) {
  const range = timeline.data && rangeOf(timeline.data);
  const { atMs } = selection;
  return el("header", null,
    el("h1", null,
      el("img", { src: "static/icon.svg", alt: "Roost", width: 24, height: 24 }),
      el("span", null, status.data?.cluster_name ?? "Roost"),
    ),
    modeBadge(status, range),
    range && slider(range, timeline.data),
    range && el(TimeField, { timeMs: atMs ?? range.endMs, range }),
    !OF_RAY &&
      el("button.primary", { "aria-disabled": atMs === null, onClick: live }, "Back to live"),
  );
}

const live = () => go({ atMs: null });

function rangeOf({ points, kept_since_ms: keptSinceMs, now_ms: endMs }) {
  const startMs = Math.max(points[0]?.time_ms ?? 0, keptSinceMs);
  return { keptSinceMs, startMs, endMs };
}

/** Selects a moment. The end of the range, or anything later, selects the live view. */
function moveTo(timeMs, { keptSinceMs, endMs }) {
  go({ atMs: timeMs >= endMs ? null : Math.max(Math.round(timeMs), keptSinceMs) });
}

/** Returns the badge that says whether the page is live. */
function modeBadge({ failure, loading }, range) {
  let [tone, words] = ["good", "Live"];
  if (selection.atMs !== null) {
    const agoS = range ? (range.endMs - selection.atMs) / 1000 : -1;
    [tone, words] = ["replay", agoS < 0 ? "Replay" : `Replay, ${duration(agoS)} ago`];
  } else if (failure) [tone, words] = ["never", "Not live"];
  else if (loading) [tone, words] = ["", "Connecting"];
  return el("span.mode", { class: tone }, words);
}

function slider(range, timeline) {
  const { startMs, endMs } = range;
  const onKeyDown = (event) => {
    if (!Object.hasOwn(KEY_STEPS, event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const stepMs = event.shiftKey ? 1000 : Math.max((endMs - startMs) / STEPS, 1000);
    moveTo((selection.atMs ?? endMs) + KEY_STEPS[event.key] * stepMs, range);
  };
  return el("input.slider", {
    type: "range",
    min: 0,
    max: endMs - startMs,
    value: (selection.atMs ?? endMs) - startMs,
    style: { "--track": track(timeline, range) },
    title: "Drag to replay. The colours show when work waited.",
    "aria-label": "Time",
    "aria-valuetext": selection.atMs === null ? "Live" : clock(selection.atMs),
    onInput: (event) => moveTo(startMs + event.target.valueAsNumber, range),
    onKeyDown,
  });
}

/**
 * Returns the slider's background: a gradient with the colour of the worst outlook at each moment.
 */
function track({ points }, { startMs, endMs }) {
  const stops = ["var(--rail) 0%"];
  let before = "rail";
  for (const point of points) {
    const worst = [...OUTLOOKS.keys()].find((outlook) => point.waiting[outlook]) ?? "rail";
    const percent = (100 * (point.time_ms - startMs)) / Math.max(endMs - startMs, 1);
    if (worst !== before) stops.push(`var(--${before}) ${percent}%`, `var(--${worst}) ${percent}%`);
    before = worst;
  }
  return `linear-gradient(to right, ${stops}, var(--${before}) 100%)`;
}

/** A field to type a time in. It shows the selected moment, except while it has the focus. */
class TimeField extends Component {
  shouldComponentUpdate() {
    return document.activeElement !== this.base;
  }

  render({ timeMs }) {
    const commit = ({ target }) => {
      const typedMs = new Date(target.value).getTime();
      if (this.typed && typedMs) moveTo(typedMs, this.props.range);
      this.typed = false;
    };
    return el("input.time", {
      type: "datetime-local",
      step: 1,
      value: localTime(timeMs),
      "aria-label": "Go to a time",
      onInput: () => (this.typed = true),
      onKeyDown: (event) => event.key === "Enter" && commit(event),
      onBlur: commit,
    });
  }
}
