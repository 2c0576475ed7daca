// Draws the section "Cost": who spent what in the span that the charts cover, with idle apart.

import { el } from "../dom.js";
import { listed, period, price } from "../format.js";
import { go, selection } from "../selection.js";
import { Pages } from "./listing.js";
import { clipped, empty, section, select, storyLink, table } from "./parts.js";

const ROWS_PER_PAGE = 8;
const HOURS = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const NAMES = { job: "Job", queue: "Queue", type: "Node type" };
const CHOICES = Object.entries(NAMES).map(([by, name]) => [`By ${name.toLowerCase()}`, by]);

export function Cost({ cost: { data, failure, loading } }) {
  const onChoice = (by) => go({ costBy: by === "job" ? null : by });
  const choice = select("Cost by", CHOICES, selection.costBy ?? "job", onChoice);
  const covered = data && data.since_ms < data.until_ms;
  const summary = covered && period(data.since_ms, data.until_ms);
  let problem = failure ? "The history cannot be read." : "Reading the history…";
  if (data) problem = "No history covers that span.";
  return section({ id: "cost", title: "Cost", summary, tools: el("div.tools", null, choice) },
    covered
      ? el("div.bill", { class: failure && "stale", "aria-busy": loading }, bill(data))
      : empty(problem),
  );
}

function bill(cost) {
  const { by, rows, unpriced_types: unpriced } = cost;
  const hasNoPrice = unpriced.length > 0 && !cost.total;
  const sum = (dollars, gpuHours, nodeHours) => ({
    cost: dollars,
    gpu_hours: gpuHours,
    node_hours: nodeHours,
    unpriced_node_hours: hasNoPrice,
  });
  const idle = sum(cost.idle, cost.idle_gpu_hours, cost.idle_node_hours);
  const total = sum(cost.total, cost.total_gpu_hours, cost.total_node_hours);
  // With no prices, the bars compare node-hours.
  const measure = cost.total ? "cost" : "node_hours";
  const shareOf = (part) => (part && total[measure] ? part[measure] / total[measure] : 0);
  const line = (key, name, row, share) => ({ key, cells: [name, ...numbers(row), share] });
  const rowLine = (row) =>
    line(`row ${row.id} ${row.name}`, nameOf(row), row, bar(shareOf(row), shareOf(row.idle)));
  const show = (shown) => table([NAMES[by], "Cost", "GPU-hours", "Node-hours", "Share"], [
    ...shown.map(rowLine),
    line("idle", by === "type" ? "All idle" : "Idle", idle, bar(0, shareOf(idle))),
    line("total", "Total", total, null),
  ]);
  return [
    el(Pages, { key: by, items: rows, size: ROWS_PER_PAGE, noun: "rows", show }),
    cost.starts_before_history &&
      el("p.dim", null, "This covers less than the span, as no earlier history is kept."),
    unpriced.length > 0 &&
      el("p.dim", null,
        `No price is set for ${listed(unpriced)}, so the money leaves those nodes out.`,
      ),
  ];
}

function nameOf({ name, kind, id }) {
  if (id) return storyLink(id, name);
  return [clipped(name), kind === "detached" && el("span.dim", null, "detached")];
}

/** Returns a row's three numbers. A node type has what it had idle under each. */
function numbers(row) {
  const money = ({ cost, unpriced_node_hours: unpriced }) =>
    (unpriced && !cost ? "no price" : price(cost));
  const hours = (value) => (value > 0 && value < 0.005 ? "<0.01" : HOURS.format(value));
  const formats = [money, (each) => hours(each.gpu_hours), (each) => hours(each.node_hours)];
  if (!row.idle) return formats.map((format) => format(row));
  // A type that no work has used has its price, or the lack of one, only in its idle part.
  const held = row.node_hours ? row : { ...row, unpriced_node_hours: row.idle.unpriced_node_hours };
  return formats.map((format) => [format(held), el("span.dim", null, `idle: ${format(row.idle)}`)]);
}

/** Returns a bar for the parts of the total that were held, and that were idle. */
function bar(held, idle) {
  const part = (tag, share) => share > 0 && el(tag, { style: { width: `${share * 100}%` } });
  return el("div.cost-share", null,
    el("div.bar", null, part("span.part.fill.hue-0", held), part("span.part.fill", idle)),
    el("span.dim", null, `${Math.round((held + idle) * 100)}%`),
  );
}
