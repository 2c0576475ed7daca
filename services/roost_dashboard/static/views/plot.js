// Draws one chart of the timeline with uPlot. A click on it selects that moment.

import { Component, el } from "../dom.js";
import { clock, localTime } from "../format.js";
import { go } from "../selection.js";
import uPlot from "../vendor/uplot/uPlot.esm.js";

const HEIGHT_PX = 150;
const FONT = "11px Inter, system-ui, sans-serif";
const WHOLE_STEPS = [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));
const BYTE_STEPS = [...Array(60).keys()].map((power) => 2 ** power);
const DARK = matchMedia("(prefers-color-scheme: dark)");

/** Returns a function that reads a CSS colour, so that each drawing uses the theme of its time. */
const colour = (name, alpha = "") => () =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim() + alpha;

/** A chart. Its `spec` has `lines`, each of which can `read` a point, and a `format` for values. */
export class Plot extends Component {
  redraw = () => this.plot.redraw(false, true);

  componentDidMount() {
    this.plot = new uPlot(this.options(), this.data(), this.base);
    this.plot.over.addEventListener("click", (event) => this.goTo(event));
    this.resizes = new ResizeObserver(() => this.plot.setSize(this.size()));
    this.resizes.observe(this.base);
    DARK.addEventListener("change", this.redraw);
  }

  componentDidUpdate({ timeline, atMs }) {
    if (timeline === this.props.timeline && atMs === this.props.atMs) return;
    this.plot.setData(this.data());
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

  /** Returns uPlot's columns. The last point is repeated, so that its step reaches the present. */
  data() {
    const { points, kept_since_ms: keptSinceMs, now_ms: nowMs } = this.props.timeline;
    const last = points.at(-1);
    const all = last?.time_ms < nowMs ? [...points, { ...last, time_ms: nowMs }] : points;
    const times = all.map((point) => Math.max(point.time_ms, keptSinceMs));
    return [times, ...this.props.spec.lines.map((line) => all.map(line.read))];
  }

  goTo({ clientX }) {
    const { kept_since_ms: keptSinceMs, now_ms: nowMs } = this.props.timeline;
    const timeMs = this.plot.posToVal(clientX - this.plot.over.getBoundingClientRect().left, "x");
    if (timeMs) go({ atMs: Math.min(Math.max(Math.round(timeMs), keptSinceMs), nowMs) });
  }

  /**
   * Returns the legend's formatter, which shows the values under the pointer or at the moment
   * shown.
   */
  legendValue(format) {
    return (plot, value, series, index) => {
      const atMs = this.props.atMs ?? Infinity;
      const shown = index ?? plot.data[0].findLastIndex((timeMs) => timeMs <= atMs);
      if (shown < 0) return "";
      const isMoment = series === 0 && index === null && this.props.atMs !== null;
      return format(isMoment ? atMs : plot.data[series][shown]);
    };
  }

  markMoment({ ctx, bbox }) {
    if (this.props.atMs === null) return;
    const x = this.plot.valToPos(this.props.atMs, "x", true);
    ctx.fillStyle = colour("replay")();
    if (x >= bbox.left) ctx.fillRect(x - uPlot.pxRatio, bbox.top, 2 * uPlot.pxRatio, bbox.height);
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
      value: this.legendValue(format),
    });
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
      cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
      scales: { y: { range: (plot, least, most) => [0, most > 0 ? most * 1.1 : 1] } },
      axes: [{ ...axis, size: 26, space: 80, grid: { show: false }, values: timeTicks }, values],
      series: [{ label: "at", value: this.legendValue(clock) }, ...lines.map(series)],
      hooks: { draw: [(plot) => this.plot && this.markMoment(plot)] },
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
