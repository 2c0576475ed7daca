// Draws the section "Over time": charts of waiting work, demand and capacity, nodes and price.

import { Component, el } from "../dom.js";
import { amount, amountIn, inOrder, isBytes, number, price } from "../format.js";
import { OUTLOOKS } from "../outlooks.js";
import { go, selection } from "../selection.js";
import { sentence } from "./notices.js";
import { section, selectionLink } from "./parts.js";
import { Plot } from "./plot.js";

const SPANS = [
  ["All that is kept", ""],
  ["Last 24 hours", 86_400_000],
  ["Last hour", 3_600_000],
  ["Last 10 minutes", 600_000],
];

const WAITING = {
  format: number,
  whole: true,
  lines: [...OUTLOOKS.keys()].map((outlook) => ({
    label: outlook,
    colour: outlook,
    filled: true,
    read: (point) => amountIn(point.waiting, outlook),
  })),
};
const NODES = {
  format: number,
  whole: true,
  lines: [{ label: "nodes", colour: "accent", filled: true, read: (point) => point.nodes }],
};
const PRICE = {
  format: price,
  lines: [
    { label: "an hour", colour: "good", filled: true, read: (point) => point.price_per_hour },
  ],
};

function resourceChart(resource) {
  const read = (field) => (point) => amountIn(point[field], resource);
  return {
    format: (value) => amount(resource, value),
    bytes: isBytes(resource),
    lines: [
      { label: "capacity", colour: "dim", dashed: true, read: read("capacity") },
      { label: "used", colour: "accent", filled: true, read: read("used") },
      { label: "waited for", colour: "stuck", read: read("wanted") },
    ],
  };
}

/** The section of charts. Its state is the resource that the viewer has chosen. */
export class Charts extends Component {
  state = { resource: null };

  render({ timeline: { data, failure } }) {
    const onSpan = (value) => go({ spanMs: Number(value) || null });
    const tools = el("div.tools", null,
      selectionLink({ story: "" }, null, "The cluster's story"),
      select("Span", SPANS, selection.spanMs ?? "", onSpan),
    );
    const summary = failure ? `Stale. ${sentence(failure.message)}` : "Click to replay a moment";
    return section({ id: "charts", title: "Over time", summary, tools }, data && this.charts(data));
  }

  charts(timeline) {
    const named = (point) => [...Object.keys(point.capacity), ...Object.keys(point.wanted)];
    const known = timeline.points.flatMap(named);
    const resource = this.state.resource ?? (known.includes("GPU") ? "GPU" : "CPU");
    const options = inOrder([resource, ...known]).map((name) => [name, name]);
    const onChoice = (name) => this.setState({ resource: name });
    const choice = select("Resource", options, resource, onChoice);
    const priced = timeline.points.some((point) => point.price_per_hour);
    const unpriced = el("span.dim", null, "Nothing with a price has run");
    const chart = (title, spec, key, tool) =>
      el("figure.card.chart", null,
        el("figcaption", null, el("h3", null, title), tool),
        el(Plot, { key, title, spec, timeline, atMs: selection.atMs }),
      );
    return el("div.charts", null,
      chart("Waiting work", WAITING),
      chart("Demand and capacity", resourceChart(resource), resource, choice),
      chart("Nodes", NODES),
      chart("Price", PRICE, "price", !priced && unpriced),
    );
  }
}

function select(label, options, value, onChoice) {
  const props = { "aria-label": label, onChange: (event) => onChoice(event.target.value) };
  const option = ([text, optionValue]) =>
    el("option", { key: optionValue, value: optionValue, selected: optionValue === value }, text);
  return el("select", props, options.map(option));
}
