// Draws one chart of the timeline with uPlot. A click on it selects a moment, and a drag zooms in.

import { Component, el } from "../dom.js";
import { clock, localTime, period } from "../format.js";
import { go, selection } from "../selection.js";
import { pick, rangeOf } from "../timeline.js";
import uPlot from "../vendor/uplot/uPlot.esm.js";

const HEIGHT_PX = 150;
// A shorter drag is a click with an unsteady hand.
const MIN_DRAG_PX = 6;
const MIN_SPAN_MS = 5_000;
const FONT = "11px Inter, system-ui, sans-serif";
const WHOLE_STEPS = [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));
const BYTE_STEPS = [...Array(60).keys()].map((power) => 2 ** power);
const DARK = matchMedia("(prefers-color-scheme: dark)");

/** Returns a function that reads a CSS colour, so that each drawing uses the theme of its time. */
const colour = (name, alpha = "") => () =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim() + alpha;

/** Selects the span of `lengthMs` around a moment, moved if need be to lie in the history. */
export function zoom(middleMs, lengthMs, { keptSinceMs, nowMs }) {
  const spanMs = Math.round(Math.max(lengthMs, MIN_SPAN_MS));
  const fromMs = Math.max(Math.min(Math.round(middleMs - spanMs / 2), nowMs - spanMs), keptSinceMs);
  let span = { fromMs, toMs: fromMs + spanMs };
  if (span.toMs >= nowMs) span = fromMs > keptSinceMs ? { lastMs: spanMs } : {};
  go({ span });
}

/**
 * A chart. Its `spec` has a `format` for values, and `lines` as in timeline.js. A line that has
 * `exact` can read its value at one moment from a status.
 */
export class Plot extends Component {
  redraw = () => this.plot.redraw(false, true);

  componentDidMount() {
    this.plot = new uPlot(this.options(), this.data(), this.base);
    this.plot.over.addEventListener("mousedown", () => (this.dragged = false));
    this.plot.over.addEventListener("click", (event) => this.dragged || this.goTo(event));
    this.resizes = new ResizeObserver(() => this.plot.setSize(this.size()));
    this.resizes.observe(this.base);
    DARK.addEventListener("change", this.redraw);
  }

  componentDidUpdate(before) {
    const changed = (name) => before[name] !== this.props[name];
    if (["timeline", "status", "atMs"].some(changed)) this.plot.setData(this.data());
  }

  componentWillUnmount() {
    DARK.removeEventListener("change", this.redraw);
    this.resizes.disconnect();
    this.plot.destroy();
  }

  render({ title }) {
    return el("div.plot", { role: "group", "aria-label": `${title} over time` });
  }

  size() {
    return { width: this.base.clientWidth, height: HEIGHT_PX };
  }

  /** Returns uPlot's columns. The last point is repeated, so that its step is drawn to its end. */
  data() {
    const { points } = this.props.timeline;
    const { startMs, endMs } = rangeOf(this.props.timeline);
    const last = points.at(-1);
    const all = last?.time_ms < endMs ? [...points, { ...last, time_ms: endMs }] : points;
    const times = all.map((point) => Math.max(point.time_ms, startMs));
    return [times, ...this.props.spec.lines.map((line) => all.map(line.read))];
  }

  /** Returns the step that a pointer at `timeMs` picks, among the lines that are not hidden. */
  pick(plot, timeMs) {
    const lines = this.props.spec.lines.filter((line, index) => plot.series[index + 1].show);
    return pick(this.props.timeline, lines, timeMs, plot.bbox.width / uPlot.pxRatio);
  }

  goTo({ clientX }) {
    const timeMs = this.plot.posToVal(clientX - this.plot.over.getBoundingClientRect().left, "x");
    if (timeMs) go({ atMs: this.pick(this.plot, timeMs).atMs });
  }

