// Draws what is held of a resource as a bar, with a coloured part for each holder. A thin line
// below it shows how much is in use, where that is measured.

import { colourClass, holderKey } from "../colours.js";
import { el, printable } from "../dom.js";
import { amount, amountIn, fraction, inOrder, measured } from "../format.js";
import { groupBy, sum } from "../lists.js";
import { go, toStory } from "../selection.js";
import { OF_RAY } from "../source.js";
import { few } from "./parts.js";

const MAX_PARTS = 16;
// A smaller part could not be told from alike neighbours.
const MIN_SHARE = 0.005;
const MAX_DEVICES = 16;
const DEVICES_PER_LINE = 4;
// Anything smaller counts as zero. It is under the smallest amount, and over a sum's rounding
// error.
const EPSILON = 0.00005;

const percent = (part, whole) => `${(100 * part) / whole}%`;

export const swatch = (key) => el("span.swatch.fill", { class: colourClass(key) });

/**
 * Returns the resources that `nodes` offer. The first `most` are the fullest, as work may be
 * waiting for those.
 */
export function resourcesOf(nodes, most) {
  const all = inOrder(nodes.flatMap((node) => Object.keys(node.total)));
  const fullness = new Map(all.map((resource) => {
    const { held, total } = useOf(resource, nodes);
    return [resource, total && held / total];
  }));
  all.sort((a, b) => fullness.get(b) - fullness.get(a));
  return [...inOrder(all.slice(0, most)), ...all.slice(most)];
}

/** Returns a row with one bar for a resource, summed over `nodes`. */
export function resourceRow(resource, nodes) {
  const holders = nodes.flatMap((node) => node.holders);
  const use = useOf(resource, nodes);
  const held = (holder) => amountIn(holder.resources, resource);
  return row(resource, use, bar(resource, use, parts(holders, held, nodes.length === 1)));
}

/** Returns a row with one bar for each of a node's devices. */
export function devicesRow(resource, node) {
  const devices = node.devices.filter((device) => device.resource === resource);
  const one = ({ index, total, available, used }) => {
    const here = (share) => share.resource === resource && share.index === index;
    const held = (holder) => sum(holder.devices.filter(here), (share) => share.amount);
    const use = { total, held: total - available, used };
    return el("div.device", { key: index },
      el("span.dim", { "aria-hidden": true }, String(index)),
      bar(resource, use, parts(node.holders, held, true), `${resource} ${index}`),
    );
  };
  const style = {
    "--columns": String(Math.min(devices.length, DEVICES_PER_LINE)),
    "--index-width": devices.length > 10 ? "2ch" : "1ch",
  };
  const bars = el("div.devices", { style }, few(devices, MAX_DEVICES, one));
  return row(resource, useOf(resource, [node]), bars);
}

/**
 * Returns how much of a resource `nodes` have, how much is held or reserved, and how much is used.
 * The last is null unless all of them measure it.
 */
export function useOf(resource, nodes) {
  const total = sum(nodes, (node) => amountIn(node.total, resource));
  const held = total - sum(nodes, (node) => amountIn(node.available, resource));
  const isMeasured = nodes.every((node) => Object.hasOwn(node.used, resource));
  return { total, held, used: isMeasured ? sum(nodes, (node) => node.used[resource]) : null };
}

function row(resource, { held, total, used }, bars) {
  return el("div.resource", { key: resource },
    el("span.resource-name", { title: printable(resource) }, resource),
    bars,
    el("span.resource-use", null, fraction(resource, held, total)),
    el("span.resource-use.measured", null, used !== null && `${measured(resource, used)} used`),
  );
}

/**
 * Returns the largest holders' parts of a bar, in the order of their names so that none jumps
 * about. Holders of one colour share a part, unless they are wanted `apart` and are few enough.
 */
function parts(holders, held, apart) {
  const unused = (holder) =>
    holder.kind === "group" ? Math.max(held(holder) - sum(holder.members, held), 0) : 0;
  const having = holders.filter(held);
  const partOf = apart && having.length <= MAX_PARTS ? (holder) => holder.id : holderKey;
  return [...groupBy(having, partOf).values()]
    .map((alike) => {
      const [first] = alike;
      const alone = alike.every((holder) => holder.id === first.id);
      return {
        key: holderKey(first),
        id: alone ? first.id : undefined,
        label: alone ? `${first.kind} ${first.label}` : holderKey(first),
        size: sum(alike, held),
        idle: sum(alike, unused),
      };
    })
    .sort((a, b) => b.size - a.size)
    .slice(0, MAX_PARTS)
    .sort((a, b) => a.label.localeCompare(b.label));
}

function bar(resource, { held, total, used }, largest, label = resource) {
  const named = largest.filter((part) => part.size >= total * MIN_SHARE);
  const rest = held - sum(named, (part) => part.size);
  const all = rest > EPSILON ? [...named, { label: "others", size: rest, idle: 0 }] : named;
  const unused = (idle) => (idle > EPSILON ? ` (${amount(resource, idle)} unused)` : "");
  const words = ({ label, size, idle }) => `${label}: ${amount(resource, size)}${unused(idle)}`;
  const part = (each) => {
    const hasStory = each.id && !OF_RAY;
    return el(`span.part.fill${hasStory ? ".link" : ""}`, {
      key: each.id ?? each.label,
      class: colourClass(each.key),
      style: { width: percent(each.size, total), "--idle": percent(each.idle, each.size) },
      title: printable(words(each)),
      onClick: hasStory ? () => go(toStory(each.id)) : undefined,
    });
  };
  const summary = `${label}: ${amount(resource, held)} of ${amount(resource, total)} held`;
  const use = used !== null && `${measured(resource, used)} used`;
  const whole = [summary, ...all.map(words), use].filter(Boolean).join("; ");
  return el("div.gauge", { role: "img", title: printable(summary), "aria-label": whole },
    el("div.bar", null, all.map(part)),
    use && el("div.meter", { style: { "--used": percent(used, total) } }),
  );
}
