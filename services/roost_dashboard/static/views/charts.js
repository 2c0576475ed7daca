// Draws the section "Over time": charts of waiting work, demand and capacity, nodes and price.

import { el } from "../dom.js";
import { amount, amountIn, duration, inOrder, isBytes, number, period, price } from "../format.js";
import { sum } from "../lists.js";
import { go, selection, toStory } from "../selection.js";
import { rangeOf, WAITING_LINES } from "../timeline.js";
import { useOf } from "./bars.js";
import { empty, section, select, selectionLink } from "./parts.js";
import { Plot, zoom } from "./plot.js";

const SPANS = [
  ["All that is kept", ""],
  ["Last 24 hours", 86_400_000],
  ["Last hour", 3_600_000],
  ["Last 10 minutes", 600_000],
];
const ZOOM_FACTOR = 4;

const liveNodes = (status) => status.nodes.filter((node) => node.state !== "DEAD");

const WAITING = {
  format: number,
  whole: true,
  lines: WAITING_LINES.map((line) => ({
    ...line,
    label: line.outlook,
    colour: line.outlook,
    filled: true,
    exact: ({ waiting }) => sum(waiting, (e) => (e.outlook === line.outlook ? e.count : 0)),
  })),
};
const NODES = {
  format: number,
  whole: true,
  lines: [{
    label: "nodes",
    colour: "accent",
    filled: true,
    key: "nodes",
    read: (point) => point.nodes,
    exact: (status) => liveNodes(status).length,
  }],
};
const PRICE = {
  format: price,
  lines: [{
    label: "an hour",
    colour: "good",
    filled: true,
    key: "price",
    read: (point) => point.price_per_hour,
    exact: (status) => status.price_per_hour,
  }],
};

function resourceChart(resource) {
  const line = (field, inStatus) => ({
    key: `${field}.${resource}`,
    read: (point) => amountIn(point[field], resource),
    exact: inStatus && ((status) => useOf(resource, liveNodes(status))[inStatus]),
  });
  return {
    format: (value) => amount(resource, value),
    bytes: isBytes(resource),
    lines: [
      { label: "capacity", colour: "dim", dashed: true, ...line("capacity", "total") },
      { label: "held", colour: "accent", filled: true, ...line("used", "held") },
      { label: "waited for", colour: "stuck", ...line("wanted") },
    ],
  };
}

export function Charts({ timeline: { data, failure, loading }, status }) {
  const tools = el("div.tools", null,
    selectionLink(toStory(""), null, "The cluster's story"),
    data && zoomButtons(rangeOf(data)),
    spanChoice(),
  );
  const summary = "Click to replay a moment, or drag to zoom";
  const problem = data ? problemWithSpan(data) : failure && "The history cannot be read.";
  return section({ id: "charts", title: "Over time", summary, tools },
    data && !problem
      ? el("div.charts", { class: failure && "stale", "aria-busy": loading }, charts(data, status))
      : empty(problem || "Reading the history…"),
  );
}

/** Returns why the selected span cannot be shown, as for an old link, or "" if it can. */
function problemWithSpan({ kept_since_ms: keptSinceMs, now_ms: nowMs }) {
  const { fromMs, toMs } = selection.span;
  const outside = toMs <= keptSinceMs || fromMs > nowMs;
  return outside ? `That span is outside the history, which is ${period(keptSinceMs, nowMs)}.` : "";
}

function charts(timeline, status) {
  const named = (point) => [...Object.keys(point.capacity), ...Object.keys(point.wanted)];
  const known = timeline.points.flatMap(named);
  const resource = selection.resource ?? (known.includes("GPU") ? "GPU" : "CPU");
  const options = inOrder([resource, ...known]).map((name) => [name, name]);
  const choice = select("Resource", options, resource, (name) => go({ resource: name }));
  const priced = timeline.points.some((point) => point.price_per_hour);
  const unpriced = el("span.dim", null, "Nothing with a price has run");
  const chart = (title, spec, key, tool) =>
    el("figure.card.chart", null,
      el("figcaption", null, el("h3", null, title), tool),
      el(Plot, { key, title, spec, timeline, status, atMs: selection.atMs }),
    );
  return [
    chart("Waiting work", WAITING),
    chart("Demand and capacity", resourceChart(resource), resource, choice),
    chart("Nodes", NODES),
    chart("Price", PRICE, "price", !priced && unpriced),
  ];
}

/** Returns buttons that zoom on the moment shown, for those who cannot drag. */
function zoomButtons(range) {
  const { startMs, endMs, nowMs } = range;
  const shownMs = selection.atMs ?? nowMs;
  const middleMs = startMs <= shownMs && shownMs <= endMs ? shownMs : (startMs + endMs) / 2;
  const button = (sign, label, factor) => {
    const onClick = () => zoom(middleMs, (endMs - startMs) * factor, range);
    return el("button", { onClick, title: label, "aria-label": label }, sign);
  };
  return el("span.zoom", null,
    button("−", "Zoom out", ZOOM_FACTOR),
    button("+", "Zoom in", 1 / ZOOM_FACTOR),
  );
}

function spanChoice() {
  const { lastMs = "", fromMs, toMs } = selection.span;
  const chosen = toMs ? "zoomed" : lastMs;
  const label = () => (toMs ? period(fromMs, toMs) : `Last ${duration(lastMs / 1000)}`);
  const options = SPANS.some(([, each]) => each === chosen) ? SPANS : [...SPANS, [label(), chosen]];
  const onChoice = (value) => go({ span: Number(value) ? { lastMs: Number(value) } : {} });
  return select("Span", options, chosen, onChoice);
}