  zoomToDrag(plot) {
    const { left, width } = plot.select;
    const [fromMs, toMs] = [left, left + width].map((x) => plot.posToVal(x, "x"));
    this.dragged = true;
    plot.setSelect({ width: 0, height: 0 }, false);
    zoom((fromMs + toMs) / 2, toMs - fromMs, rangeOf(this.props.timeline));
  }

  /** Returns the legend's time: the step under the pointer, or else the moment of the status. */
  legendTime(plot, index) {
    const { status, timeline } = this.props;
    if (index === null) return status ? `at ${clock(status.time_ms)}` : "";
    const [startMs, endMs] = [plot.data[0][index], plot.data[0][index + 1] ?? timeline.now_ms];
    return `peak ${period(startMs, endMs)}`;
  }

  /** Returns a line's value at that time. If the status lacks it, its step's peak is a bound. */
  legendValue(line, index) {
    const { spec: { format }, status, timeline: { points, step_ms: stepMs } } = this.props;
    if (index !== null) return format(line.read(points[index]));
    if (!status) return "";
    if (line.exact) return format(line.exact(status));
    const isPresent = selection.atMs === null && !selection.span.toMs;
    const nth = isPresent ? points.length - 1 : (status.time_ms - points[0].time_ms) / stepMs;
    const step = points[Math.floor(nth)];
    if (!step) return "–";
    return line.read(step) ? `≤ ${format(line.read(step))}` : format(0);
  }

  markMoment({ ctx, bbox }) {
    if (this.props.atMs === null) return;
    const x = this.plot.valToPos(this.props.atMs, "x", true);
    if (x < bbox.left || x > bbox.left + bbox.width) return;
    ctx.fillStyle = colour("replay")();
    ctx.fillRect(x - uPlot.pxRatio, bbox.top, 2 * uPlot.pxRatio, bbox.height);
  }

  options() {
    const { lines, format, whole, bytes } = this.props.spec;
    const axis = { stroke: colour("dim"), font: FONT, ticks: { show: false } };
    const series = (line) => ({
      label: line.label,
      stroke: colour(line.colour),
      fill: line.filled ? colour(line.colour, "22") : undefined,
      dash: line.dashed ? [5, 4] : undefined,
      width: 1.75,
      paths: uPlot.paths.stepped({ align: 1 }),
      points: { show: false },
      value: (plot, value, nth, index) => this.legendValue(line, index),
    });
    const time = { label: "", value: (plot, value, nth, index) => this.legendTime(plot, index) };
    const values = {
      ...axis,
      size: 56,
      grid: { stroke: colour("line"), width: 1 },
      values: (plot, ticks) => ticks.map(format),
      ...((whole || bytes) && { incrs: bytes ? BYTE_STEPS : WHOLE_STEPS }),
    };
    return {
      ...this.size(),
      ms: 1,
      padding: [8, 24, 0, 0],
      legend: {
        markers: {
          stroke: (plot, index) => `var(--${lines[index - 1].colour})`,
          dash: (plot, index) => (lines[index - 1].dashed ? "dotted" : "solid"),
        },
      },
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: MIN_DRAG_PX, click: () => {} },
        dataIdx: (plot, nth, nearest, timeMs) => (timeMs ? this.pick(plot, timeMs).index : null),
      },
      scales: { y: { range: (plot, least, most) => [0, most > 0 ? most * 1.1 : 1] } },
      axes: [{ ...axis, size: 26, space: 80, grid: { show: false }, values: timeTicks }, values],
      series: [time, ...lines.map(series)],
      hooks: {
        draw: [(plot) => this.plot && this.markMoment(plot)],
        setSelect: [(plot) => this.zoomToDrag(plot)],
      },
    };
  }
}

function timeTicks(plot, ticks, axis, space, stepMs) {
  return ticks.map((timeMs) => {
    const [day, time] = localTime(timeMs).split("T");
    if (stepMs < 60_000) return timeMs % 1000 ? "" : time;
    return time === "00:00:00" ? day.slice(5) : time.slice(0, 5);
  });
}
