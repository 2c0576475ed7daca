// Draws the header: the cluster's name, and the controls that choose which moment is shown.

import { Component, el } from "../dom.js";
import { clock, duration, localTime, momentOf, zoneName } from "../format.js";
import { adjust, go, selection, toMoment } from "../selection.js";
import { OF_RAY } from "../source.js";
import { pick, rangeOf, WAITING_LINES } from "../timeline.js";

const STEPS = 100;
const KEY_STEPS = {
  ArrowLeft: -1,
  ArrowDown: -1,
  PageDown: -10,
  ArrowRight: 1,
  ArrowUp: 1,
  PageUp: 10,
  Home: -Infinity,
  End: Infinity,
};
const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

export function Header({ status, timeline }) {
  const range = timeline.data && rangeOf(timeline.data);
  const { atMs, span } = selection;
  const isLive = atMs === null && !span.toMs;
  const onClick = () => go(toMoment(null));
  return el("header", null,
    el("h1", null,
      el("img", { src: "static/icon.svg", alt: "Roost", width: 24, height: 24 }),
      el("span", null, status.data?.cluster_name ?? "Roost"),
    ),
    modeBadge(status, timeline, range),
    range && el(Slider, { range, timeline: timeline.data }),
    range && el(TimeField, { atMs, range }),
    !OF_RAY && el("button.primary", { "aria-disabled": isLive, onClick }, "Back to live"),
  );
}

/** Returns the badge that says whether the page is live. */
function modeBadge(status, timeline, range) {
  let [tone, words] = ["good", "Live"];
  if (selection.atMs !== null) {
    const agoS = range && !timeline.failure ? (range.nowMs - selection.atMs) / 1000 : -1;
    [tone, words] = ["replay", agoS < 0 ? "Replay" : `Replay, ${duration(agoS)} ago`];
  } else if (status.failure) [tone, words] = ["never", "Not live"];
  else if (status.loading) [tone, words] = ["", "Connecting"];
  else if (timeline.failure) [tone, words] = ["stuck", "Charts not live"];
  return el("span.mode", { class: tone }, words);
}

/** The slider. A whole drag, or a key that is held, is one entry in the browser's history. */
class Slider extends Component {
  /** Selects a moment in the range. Its end is the live view, unless the charts are zoomed. */
  moveTo(timeMs, continues) {
    const { startMs, endMs, nowMs } = this.props.range;
    const atMs = Math.round(Math.min(Math.max(timeMs, startMs), endMs));
    const changes = atMs >= nowMs || timeMs === Infinity ? toMoment(null) : { atMs };
    if (changes.atMs === selection.atMs) return;
    (continues && this.moved ? adjust : go)(changes);
    this.moved = true;
  }

  onKeyDown(event) {
    if (!Object.hasOwn(KEY_STEPS, event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const { startMs, endMs } = this.props.range;
    const stepMs = event.shiftKey ? 1000 : Math.max((endMs - startMs) / STEPS, 1000);
    this.moveTo((selection.atMs ?? endMs) + KEY_STEPS[event.key] * stepMs, event.repeat);
  }

  /** Ends a drag on the wait that the track shows there, which may be far shorter than a pixel. */
  onDrop() {
    if (this.moved && selection.atMs !== null) {
      const { timeline } = this.props;
      const picked = pick(timeline, WAITING_LINES, selection.atMs, this.base.clientWidth);
      if (picked.standsOut) this.moveTo(picked.atMs, true);
    }
    this.moved = false;
  }

  render({ range, timeline }) {
    const { startMs, endMs } = range;
    return el("input.slider", {
      type: "range",
      min: 0,
      max: endMs - startMs,
      value: (selection.atMs ?? endMs) - startMs,
      style: { "--track": track(timeline, range) },
      title: "Drag to replay. The colours show when work waited.",
      "aria-label": "Time",
      "aria-valuetext": selection.atMs === null ? "Live" : clock(selection.atMs),
      onPointerDown: () => (this.moved = false),
      onInput: (event) => this.moveTo(startMs + event.target.valueAsNumber, true),
      onPointerUp: () => this.onDrop(),
      onKeyDown: (event) => this.onKeyDown(event),
    });
  }
}

/**
 * Returns the slider's background: a gradient with the colour of the worst outlook at each moment.
 * It is as long as the way of the thumb's centre.
 */
function track({ points }, { startMs, endMs }) {
  const stops = ["var(--rail) 0%"];
  let before = "rail";
  for (const point of points) {
    const worst = WAITING_LINES.find((line) => line.read(point))?.outlook ?? "rail";
    const share = (point.time_ms - startMs) / Math.max(endMs - startMs, 1);
    const place = `calc(var(--thumb) / 2 + (100% - var(--thumb)) * ${share})`;
    if (worst !== before) stops.push(`var(--${before}) ${place}`, `var(--${worst}) ${place}`);
    before = worst;
  }
  return `linear-gradient(to right, ${stops}, var(--${before}) 100%)`;
}

/**
 * A field to type a time in, and its zone. It shows the selected moment, except while it has the
 * focus or a time that it has refused.
 */
class TimeField extends Component {
  state = { problem: "" };

  componentDidUpdate({ atMs }) {
    if (atMs !== this.props.atMs && this.state.problem) this.reset();
  }

  reset() {
    this.typed = false;
    this.shownMs = undefined;
    this.setState({ problem: "" });
  }

  commit({ value }) {
    if (!this.typed) return;
    const { atMs, range } = this.props;
    const timeMs = momentOf(value, atMs ?? range.nowMs);
    const problem = problemWith(value, timeMs, range);
    this.typed = Boolean(problem);
    this.setState({ problem });
    if (!problem) go(toMoment(Math.max(timeMs, range.keptSinceMs)));
  }

  render({ atMs, range }, { problem }) {
    const timeMs = atMs ?? range.nowMs;
    const field = this.base?.querySelector("input");
    const isBeingEdited = this.typed || (field === document.activeElement && atMs === this.shownMs);
    this.shownMs = atMs;
    const onKeyDown = ({ key, target }) => {
      if (key === "Enter") this.commit(target);
      if (key === "Escape") this.reset();
    };
    return el("div.time", null,
      el("input", {
        type: "datetime-local",
        step: 1,
        value: isBeingEdited ? field.value : localTime(timeMs),
        "aria-label": `Go to a time in ${ZONE}`,
        "aria-invalid": Boolean(problem),
        onInput: () => (this.typed = true),
        onKeyDown,
        onBlur: ({ target }) => this.commit(target),
      }),
      el("span.dim.zone", { title: `Times are in ${ZONE}` }, zoneName(timeMs)),
      problem && el("p.card.problem.never", { role: "alert" },
        problem,
        el("button", { onClick: () => this.reset() }, "Dismiss"),
      ),
    );
  }
}

/** Returns why a typed time cannot be shown, or "" if it can. */
function problemWith(value, timeMs, { keptSinceMs, nowMs }) {
  if (Number.isNaN(timeMs)) return "That time is incomplete.";
  const kept = `It is kept from ${localTime(keptSinceMs).replace("T", " ")} until now.`;
  // The field has no milliseconds, so the second in which the history starts counts as kept.
  if (timeMs <= keptSinceMs - 1000) return `That is before the history starts. ${kept}`;
  if (timeMs > nowMs) return `That is after the history ends. ${kept}`;
  return localTime(timeMs).startsWith(value) ? "" : `The clocks in ${ZONE} skipped that time.`;
}
